"""This module makes a file that the planner's dry run can read, without downloading or converting the model.

For a GGUF on the hub, that is its real header. For safetensors, it is a header made up from config.json. In both, the
weights are a hole in a sparse file.
"""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmrun.errors import ModelError
from llmrun.store.convert.hf_config import read_config, unsupported, with_sizes
from llmrun.store.fetch import gguf_choice, on_disk, published_snapshot
from llmrun.store.heads import head_in_repository
from llmrun.store.model_files import gguf_models
from llmrun.store.projectors import projector_in_repository
from llmrun.store.quants import conversion_quant
from llmrun.store.references import Source, parse
from llmrun.store.synthetic_gguf import LlamaShape, write_llama

_MAX_CONFIG_BYTES = 2**22
_MAX_BLOCKS = 4096
_SMALL_BLOCK_VALUES = 32  # in a block of Q5_0 or Q8_0


@dataclass(frozen=True)
class Preview:
    """A GGUF to plan with. It is the model's own file if that is on disk, and otherwise can't be run."""

    path: Path
    reference: str  # names this very quant, from any working folder
    notes: tuple[str, ...] = ()
    quant_bytes: dict[str, int] = field(default_factory=dict)  # of each quant in the repository, smallest first


def preview(reference: str | os.PathLike[str], scratch: Path) -> Preview:
    """Returns a GGUF with the model's tensors. It writes only into `scratch`, which the caller deletes."""
    source = parse(reference)
    if isinstance(source, Path):
        return Preview(source, str(source))
    if not source.is_folder:
        name = os.fspath(reference)
    elif source.quant:
        name = f"{source.location}:{source.quant}"
    else:
        name = source.location
    if record := on_disk(source):
        return Preview(Path(record.files[0]), name)
    if source.is_folder:
        return _from_config(source, Path(source.location), name, scratch)
    return _from_hub(source, name, scratch)


def _from_hub(source: Source, name: str, scratch: Path) -> Preview:
    from llmrun.store import hub  # It is slow to import.

    try:
        snapshot = published_snapshot(source) or hub.latest(source.location)
    except hub.HubUnreachableError:
        cached = hub.cached(source.location)
        if not cached:
            raise
        snapshot = cached
    sizes = snapshot.sizes
    quant = gguf_choice(source, sizes)
    if not quant:
        (scratch / "config.json").write_bytes(hub.read_part(snapshot, "config.json", 0, _MAX_CONFIG_BYTES))
        return _from_config(source, scratch, name, scratch)

    models = gguf_models(sizes)
    path = hub.fetch_headers(snapshot, models[quant].shards, scratch)
    for find_companion in (head_in_repository, projector_in_repository):
        if companion := find_companion(sizes, models[quant].path):
            with contextlib.suppress(ModelError):
                hub.fetch_headers(snapshot, companion, scratch)
    note = f"This is from the header of {quant} alone. Loading the model downloads it."
    quant_bytes = {tag: models[tag].size_bytes for tag in sorted(models, key=lambda tag: models[tag].size_bytes)}
    return Preview(path, name, (note,), quant_bytes)


def _from_config(source: Source, folder: Path, name: str, scratch: Path) -> Preview:
    """Returns an estimate of the GGUF that the safetensors with this folder's config.json would be converted to."""
    config = read_config(folder, source.location)
    if config.get("is_bert"):
        raise ModelError(f"A BERT can be planned once it is converted. Run `llmrun pull {name}` first.")
    try:
        shape = _shape(with_sizes(config))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise unsupported(source.location, f"its configuration is incomplete ({error!r})") from None
    weights_bytes = 2 * _parameter_count(shape)  # at 16 bits each
    quant = conversion_quant(source.quant, weights_bytes)
    path = scratch / "preview.gguf"
    write_llama(path, shape, lambda tensor, row_length: _ggml_type(quant, shape, tensor, row_length))
    return Preview(path, name, (f"This is an estimate for {quant} from config.json. Loading the model converts it.",))


def _shape(config: dict[str, Any]) -> LlamaShape:
    keys = (  # in the order of LlamaShape's fields
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "vocab_size",
        "context_length",
    )
    sizes = tuple(config[key] for key in keys)
    if sizes[0] > _MAX_BLOCKS or not all(isinstance(each, int) and 0 < each < 2**31 for each in sizes):
        raise ValueError(f"its sizes are {sizes}")
    return replace(LlamaShape(*sizes), tied=bool(config.get("tie_word_embeddings")))


def _parameter_count(shape: LlamaShape) -> int:
    feed_forward = 3 * shape.width * shape.hidden  # gate, up and down
    attention = 2 * shape.width * (shape.heads + shape.kv_heads) * shape.head_size  # Q and output, K and V
    embeddings = shape.vocabulary * shape.width
    output = 0 if shape.tied else embeddings
    return shape.blocks * (feed_forward + attention) + embeddings + output


def _ggml_type(quant: str, shape: LlamaShape, tensor: str, row_length: int) -> int:
    """Returns the type that llama.cpp's quantiser would roughly give a matrix. Its mix is not copied in full."""
    import gguf

    types = gguf.GGMLQuantizationType
    kind = types[quant.removesuffix("_M").removesuffix("_S").removesuffix("_L")]

    output_tensor = "token_embd" if shape.tied else "output"
    if tensor == output_tensor and quant not in ("Q8_0", "F16", "BF16", "F32"):
        kind = types.Q6_K
    if quant in ("Q4_K_M", "Q5_K_M") and tensor.endswith(("attn_v", "ffn_down")):
        block = int(tensor.split(".")[1])
        if block % 2:  # The quantiser gives these more bits in about half of the blocks.
            kind = types.Q6_K

    block_values, _ = gguf.GGML_QUANT_SIZES[kind]
    if row_length % block_values == 0:
        return int(kind)
    # Rows that are no whole number of the type's blocks fall back to a type with smaller ones.
    if row_length % _SMALL_BLOCK_VALUES:
        return int(types.F16)
    return int(types.Q8_0 if kind == types.Q6_K else types.Q5_0)

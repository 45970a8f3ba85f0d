"""A file that a dry load can read, for a model that may not have been fetched or converted."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmrun.errors import ModelError
from llmrun.store.convert.hf_config import read_config, unsupported, with_sizes
from llmrun.store.fetch import gguf_choice, on_disk
from llmrun.store.gguf_header import holds_header
from llmrun.store.quants import conversion_quant, gguf_models, quant_sizes
from llmrun.store.references import Source, parse
from llmrun.store.synthetic_gguf import LlamaShape, extend, write_llama

_FIRST_BYTES, _MOST_HEADER_BYTES = 2**18, 2**28


@dataclass(frozen=True)
class Preview:
    path: Path
    reference: str  # that names this very quant, from any working folder
    notes: tuple[str, ...] = ()
    quant_bytes: dict[str, int] = field(default_factory=dict)  # all of the repository's


def preview(reference: str | os.PathLike[str], scratch: Path) -> Preview:
    source = parse(reference)
    if isinstance(source, Path):
        return Preview(source, str(source))
    name = os.fspath(reference) if not source.is_folder else source.location + f":{source.quant}" * bool(source.quant)
    if record := on_disk(source):
        return Preview(Path(record.files[0]), name)
    if source.is_folder:
        return _from_config(source, Path(source.location), name, scratch)

    from llmrun.store import hub  # slow to import

    try:
        snapshot = hub.latest(source.location)
    except hub.HubUnreachableError:
        if not (found := hub.cached(source.location)):
            raise
        snapshot = found
    sizes = {name: file.size for name, file in snapshot.files.items()}
    if not (quant := gguf_choice(source, sizes)):
        (scratch / "config.json").write_bytes(hub.read_part(snapshot, "config.json", 0, 2**22))
        return _from_config(source, scratch, name, scratch)

    models = gguf_models(sizes)
    for file in models[quant]:
        start = b""
        while not (start and holds_header(start, sizes[file])):
            more = hub.read_part(snapshot, file, len(start), max(_FIRST_BYTES, len(start)))
            if not more or len(start) > _MOST_HEADER_BYTES:
                raise ModelError(f"The header of {file} in {source.location} doesn't end. Try another quant.")
            start += more
        (path := scratch / file.rpartition("/")[2]).write_bytes(start)
        extend(path, sizes[file])
    return Preview(
        scratch / models[quant][0].rpartition("/")[2],
        name,
        (f"This is from the header of {quant} alone. Loading the model downloads it.",),
        dict(sorted(quant_sizes(sizes).items(), key=lambda item: item[1])),
    )


def _from_config(source: Source, folder: Path, name: str, scratch: Path) -> Preview:
    """For safetensors. The quantiser's mix of types is not copied in full, so the sizes are estimates."""
    import gguf

    if (config := read_config(folder, source.location)).get("is_bert"):
        raise ModelError(f"A BERT can be planned once it is converted. Run `llmrun pull {name}` first.")
    try:
        shape = _shape(with_sizes(config))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise unsupported(source.location, f"its configuration is incomplete ({error!r})") from None
    per_block = shape.width * (3 * shape.hidden + 2 * (shape.heads + shape.kv_heads) * shape.head_size)
    quant = conversion_quant(
        source.quant, 2 * (shape.blocks * per_block + shape.vocabulary * shape.width * (2 - shape.tied))
    )
    types = gguf.GGMLQuantizationType

    def type_of(tensor: str, row: int) -> int:
        kind = types[quant.removesuffix("_M").removesuffix("_S").removesuffix("_L")]
        is_output = tensor == ("token_embd" if shape.tied else "output")
        favoured = (
            quant in ("Q4_K_M", "Q5_K_M") and tensor.endswith(("attn_v", "ffn_down")) and int(tensor.split(".")[1]) % 2
        )
        if (is_output or favoured) and quant not in ("Q8_0", "F16", "BF16", "F32"):
            kind = types.Q6_K
        if row % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = types.F16 if row % 32 else types.Q8_0 if kind == types.Q6_K else types.Q5_0
        return int(kind)

    write_llama(path := scratch / "preview.gguf", shape, type_of)
    return Preview(path, name, (f"This is an estimate for {quant} from config.json. Loading the model converts it.",))


def _shape(config: dict[str, Any]) -> LlamaShape:
    block = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = tuple(config[key] for key in ("num_hidden_layers", *block, "vocab_size", "context_length"))
    if sizes[0] > 4096 or not all(isinstance(each, int) and 0 < each < 2**31 for each in sizes):
        raise ValueError(f"its sizes are {sizes}")
    return replace(LlamaShape(*sizes), tied=bool(config.get("tie_word_embeddings")))

"""This module is the child process that turns the safetensors of a Llama, a SmolVLM or a BERT into a quantised GGUF."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmrun.errors import ModelError
from llmrun.native.quantise import quantise
from llmrun.store.convert import bert, idefics3, llama
from llmrun.store.convert.hf_config import read_config, unsupported, weight_files, with_sizes
from llmrun.store.convert.job import ConversionJob
from llmrun.store.convert.safetensors import Tensors, read_tensors
from llmrun.system.child_process import answer

_WRITING_SHARE = 0.15  # of the progress bar. Quantising takes the rest.


def convert(job: ConversionJob, on_progress: Callable[[float], None]) -> None:
    """Writes the model as an unquantised GGUF, and has llama.cpp quantise that. Raises ModelError if it can't."""
    try:
        write_gguf(job.folder, job.name, job.unquantised, lambda done: on_progress(done * _WRITING_SHARE))
        _write_projector(job.folder, job.name, job.projector)
    except (KeyError, TypeError, ValueError) as error:
        raise unsupported(
            job.name, f"its configuration is incomplete or doesn't match its weights ({error!r})"
        ) from None
    except OSError as error:
        raise ModelError(
            f"Converting {job.name} failed: {error}. Check the free space in {job.target.parent}."
        ) from None
    quantise(
        job.unquantised, job.target, job.quant, lambda done: on_progress(_WRITING_SHARE + done * (1 - _WRITING_SHARE))
    )


def write_gguf(folder: Path, name: str, path: Path, on_progress: Callable[[float], None]) -> None:
    """Writes a GGUF with the weights' values unchanged. They are memory-mapped, and copied one tensor at a time."""
    config = read_config(folder, name)
    weights = _read_weights(folder, name)
    if config.get("is_vision"):
        weights, _ = idefics3.split_weights(weights)
    is_bert = config.get("is_bert")
    writer = _new_writer(path, "bert" if is_bert else "llama", name)
    if is_bert:
        tensors = bert.prepare(writer, folder, config, weights, name)
    else:
        config = with_sizes(config)
        tensors = llama.prepare(writer, folder, config, weights, name)
    _write_header(writer, tensors)
    for index, (key, tensor) in enumerate(tensors.items()):
        writer.write_tensor_data(tensor if is_bert else llama.permute_for_rope(key, tensor, config["head_dim"]))
        on_progress(index / len(tensors))
    writer.close()


def _write_projector(folder: Path, name: str, path: Path) -> None:
    """Writes the vision encoder as F16, if the model has one."""
    config = read_config(folder, name)
    if not config.get("is_vision"):
        return
    _, weights = idefics3.split_weights(_read_weights(folder, name))
    writer = _new_writer(path, "clip", name)
    tensors = idefics3.prepare(writer, folder, config, weights, name)
    _write_header(writer, tensors)
    for tensor in tensors.values():
        writer.write_tensor_data(tensor)
    writer.close()


def _read_weights(folder: Path, name: str) -> Tensors:
    files = weight_files(folder, [each.name for each in folder.iterdir()], name)
    return {key: tensor for file in files for key, tensor in read_tensors(folder / file).items()}


def _new_writer(path: Path, architecture: str, name: str) -> Any:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(name).name)
    return writer


def _write_header(writer: Any, tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        raw_type = gguf.GGMLQuantizationType.BF16 if tensor.dtype == np.uint16 else None
        writer.add_tensor_info(key, tensor.shape, tensor.dtype, tensor.nbytes, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


if __name__ == "__main__":
    answer(convert)

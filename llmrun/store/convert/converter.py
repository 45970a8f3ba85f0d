"""This module is the child process that turns the safetensors of a Llama or a BERT into a quantised GGUF."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from llmrun.errors import ModelError
from llmrun.native.quantise import quantise
from llmrun.store.convert import bert, llama
from llmrun.store.convert.hf_config import read_config, unsupported, weight_files, with_sizes
from llmrun.store.convert.job import ConversionJob
from llmrun.store.convert.safetensors import read_tensors
from llmrun.system.child_process import answer

_WRITING_SHARE = 0.15  # of the progress bar. Quantising takes the rest.


def convert(job: ConversionJob, on_progress: Callable[[float], None]) -> None:
    """Writes the model as an unquantised GGUF, and has llama.cpp quantise that. Raises ModelError if it can't."""
    try:
        write_gguf(job.folder, job.name, job.unquantised, lambda done: on_progress(done * _WRITING_SHARE))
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
    files = weight_files(folder, [each.name for each in folder.iterdir()], name)
    weights = {key: tensor for file in files for key, tensor in read_tensors(folder / file).items()}
    is_bert = config.get("is_bert")
    writer = gguf.GGUFWriter(path, "bert" if is_bert else "llama")
    writer.add_name(Path(name).name)
    if is_bert:
        tensors = bert.prepare(writer, folder, config, weights, name)
    else:
        config = with_sizes(config)
        tensors = llama.prepare(writer, folder, config, weights, name)
    for key, tensor in tensors.items():
        raw_type = gguf.GGMLQuantizationType.BF16 if tensor.dtype == np.uint16 else None
        writer.add_tensor_info(key, tensor.shape, tensor.dtype, tensor.nbytes, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for index, (key, tensor) in enumerate(tensors.items()):
        writer.write_tensor_data(tensor if is_bert else llama.permute_for_rope(key, tensor, config["head_dim"]))
        on_progress(index / len(tensors))
    writer.close()


if __name__ == "__main__":
    answer(convert)

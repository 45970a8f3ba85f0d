"""This module reads safetensors by memory map. The library's numpy backend rejects bfloat16, which most models use."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.errors import ModelError

Tensors = dict[str, NDArray[Any]]

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LENGTH_BYTES = 8  # A file is the length of its JSON header, that header, and the tensors' data.


def read_tensors(path: Path) -> Tensors:
    """Returns a file's tensors by name, as views of the file. numpy has no bfloat16, so that comes as uint16 bits."""
    tensors = {}
    try:
        data = np.memmap(path, np.uint8, "r")
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
        if start > len(data):
            raise ValueError("it has no safetensors header")
        for name, entry in json.loads(data[_LENGTH_BYTES:start].tobytes()).items():
            if name == "__metadata__" or name.endswith(".position_ids"):  # Older BERTs saved this counter.
                continue
            if entry["dtype"] not in _TYPES:
                raise ModelError(f"{name} in {path} has type {entry['dtype']}. Use the model's unquantised weights.")
            offset = start + entry["data_offsets"][0]
            values = np.frombuffer(data, _TYPES[entry["dtype"]], math.prod(entry["shape"]), offset)
            tensors[name] = values.reshape(entry["shape"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} is cut short, damaged or a Git LFS pointer ({error}). Fetch it again, or run `git lfs pull`."
        ) from None
    return tensors


def to_float32(tensor: NDArray[Any]) -> NDArray[np.float32]:
    """Returns a float32 copy of a tensor from `read_tensors`, with exactly the same values."""
    if tensor.dtype == np.uint16:  # bfloat16 is the upper half of a float32.
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)

"""Reads safetensors by memory map. The library's numpy backend rejects bfloat16, which most models use."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.errors import ModelError

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """bfloat16 comes as its bits, in uint16."""
    tensors = {}
    try:
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if start > len(data):
            raise ValueError("it has no safetensors header")
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if name == "__metadata__" or name.endswith(".position_ids"):  # a counter that older BERTs saved
                continue
            if entry["dtype"] not in _TYPES:
                raise ModelError(f"{name} in {path} has type {entry['dtype']}. Use the model's unquantised weights.")
            offset = start + entry["data_offsets"][0]
            tensors[name] = np.frombuffer(data, _TYPES[entry["dtype"]], math.prod(entry["shape"]), offset).reshape(
                entry["shape"]
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} is cut short, damaged or a Git LFS pointer ({error}). Fetch it again, or run `git lfs pull`."
        ) from None
    return tensors


def to_float32(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)

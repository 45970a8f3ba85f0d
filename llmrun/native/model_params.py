"""Turns `ModelParams` into a `llama_model_params` that owns the arrays it points to."""

import ctypes
from dataclasses import dataclass
from typing import Any

from llmrun.config import checks
from llmrun.config.model_params import LOAD_MODES, SPLIT_MODES, ModelParams, check_combination
from llmrun.errors import ArgumentError
from llmrun.native.devices import all_devices, buffer_type, handle
from llmrun.native.library import llama
from llmrun.rpc.probe import probe
from llmrun.types.layout import Layout, resolve

# For each type of a metadata override, this has llama.cpp's tag and the member of its union.
_OVERRIDE_TYPES = {int: (0, "val_i64"), float: (1, "val_f64"), bool: (2, "val_bool"), str: (3, "val_str")}


class _TensorOverride(ctypes.Structure):
    """Mirrors `llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@dataclass(frozen=True)
class OwnedParams:
    """`struct` is a `llama_cpp.llama_model_params`. The arrays that it points to live as long as this object."""

    struct: Any


def to_c(params: ModelParams) -> OwnedParams:
    """Probes the workers, resolves device names, and pads or terminates every array as llama.cpp expects."""
    if not isinstance(params, ModelParams):
        raise ArgumentError(f"to_c takes an llmrun.ModelParams, not {checks.brief(params)}.")
    check_combination(params)
    workers = probe(params.rpc)
    names_devices = workers or params.devices is not None or params.layers or isinstance(params.main_gpu, str)
    if names_devices or params.split_mode == "row":  # which few devices can do
        return owned(params, resolve(params, all_devices(workers)))

    # No device is named, so llama.cpp picks them at the load, and the caller may yet register more.
    found = all_devices(())
    layout = resolve(ModelParams(tensor_overrides=params.tensor_overrides, cpu_experts=params.cpu_experts), found)
    result = owned(params, Layout((), params.tensor_split, params.gpu_layers, layout.overrides))
    result.struct.devices = None
    result.struct.main_gpu = params.main_gpu or 0
    return result


def owned(params: ModelParams, layout: Layout) -> OwnedParams:
    """Builds the struct for a layout whose devices have been resolved already."""
    struct = llama.llama_model_default_params()
    struct.n_gpu_layers = -1 if layout.gpu_layers is None else layout.gpu_layers
    struct.split_mode = SPLIT_MODES[params.split_mode]
    struct.load_mode = LOAD_MODES[params.load_mode]
    struct.use_extra_bufts = params.repack is not False

    # ctypes zeroes what an initialiser leaves out, which both pads and terminates.
    devices = (ctypes.c_void_p * (len(layout.devices) + 1))(*map(handle, layout.devices))
    overrides = (_TensorOverride * (len(layout.overrides) + 1))(
        *(_TensorOverride(pattern.encode(), buffer_type(device)) for pattern, device in layout.overrides)
    )
    struct.arrays = (devices, overrides)  # their fields are bare addresses, which keep nothing alive
    struct.devices = ctypes.addressof(devices)
    if layout.overrides:
        struct.tensor_buft_overrides = ctypes.addressof(overrides)
    if layout.shares:
        struct.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*layout.shares)
    if params.metadata_overrides:
        entries = (llama.llama_model_kv_override * (len(params.metadata_overrides) + 1))()
        for entry, (key, value) in zip(entries, params.metadata_overrides, strict=False):
            entry.key = key.encode()
            entry.tag, member = _OVERRIDE_TYPES[type(value)]
            setattr(entry.value, member, value.encode() if isinstance(value, str) else value)
        struct.kv_overrides = entries
    return OwnedParams(struct)

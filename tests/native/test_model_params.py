import ctypes
import gc
import subprocess
import sys

import llama_cpp
import pytest

from llmrun import ArgumentError, ModelParams, WorkerError
from llmrun.config.model_params import MAX_SHARES
from llmrun.native import to_c
from llmrun.native.library import ggml
from tests.support.sockets import closed_port


def churn():
    gc.collect()
    return [bytes([255]) * size for size in range(8, 600, 8) for _ in range(50)]


def test_a_split_is_padded_and_survives_garbage_collection():
    owned = to_c(ModelParams().with_tensor_split([3, 1]).with_gpu_layers(7).with_load_mode("none"))
    churn()
    assert llama_cpp.llama_max_devices() == MAX_SHARES
    assert owned.struct.tensor_split[:MAX_SHARES] == [3.0, 1.0] + [0.0] * 14
    assert (owned.struct.n_gpu_layers, owned.struct.load_mode) == (7, 0)


def test_an_empty_split_restores_llama_cpps_defaults():
    struct = to_c(ModelParams().with_tensor_split([3, 1]).with_tensor_split([])).struct
    default = llama_cpp.llama_model_default_params()
    for name in ("devices", "tensor_buft_overrides", "n_gpu_layers", "split_mode", "load_mode", "main_gpu"):
        assert getattr(struct, name) == getattr(default, name)
    assert not struct.tensor_split


def test_arrays_are_terminated_and_outlive_their_builder(workers):
    a, b = (worker.address for worker in workers)
    params = ModelParams().with_rpc(a, b).with_devices([b, "RPC0"]).with_tensor_overrides({"ffn_up": a})
    owned = to_c(params.with_metadata_overrides({"a": 1, "b": 0.5, "c": True, "d": "é"}))
    del params
    churn()
    *devices, end = ctypes.cast(owned.struct.devices, ctypes.POINTER(ctypes.c_void_p))[:3]
    buffers = [ggml.ggml_backend_buft_name(ggml.ggml_backend_dev_buffer_type(device)).decode() for device in devices]
    assert (buffers, end) == ([f"RPC0[{b}]", f"RPC0[{a}]"], None)
    patterns = ctypes.cast(owned.struct.tensor_buft_overrides, ctypes.POINTER(ctypes.c_char_p))
    assert (patterns[0], patterns[2]) == (b"ffn_up", None)
    entries = owned.struct.kv_overrides[:5]
    assert [(entry.key, entry.tag) for entry in entries] == [(b"a", 0), (b"b", 1), (b"c", 2), (b"d", 3), (b"", 0)]
    assert (entries[1].value.val_f64, entries[3].value.val_str) == (0.5, "é".encode())


def test_shares_are_counted_against_named_devices(workers):
    addresses = [worker.address for worker in workers]
    with pytest.raises(ArgumentError, match=f"3 share.*{addresses[1]}"):
        to_c(ModelParams(rpc=addresses, devices=addresses, tensor_split=[1, 1, 1]))


def test_workers_are_probed_first():
    with pytest.raises(WorkerError, match="refused"):
        to_c(ModelParams().with_rpc(closed_port()))


def test_llama_cpps_own_loader_takes_the_struct(workers, tiny_path):
    script = """
import sys, llama_cpp, llmrun
from llmrun.native import to_c
path, *workers = sys.argv[1:]
owned = to_c(llmrun.ModelParams().with_rpc(workers).with_tensor_split([2, 5]))
assert llama_cpp.llama_model_load_from_file(path.encode(), owned.struct)
"""
    command = [sys.executable, "-c", script, tiny_path, *(worker.address for worker in workers)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert (log.count("assigned to device RPC0"), log.count("assigned to device RPC1")) == (2, 5)

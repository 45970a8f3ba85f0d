import dataclasses
import math

import numpy as np
import pytest

import llmrun
from llmrun import ModelParams

A, B = "127.0.0.1:1", "127.0.0.1:2"


def test_every_builder_reads_back_and_leaves_its_source_alone():
    values = {
        "rpc": ([A], (A,)),
        "devices": (["CUDA0", A], ("CUDA0", A)),
        "tensor_split": ([3, 1], (3.0, 1.0)),
        "layers": ({"CPU": 2, A: 3}, (("CPU", 2), (A, 3))),
        "gpu_layers": (5, 5),
        "split_mode": ("none", "none"),
        "main_gpu": ("CUDA1", "CUDA1"),
        "tensor_overrides": ({"ffn": "CPU"}, (("ffn", "CPU"),)),
        "cpu_experts": (4, 4),
        "load_mode": ("mlock", "mlock"),
        "metadata_overrides": ({"a.b": True}, (("a.b", True),)),
        "repack": (False, False),
    }
    assert set(values) == {field.name for field in dataclasses.fields(ModelParams)}
    params = empty = ModelParams()
    for name, (given, _) in values.items():
        params = getattr(params, f"with_{name}")(given)
    assert {name: getattr(params, name) for name in values} == {name: kept for name, (_, kept) in values.items()}
    assert empty == ModelParams()
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.tensor_split = ()


@pytest.mark.parametrize("shares", [[3, 1], np.array([3, 1], np.float32)])
def test_a_split_is_copied(shares):
    params = ModelParams().with_tensor_split(shares)
    shares[0] = 9
    assert params.tensor_split == (3.0, 1.0)
    assert params.with_tensor_split([]) == ModelParams()


def test_each_call_adds_hosts():
    assert ModelParams().with_rpc(A).with_rpc(B, "attic:3").rpc == (A, B, "attic:3")


@pytest.mark.parametrize(
    ("shares", "named"),
    [
        ([1, -1], "-1"),
        ([0, 0], "[0, 0]"),
        ([math.nan, 1], "nan"),
        ([1] * 17, "17"),
        ([1e39, 1], "1e+39"),
        (["3", 1], "'3'"),
    ],
)
def test_a_bad_split_names_the_value_and_the_devices(shares, named):
    with pytest.raises(ValueError, match=f"{A}, {B}") as caught:
        ModelParams().with_rpc(A, B).with_tensor_split(shares)
    assert named in str(caught.value)
    assert isinstance(caught.value, llmrun.Error)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rpc", "attic", "HOST:PORT"),
        ("rpc", "[::1]:50052", "IPv6"),
        ("rpc", "attic:70000", "HOST:PORT"),
        ("rpc", [A, A], "twice"),
        ("devices", ["CUDA0\0"], "NUL"),
        ("tensor_split", "3,1", "must be a list"),
        ("tensor_split", [10**400], "finite"),
        ("layers", {A: -1}, "-1"),
        ("layers", {A: 0}, "no block"),
        ("gpu_layers", 2**32, "4294967296"),
        ("gpu_layers", True, "whole number"),
        ("split_mode", "rows", "none, layer, row, tensor"),
        ("tensor_overrides", {"(": "CPU"}, "not a regular expression"),
        ("tensor_overrides", {"(?i)ffn": "CPU"}, "llama.cpp's regular expressions lack"),
        ("metadata_overrides", {"k" * 128: 1}, "127 bytes"),
        ("metadata_overrides", {"k": "é" * 64}, "127 bytes"),
        ("metadata_overrides", {"k": 2**32}, "4294967296"),
        ("metadata_overrides", {"k": None}, "None"),
    ],
)
def test_builders_and_the_constructor_refuse(name, value, message):
    for build in (lambda: getattr(ModelParams(), f"with_{name}")(value), lambda: ModelParams(**{name: value})):
        with pytest.raises(llmrun.ArgumentError, match=message):
            build()

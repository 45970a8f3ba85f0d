import pytest

from llmrun import ArgumentError, ModelParams
from llmrun.types.devices import Device, remote_devices
from llmrun.types.layout import resolve
from llmrun.types.workers import Worker

CPU = Device("CPU", "cpu", "", 1, 1, default=False)
GPU = Device("CUDA0", "gpu", "", 1, 1)
FOUND = [*remote_devices([Worker("a:1", "", ((1, 1),)), Worker("b:2", "", ((1, 1), (1, 1)))]), GPU, CPU]


def names(**params):
    return [device.name for device in resolve(ModelParams(**params), FOUND).devices]


def test_the_default_order_is_llama_cpps():
    assert names() == ["a:1", "b:2/0", "b:2/1", "CUDA0"]


def test_devices_go_by_any_of_their_names():
    assert names(devices=["cuda0", "RPC2", "a:1/0"]) == ["CUDA0", "b:2/1", "a:1"]
    assert names(devices=["CPU"]) == names(devices=[]) == []
    assert names(split_mode="none", main_gpu="RPC1") == names(split_mode="none", main_gpu=1) == ["b:2/0"]


def test_a_split_may_leave_out_a_local_gpu_that_nobody_named():
    assert resolve(ModelParams(tensor_split=[1, 2, 3]), FOUND).shares == (1, 2, 3)


def test_layers_leave_leading_blocks_on_the_cpu_and_the_output_layer_on_the_host():
    layout = resolve(ModelParams(layers={"CPU": 4, "CUDA0": 6, "b:2/0": 0, "a:1": 20}), FOUND)
    assert ([each.name for each in layout.devices], layout.shares, layout.gpu_layers) == (["CUDA0", "a:1"], (6, 21), 27)
    assert layout.output == GPU
    assert resolve(ModelParams(layers={"a:1": 30}), FOUND).output == CPU
    assert resolve(ModelParams(layers={"a:1": 20, "CUDA0": 10}), FOUND).overrides == ()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"devices": ["CUDA1"]}, "no device 'CUDA1'.*'CUDA0'"),
        ({"devices": ["c:3"]}, "--rpc"),
        ({"devices": ["b:2"]}, "b:2/0, b:2/1"),
        ({"devices": ["a:1", "RPC0"]}, "same device"),
        ({"tensor_split": [1] * 5}, "5 share.*4 device.*a:1, b:2/0, b:2/1, CUDA0"),
        ({"tensor_split": [1, 1]}, "2 share"),
        ({"devices": ["a:1", "CUDA0"], "tensor_split": [1]}, "1 share.*2 device"),
        ({"tensor_split": [1] * 4, "split_mode": "none"}, "no effect"),
        ({"tensor_split": [1] * 4, "gpu_layers": 0}, "no effect"),
        ({"main_gpu": 1}, "no effect"),
        ({"main_gpu": 4, "split_mode": "none"}, "0 to 3"),
        ({"split_mode": "row"}, "SYCL"),
        ({"devices": [], "gpu_layers": 99}, "needs a GPU"),
        ({"layers": {"a:1": 3}, "gpu_layers": 3}, "already places"),
        ({"layers": {"a:1": 3}, "devices": ["CUDA0"]}, "Leave devices"),
        ({"devices": ["a:1"], "tensor_overrides": {"ffn": "CUDA0"}}, "doesn't use"),
    ],
)
def test_what_llama_cpp_would_ignore_or_abort_on_is_refused(params, message):
    with pytest.raises(ArgumentError, match=message):
        resolve(ModelParams(**params), FOUND)


def test_sixteen_devices_are_too_many():
    def cluster(size):
        return [*remote_devices([Worker("a:1", "", ((1, 1),) * size)]), CPU]

    assert len(resolve(ModelParams(), cluster(15)).devices) == 15
    with pytest.raises(ArgumentError, match="15 at most"):
        resolve(ModelParams(), cluster(16))

import pytest

import llmrun
from llmrun.measure.devices import local_devices
from tests.support.processes import running_worker
from tests.support.replies import GREEDY, assert_same

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    return next((device.name for device in local_devices() if device.default), None) or pytest.skip("there is no GPU")


def run(path, **options):
    with llmrun.load(path, context=1024, **options) as model:
        blocks = {each["name"]: each["blocks"] for each in model.status()["plan"]["devices"] if each["blocks"]}
        return model.chat("Why is the sky blue?", max_tokens=32, **GREEDY), blocks


def test_with_no_options_the_model_runs_on_the_gpu(gpu, model_path):
    reply, blocks = run(model_path)
    assert gpu in blocks and "CPU" not in blocks
    assert_same(reply, run(model_path, devices=[])[0])


def test_gpu_layers_leave_the_rest_on_the_cpu(gpu, model_path):
    reply, blocks = run(model_path, devices=[gpu], gpu_layers=11)
    assert blocks == {"CPU": 20, gpu: 10}
    assert_same(reply, run(model_path)[0])


def test_a_split_over_the_cpu_the_gpu_and_a_gpu_worker_equals_local(gpu, model_path):
    with running_worker(device=gpu) as worker:
        layers = {"CPU": 5, gpu: 10, worker.address: 15}
        reply, blocks = run(model_path, rpc=worker.address, layers=layers)
    assert blocks == layers
    assert_same(reply, run(model_path)[0])


def test_a_context_too_large_for_the_gpu_gives_the_ways_out(gpu, model_path):
    with pytest.raises(llmrun.ModelError, match="shorter context"):
        llmrun.load(model_path, devices=[gpu], context=2**24, cache_type_k="f32", cache_type_v="f32")

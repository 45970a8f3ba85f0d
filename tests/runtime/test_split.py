"""A model over real workers."""

import pytest

import llmrun
from tests.support import tiny
from tests.support.processes import running_worker
from tests.support.replies import GREEDY, assert_same, rescorer
from tests.support.sockets import answering, closed_port, hello

PROMPT = "The three largest cities are"
SETTINGS = {"max_tokens": 16, "ignore_eos": True, **GREEDY}


@pytest.fixture
def rpc(workers):
    return [worker.address for worker in workers]


def run(path, **options):
    with llmrun.load(path, context=512, **options) as model:
        devices = {device["name"]: device for device in model.status()["plan"]["devices"]}
        return model.complete(PROMPT, **SETTINGS), devices


def blocks(devices):
    return {
        name: (each["blocks"], each["output"]) for name, each in devices.items() if each["blocks"] or each["output"]
    }


def test_a_worker_really_holds_the_weights_and_is_busy_meanwhile(model_path):
    with running_worker() as worker:
        before = worker.child().memory_info().rss
        with llmrun.load(model_path, rpc=worker.address, gpu_layers=-1, context=256):
            assert worker.child().memory_info().rss - before > 0.9 * model_path.stat().st_size
            with pytest.raises(llmrun.WorkerError, match="busy"):
                llmrun.load(model_path, rpc=worker.address)


def test_layers_are_exact(model_path, rpc):
    a, b = rpc
    reply, devices = run(model_path, rpc=rpc, layers={"CPU": 3, b: 7, a: 20})
    assert [(name, each["blocks"]) for name, each in devices.items()] == [("CPU", 3), (b, 7), (a, 20)]
    assert devices[a]["kv_bytes"] / 20 == pytest.approx(devices[b]["kv_bytes"] / 7, rel=0.01)
    assert_same(reply, run(model_path, devices=[])[0], rescorer(model_path, PROMPT, **SETTINGS))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda a, b: {"gpu_layers": 3, "devices": [b]}, lambda a, b: {"CPU": (4, False), b: (2, True)}),
        (lambda a, b: {"split_mode": "none", "main_gpu": b}, lambda a, b: {b: (6, True)}),
        (lambda a, b: {"tensor_split": [0, 1]}, lambda a, b: {b: (6, True)}),
        (lambda a, b: {"layers": {a: 2, "CPU": 4}}, lambda a, b: {a: (2, False), "CPU": (4, True)}),
        (lambda a, b: {"split_mode": "tensor", "devices": [a, b]}, lambda a, b: {a: (6, True), b: (6, True)}),
    ],
)
def test_placements_land_where_they_should(tiny_path, rpc, options, expected):
    reply, devices = run(tiny_path, rpc=rpc, **options(*rpc))
    assert blocks(devices) == expected(*rpc)
    assert_same(reply, run(tiny_path)[0], rescorer(tiny_path, PROMPT, **SETTINGS), tolerance=0.05)


@pytest.mark.parametrize("pattern", [r"blk\.0\.ffn", r"blk\.1\.", "attn_norm", r"attn_[kv]\."])
def test_an_override_against_the_split_gives_the_same_text(tiny_path, rpc, pattern):
    plain, before = run(tiny_path, rpc=rpc, tensor_split=[1, 1])
    moved, after = run(tiny_path, rpc=rpc, tensor_split=[1, 1], tensor_overrides={pattern: "RPC1"})
    assert after[rpc[1]]["weights_bytes"] >= before[rpc[1]]["weights_bytes"] + (0 if "norm" in pattern else 50000)
    assert_same(moved, plain, rescorer(tiny_path, PROMPT, **SETTINGS), tolerance=0.05)


def test_experts_stay_on_the_cpu(tmp_path, rpc):
    path = tiny.write("moe", tmp_path / "moe.gguf")
    runs = [run(path, rpc=rpc, devices=rpc[:1], gpu_layers=-1, cpu_experts=experts) for experts in (False, 2, True)]
    everything, most, least = (devices[rpc[0]]["weights_bytes"] for _, devices in runs)
    assert everything - least == pytest.approx(3 * (everything - most), rel=0.05) and least < everything / 3
    assert_same(runs[2][0], runs[0][0], rescorer(path, PROMPT, **SETTINGS), tolerance=0.05)


def test_a_bad_worker_stops_the_load_before_any_download(rpc):
    with answering(hello(9, 9, 9)) as old:
        for bad in (old, closed_port()):
            with pytest.raises(llmrun.WorkerError, match=bad):
                llmrun.load("smollm2:1.7b", rpc=[rpc[0], bad])

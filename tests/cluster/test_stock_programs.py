"""llmrun works with llama.cpp's own programs of the same build. scripts/bench builds them, so CI skips these."""

import re
import subprocess

import httpx
import pytest
from benchmarks import servers
from benchmarks.reference import reference_folder

import llmrun
from llmrun.rpc.probe import probe_each
from llmrun.types.workers import Worker
from tests.support.processes import wait_until
from tests.support.sockets import closed_port

PROGRAMS = reference_folder()  # before LLMRUN_HOME is redirected
QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 7,
}

pytestmark = pytest.mark.skipif(not (PROGRAMS / "llama-server").exists(), reason="scripts/bench has not been run")


def test_a_stock_worker_serves_llmrun(model_path):
    address = closed_port()
    with subprocess.Popen([PROGRAMS / "ggml-rpc-server", "-t", "1", "-p", address.partition(":")[2]]) as worker:
        try:
            wait_until(lambda: isinstance(probe_each([address])[0], Worker))
            with llmrun.load(model_path, rpc=address, devices=[address], context=256) as model:
                assert model.chat(**QUESTION).text == "The capital of France is Paris."
        finally:
            worker.kill()


def test_llmruns_workers_serve_llama_server(model_path, workers):
    flags = ["-c", "256", "--rpc", ",".join(worker.address for worker in workers), "-dev", "RPC0,RPC1", "-ngl", "99"]
    with servers.llama_server(PROGRAMS, model_path, flags) as server:
        reply = httpx.post(f"http://127.0.0.1:{server.port}/v1/chat/completions", json=QUESTION, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == "The capital of France is Paris."


def test_llama_server_takes_a_plans_flags_and_places_the_model_alike(model_path, workers, tmp_path):
    a, b = (worker.address for worker in workers)
    plan = llmrun.plan(model_path, rpc=[a, b], layers={"CPU": 4, b: 6, a: 20}, context=1024)
    flags = [*plan.llama_server_flags, "-v", "--log-file", str(tmp_path / "log")]
    with servers.llama_server(PROGRAMS, model_path, flags) as server:
        reply = httpx.post(f"http://127.0.0.1:{server.port}/v1/chat/completions", json=QUESTION, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == "The capital of France is Paris."
    logged = dict(re.findall(r"RPC0\[(\S+)\] model buffer size = +([\d.]+)", (tmp_path / "log").read_text()))
    planned = {device.name: device.weights_bytes / 2**20 for device in plan.devices[1:]}
    assert {name: float(mebibytes) for name, mebibytes in logged.items()} == pytest.approx(planned, abs=0.02)

import json
import socket

from llmrun.cli import diagnostics
from llmrun.toolchain.builds import Build
from tests.support.processes import run_cli


def findings(*flags):
    result = run_cli("doctor", "--json", *flags)
    return result.returncode, json.loads(result.stdout)["findings"]


def test_a_sound_machine_and_its_worker_pass(own_home, workers):
    status, found = findings("--rpc", workers[0].address, "--port", 0)
    assert status == 0 and {each["subject"] for each in found} == {"build", "gpu", "disk", "port", "worker"}
    assert any(workers[0].address in each["text"] and "same version" in each["text"] for each in found)


def test_each_fault_is_found_and_has_its_fix(own_home):
    (own_home / "config").mkdir(parents=True)
    (own_home / "config/presets.toml").write_text("[presets.a]\nmodle = 'x'")
    (own_home / "cache").write_text("a file in the way")
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, found = findings("--port", taken.getsockname()[1], "--rpc", f"127.0.0.1:{closed.getsockname()[1]}")
    faults = [each for each in found if each["level"] != "ok"]
    for words in ("can't be written", "'modle'", "is taken by", "refused the connection"):
        assert any(words in each["text"] for each in faults), words
    assert status == 1 and all(each["fix"] for each in faults)


def test_a_gpu_that_the_build_cannot_use(monkeypatch, tmp_path):
    monkeypatch.setattr(diagnostics.backend, "gpus_present", lambda: [("CUDA", "nvcc")])
    (finding,) = diagnostics._gpus(Build(tmp_path, ""), [])
    assert finding.fix == "Install nvcc, and run `llmrun setup --backend cuda`."
    (tmp_path / "ggml-cuda.dll").touch()
    (finding,) = diagnostics._gpus(Build(tmp_path, ""), [])
    assert "driver" in finding.fix

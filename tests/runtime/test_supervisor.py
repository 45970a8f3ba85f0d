import os
import signal
import subprocess
import sys

import pytest

import llmrun
from llmrun.runtime.loading.engine_client import EngineClient
from tests.support.processes import is_gone, wait_until
from tests.support.replies import GREEDY, assert_same, rescorer


@pytest.mark.parametrize(("how", "cause"), [("SIGKILL", "killed by SIGKILL"), ("SIGABRT", "crashed (Abort")])
@pytest.mark.posix
def test_open_requests_go_on_after_a_death(tiny_path, caplog, how, cause):
    settings = {"max_tokens": 3000, "ignore_eos": True, **GREEDY}
    with llmrun.load(tiny_path, parallel=1, threads=1) as model:
        running, queued = (model.stream_completion("a", **settings) for _ in range(2))
        text = next(running)
        os.kill(first := model.status()["pid"], getattr(signal, how))
        assert text + "".join(running) == running.reply().text
        assert len(running.reply().tokens) == len(queued.reply().tokens) == 3000
        assert_same(running.reply(), queued.reply(), rescorer(model, "a", **settings), tolerance=0.05)
        status = model.status()
    assert (status["state"], status["recoveries"]) == ("ready", 1) and status["pid"] != first and cause in caplog.text


@pytest.mark.posix
def test_a_request_that_keeps_crashing_the_engine_fails_alone(tiny_path, monkeypatch):
    def send_and_crash(engine, id, command):
        if getattr(command, "prompt", None) == "poison":
            os.kill(engine.pid, signal.SIGABRT)
        else:
            send(engine, id, command)

    send = EngineClient.send
    monkeypatch.setattr(EngineClient, "send", send_and_crash)
    with llmrun.load(tiny_path, context=2048) as model:
        before, poison, after = (
            model.stream_completion(prompt, max_tokens=500, ignore_eos=True) for prompt in ("a", "poison", "b")
        )
        with pytest.raises(llmrun.EngineError, match=r"(?s)3 times in a row.*Abort"):
            poison.reply()
        assert len(before.reply().tokens) == len(after.reply().tokens) == 500


def test_closing_ends_the_engine_and_its_requests(tiny_path):
    with llmrun.load(tiny_path) as model:
        pid, stream = model.status()["pid"], model.stream_completion("a", ignore_eos=True)
    assert is_gone(pid)
    for use in (stream.reply, lambda: model.tokenize("a")):
        with pytest.raises(llmrun.EngineError, match="closed"):
            use()


def test_closing_while_it_plans_leaves_no_engine(tiny_path, monkeypatch):
    def close_and_start(engine, *args):
        model.close()
        start(engine, *args)
        pids.append(engine.pid)

    start, pids, model = EngineClient.__init__, [], llmrun.Pool(tiny_path).get()
    monkeypatch.setattr(EngineClient, "__init__", close_and_start)
    with pytest.raises(llmrun.EngineError, match="closed"):
        model.load()
    wait_until(lambda: pids and is_gone(pids[0]))


def test_a_model_lives_as_long_as_its_stream_and_no_longer(tiny_path):
    model = llmrun.load(tiny_path)
    pid, stream = model.status()["pid"], model.stream_completion("a", max_tokens=200, ignore_eos=True)
    del model
    assert len(stream.reply().tokens) == 200
    del stream
    wait_until(lambda: is_gone(pid))


def test_a_scripts_own_types_and_a_noisy_start_up_do_no_harm(tiny_path, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome!', end='', flush=True)")
    script = """
import enum, sys, llmrun
class Word(str, enum.Enum): F16 = "f16"
class Mine(llmrun.ModelParams): pass
with llmrun.load(sys.argv[1], params=Mine(), cache_type_k=Word.F16) as model:
    print(model.tokenize(Word.F16))
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", script, tiny_path], env=env, text=True, timeout=60)
    assert output == f"Welcome!{list(b'f16')}\n"


def test_a_script_needs_no_main_guard_and_its_engine_dies_with_it(tiny_path, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file of the user was imported by the engine')")
    script = "import llmrun, sys; m = llmrun.load(sys.argv[1]); print(m.status()['pid'], flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, tiny_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    wait_until(lambda: is_gone(pid))

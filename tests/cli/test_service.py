"""Options from the environment, units, signals and completion."""

import os
import plistlib
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from benchmarks.machines import machine

import llmrun
from tests.support.processes import is_gone, run_cli, running_server, running_worker, wait_until


def test_options_come_from_the_environment_and_flags_win(tiny_path, monkeypatch):
    for name, value in {"API_KEY": "one key,two", "CTX_SIZE": "512", "ALIAS": "env", "LOCAL": "1"}.items():
        monkeypatch.setenv(f"LLMRUN_{name}", value)
    with running_server(tiny_path, "--alias", "flag") as server:
        assert httpx.get(f"{server.url}/status", headers={"X-Api-Key": "one"}).status_code == 401
        (model,) = httpx.get(f"{server.url}/status", headers={"X-Api-Key": "one key"}).json()["models"]
        assert (model["name"], model["plan"]["context"]) == ("flag", 512)
        assert "flag" in run_cli("ps", "--port", server.address.split(":")[1], env={"LLMRUN_API_KEY": "two"}).stdout
    for name, value in (("LLMRUN_API_KEY", ""), ("LLMRUN_PORT", "many")):
        result = run_cli("serve", tiny_path, env={name: value})
        assert (result.returncode, name in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.posix
def test_units_run_the_same_command_with_the_key_out_of_its_arguments(tmp_path):
    flags = ["serve", "smollm2:135m", "--alias", '5% of $HOME "x"\nExecStartPre=/bin/false', "--port=9000"]
    unit = run_cli(*flags, "--api-key", "s3cret", "--print-unit", "systemd", cwd=tmp_path).stdout
    settings = [line.split("=", 1) for line in unit.splitlines() if "=" in line]
    (start,) = (value for name, value in settings if name.startswith("ExecStart"))
    words = [
        each.encode().decode("unicode_escape").replace("%%", "%").replace("$$", "$") for each in shlex.split(start)
    ]
    assert words == [sys.executable, "-P", "-m", "llmrun", *flags] and "5%% of $$HOME" in start
    assert ["Environment", '"LLMRUN_API_KEY=s3cret"'] in settings and ["WorkingDirectory", str(tmp_path)] in settings

    job = plistlib.loads(run_cli("worker", "--print-unit=launchd", "--name", "attic").stdout.encode())
    assert (job["Label"], job["ProgramArguments"][4:]) == ("llmrun-worker-attic", ["worker", "--name", "attic"])
    assert job["EnvironmentVariables"]["LLMRUN_HOME"] == os.environ["LLMRUN_HOME"]
    assert run_cli("serve", "--host", "0.0.0.0", "--print-unit", "systemd").returncode == 2


@pytest.mark.parametrize(
    ("how", "drain_s", "tokens", "last_words", "status"),
    [
        (signal.SIGTERM, 200, 1000, '"predicted_n":1000', 0),
        (signal.SIGTERM, 0.2, None, "was closed", 0),
        (signal.SIGINT, 200, None, "was closed", 130),
    ],
)
@pytest.mark.posix
def test_sigterm_drains_and_ctrl_c_does_not(tiny_path, how, drain_s, tokens, last_words, status):
    with running_server(tiny_path, "--drain", drain_s, "-t", 1, "--spec", "off") as server:
        engine = server.child()
        body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": tokens}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
            server.process.send_signal(how)
            assert last_words in response.read().decode()
        assert server.process.wait(20) == status and is_gone(engine.pid)


@pytest.mark.posix
def test_a_worker_lets_a_reply_finish_and_ends_cleanly(tiny_path, own_home):
    with machine("attic") as attic, llmrun.load(tiny_path, layers={"attic": 6}, threads=1, spec="off") as model:
        stream = model.stream_completion("a", max_tokens=150, ignore_eos=True)
        next(stream)
        worker, *children = attic.processes()
        worker.terminate()
        assert len(stream.reply().tokens) == 150 and model.status()["recoveries"] == 0
        assert worker.wait(30) == 0
        wait_until(lambda: all(is_gone(each.pid) for each in children))
    with running_worker() as plain:
        child = plain.child()
        plain.process.terminate()
        assert plain.process.wait(20) == 0 and is_gone(child.pid)


@pytest.mark.parametrize(
    ("words", "offered"),
    [("chat smollm2 : 3", ["360m"]), ("serve a.gguf my", ["mymodel"]), ("chat x -md smollm2 : 13", ["135m"])],
)
@pytest.mark.posix
def test_bash_completes_the_names_of_models(own_home, words, offered):
    (own_home / "config").mkdir(parents=True)
    (own_home / "config/presets.toml").write_text('[presets.mymodel]\nmodel = "x"\naliases = ["my$(reboot)"]')
    script = f"""
        eval "$(_LLMRUN_COMPLETE=source_bash llmrun)"
        COMP_WORDS=(llmrun {words}); COMP_CWORD={len(words.split())}
        _llmrun_completion llmrun; echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True).split() == offered

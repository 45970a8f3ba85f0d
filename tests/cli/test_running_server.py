"""What a user does beside a running server: chat, plan, status, and the terminal chat's commands."""

import json
import os
import re
import stat

import pexpect
import pytest

import llmrun
from llmrun.system.running_servers import running_servers
from tests.support import templates, tiny
from tests.support.hub import running_hub
from tests.support.processes import run_cli, running_server, wait_until

pytestmark = pytest.mark.slow

PRESETS = """
[server]
api_key = "hunter2"
log_file = "server.log"

[load]
context = 512
threads = 1

[presets.a]
model = "m.gguf"
sampling.logit_bias = { 97 = 100 }

[presets.b]
model = "m.gguf"
sampling.logit_bias = { 98 = 100 }
"""


@pytest.fixture(scope="module")
def folder(home, tmp_path_factory):
    """The home of this module, whose server other tests' chats must not find."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "config").mkdir()
    tiny.write("llama", folder / "config/m.gguf", templates.source("xml"))
    (folder / "config/presets.toml").write_text(PRESETS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMRUN_HOME", str(folder))
        yield folder


@pytest.fixture(scope="module")
def server(folder):
    with running_server("a", "b", "--jinja", "-n", 3) as server:
        yield server


def saved_chats(folder):
    return [json.loads(path.read_text()) for path in sorted((folder / "data/chats").glob("2*"), key=os.path.getmtime)]


def test_chat_uses_the_server_without_its_key_and_says_so(server, folder):
    result = run_cli("chat", "b", "Secret", "words")
    assert (result.stdout, result.stderr) == ("bbb\n", f"Using b on the server at {server.url}.\n")
    line = r"(?m)^[\d-]+ [\d:]+ 127.0.0.1 POST /llmrun/v1/stream 200 \S+ model=b prompt=\d+ cached=0 completion=3 "
    wait_until(lambda: re.search(line, server.log) and re.search(line, (folder / "config/server.log").read_text()))
    (record,) = (folder / "data/servers").glob("*.json")
    assert "Secret" not in server.log and "hunter2" not in server.log + record.read_text()
    assert os.name != "posix" or stat.S_IMODE(record.stat().st_mode) == 0o600

    assert run_cli("chat", "--continue", "And then?", "-n", 1).stdout == "b\n"
    assert [each["content"] for each in saved_chats(folder)[-1]["messages"]] == [
        "Secret words",
        "bbb",
        "And then?",
        "b",
    ]


def test_a_load_option_makes_a_second_load_and_another_server_is_named(server, tmp_path):
    result = run_cli("chat", "a", "Hi", "-n", 2, "-c", 256, "--no-save")
    assert result.stdout == "aa\n" and "has a, but a load option (-c) needs a second load.\nLoading a" in result.stderr
    elsewhere = {"LLMRUN_HOME": str(tmp_path), "LLMRUN_API_KEY": "hunter2"}
    assert run_cli("chat", "a", "Hi", "--server", server.address, env=elsewhere).stdout == "aaa\n"
    result = run_cli("chat", "a", "Hi", "--server", server.url, "-ngl", 5)
    assert result.returncode == 2 and "(-ngl) can't change the model of the server" in result.stderr


def test_another_file_of_the_same_name_is_not_the_servers_model(server, folder, tmp_path):
    with pytest.raises(llmrun.UnknownModelError):
        llmrun.connect(model=tiny.write("llama", tmp_path / "a.gguf"))
    with pytest.raises(llmrun.UnknownModelError):  # both presets have options of their own
        llmrun.connect(model=folder / "config/m.gguf")


def test_status_shows_what_is_held_and_for_whom(server, folder):
    llmrun.connect(model="a").chat("Hi")
    (folder / "cache/prefixes/v1/model").mkdir(parents=True)
    (folder / "cache/prefixes/v1/model/entry.zip").write_bytes(bytes(2**21))
    shown = run_cli("status").stdout
    assert re.search(r"holds:\n  a, ready: [\d.]+ MiB of CPU\n    for 127.0.0.1: last used \d+ s ago\n", shown)
    assert "b, ready: the same memory as a" in shown and "2.0 MiB of prefixes" in shown
    assert run_cli("clean", "prefixes").stderr == "Freed 2.0 MiB of prefixes.\n"
    report = json.loads(run_cli("status", "--json").stdout)
    assert ([each["url"] for each in report["servers"]], report["workers"]) == ([server.url], [])
    assert [each["size_bytes"] for each in report["caches"]] == [0, 0]
    assert re.search(r"b +ready +0 +512 +shared with a", run_cli("ps").stdout)


def test_a_shortfall_names_the_server(server, tiny_path):
    holder = rf"Others hold memory now:\n  - The server at {server.url} holds .* for a, b. `llmrun unload a`"
    for function in (llmrun.plan, llmrun.load):
        with pytest.raises(llmrun.ModelError, match=holder):
            function(tiny_path, memory={"CPU": "1M"})


def test_a_bad_edit_is_logged_with_no_request(server, folder):
    path = folder / "config/presets.toml"
    path.write_text(PRESETS.replace("threads", "thraeds"))
    wait_until(lambda: re.search("presets stay as they were.*line 8: 'thraeds'", server.log))
    assert run_cli("chat", "a", "Hi", "--no-save").stdout == "aaa\n"
    assert "keeps its earlier presets" in run_cli("status").stdout
    path.write_text(PRESETS)
    wait_until(lambda: "The presets were read again" in server.log)


def test_the_terminal_chat(server, folder, terminal, tmp_path):
    def contents():
        return [each["content"] for each in saved_chats(folder)[-1]["messages"]]

    def completed(keys, shown):
        chat.child.send(f"{keys}\t")
        chat.child.expect_exact(shown)

    (tmp_path / "my notes.txt").write_text("Grüße\r\n", "utf-16")
    chat = terminal("a", "--reasoning", "off")
    assert "/retry" in chat.enter("/?") and "no message yet" in chat.enter("/retry")
    chat.enter("one")
    chat.enter("/set max_tokens 1")
    chat.enter("/retry")
    assert contents() == ["one", "a"]

    completed("/fi", "le")
    completed(f" {tmp_path}/my n", "otes.txt")
    assert "will have my notes.txt, of 5 characters" in chat.enter("")
    assert "goes on with b" in chat.enter("/model b") and "There is no model" in chat.enter("/model nope")
    chat.enter("two")
    chat.enter("/edit")
    chat.enter(" more")
    file_part = {"type": "text", "text": "File: my notes.txt\nGrüße\n"}
    assert contents() == ["one", "a", [file_part, {"type": "text", "text": "two more"}], "b"]
    assert "maximum context length" in chat.enter(f"/edit {'x' * 600}") and len(contents()) == 4
    chat.enter("/undo")
    assert "Reasoning is off" in chat.enter("/think") and "Reasoning is low" in chat.enter("/think low")
    assert "maximum context length" in chat.enter("y" * 600)
    chat.child.close(force=True)

    assert run_cli("chat", "Why?").stdout == "aaa\n"  # as a script's, it is not the chat to continue
    chat = terminal("--continue")
    assert re.search(r"(?s)Using b on.*>>> one.*a.*yyy.*That got no reply", chat.opening)
    assert "Reasoning is low" in chat.enter("/think")
    chat.enter("/think off")
    chat.enter("/edit three")
    chat.enter("/clear")
    assert contents() == ["one", "a", "three", "b"]
    chat.child.send("/bye\r")
    chat.child.expect(pexpect.EOF)
    assert chat.child.wait() == 0


def test_a_cards_line_serves_and_a_killed_server_is_forgotten(own_home, tiny_path, tmp_path, monkeypatch):
    with running_hub() as hub:
        hub.repos["me/tiny"] = {"t-Q8_0.gguf": tiny_path.read_bytes()}
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        line = "-hf me/tiny:Q8_0 --jinja -ngl 99 --temp 0.6 --top-k 1 --no-mmap -c 256 -n 20"
        with running_server(*line.split()) as server:
            model = llmrun.connect()
            assert "-ngl 99 has no effect" in server.log and "none" in model.load().llama_server_flags
            assert len({model.chat("Hi", seed=seed).tokens for seed in range(4)}) == 1
            assert len({model.chat("Hi", seed=seed, top_k=0, temperature=5).tokens for seed in range(4)}) == 4
            server.kill()
            assert running_servers() == []
            with pytest.raises(llmrun.EngineError, match="No server answers"):
                model.chat("Hi")

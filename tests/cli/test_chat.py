import json
import re
import sys

import pexpect
import pytest

from llmrun.cli.commands.chat import _may_be_prompt
from llmrun.cli.interactive.model_source import ModelSource
from llmrun.cli.main import commands
from llmrun.runtime import api
from llmrun.store.library import Library
from tests.support import tiny, tiny_vision
from tests.support.processes import LLMRUN, run_cli

FRANCE = "What is the capital of France?"
GREEDY = ("--temp", 0, "-n", 12, "-c", 512)


def test_a_split_of_one_to_two_writes_the_local_text(model_path, workers):
    a, b = (worker.address for worker in workers)
    local = run_cli("chat", model_path, "-p", FRANCE, *GREEDY, "-dev", "none")
    split = run_cli("chat", model_path, "-p", FRANCE, *GREEDY, "--rpc", f"{a},{b}", "-ts", "1,2")
    assert local.stdout.startswith("The capital of France is Paris")
    assert (split.returncode, split.stdout) == (0, local.stdout)
    # Of 31 layers, the output layer being the last.
    assert f"{a}: 11 blocks, {b}: 19 blocks and the output layer; 1 slot;" in split.stderr


@pytest.mark.parametrize(("name", "flags", "parallel"), [("plain", ["-np", "3"], 3), ("crowded", [], 2)])
def test_a_flag_or_a_preset_gives_a_chat_more_slots(tmp_path, monkeypatch, name, flags, parallel):
    def stop_with_slots(reference, options, settings):
        raise SystemExit(options.parallel)

    model = f"model = '{tiny.write('llama', tmp_path / 'm.gguf')}'"
    presets = tmp_path / "presets.toml"
    presets.write_text(f"[presets.plain]\n{model}\n[presets.crowded]\n{model}\nload.parallel = 2\n")
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(api, "model_spec_of", stop_with_slots)
    with pytest.raises(SystemExit, match=str(parallel)):
        commands().main(["chat", name, "-p", "hi", "--presets", str(presets), *flags], standalone_mode=False)


def test_a_chat_looks_for_another_programs_copy_once(monkeypatch):
    def stop(reference, options, settings):
        raise SystemExit

    looked_for = []
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(api, "model_spec_of", stop)
    monkeypatch.setattr(Library, "external_copy", lambda _, reference: looked_for.append(reference))
    with pytest.raises(SystemExit):
        commands().main(["chat", "maker/Fox-GGUF", "-p", "hi", "--server", "none"], standalone_mode=False)
    assert looked_for == ["maker/Fox-GGUF"]


def test_piped_text_is_the_prompt_or_follows_it(model_path):
    assert "Paris" in run_cli("chat", model_path, *GREEDY, input=FRANCE).stdout
    assert (
        "Rome"
        in run_cli("chat", model_path, "-p", "What is the capital of this country?", *GREEDY, input="Italy").stdout
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((["-ts", split], "A, B") for split in ("1,-1", "0,0", "nan,1", "1,1,1,1", "1,x", ",".join("1" * 17))),
        (["--layers", "CPU"], "CPU=10,CUDA0=22"),
        (["-ngl", "many"], "gpu_layers must be"),
        (["-ot", r"blk\.\d{1,2}\.nothing=CPU"], "{1,2}"),
        (["-fa", "maybe"], "auto, off, on"),
        (["--set", "topk=3"], "Did you mean 'top_k'"),
        (["--no-such-flag"], "No such option"),
    ],
    ids=str,
)
def test_a_wrong_call_exits_with_2(tiny_path, workers, flags, message):
    addresses = [worker.address for worker in workers]
    result = run_cli("chat", tiny_path, "-p", "hi", "--rpc", ",".join(addresses), *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message.replace("A, B", ", ".join(addresses)) in result.stderr


def test_a_failure_exits_with_1():
    result = run_cli("chat", "missing.gguf", "-p", "hi")
    assert (result.returncode, result.stderr) == (
        1,
        "error: There is no file or folder missing.gguf. Check the path.\n",
    )


def test_a_session(terminal, model_path, tmp_path):
    def saved():
        chat.enter(f"/save {tmp_path}/chat.json")
        return json.loads((tmp_path / "chat.json").read_text())

    chat = terminal(model_path, "--temp", 0)
    assert all(f"/{name}" in chat.enter("/help") for name in ("clear", "system", "set", "save", "load"))
    assert "Did you mean '/clear'" in chat.enter("/claer")
    assert "must be a number" in chat.enter("/set top_p 7")
    chat.enter("/set max_tokens 8")
    chat.enter("/system Be brief.")
    assert re.search(r"Paris.*8 tokens at [\d.]+ tok/s", chat.enter(FRANCE), re.DOTALL)
    for keys in (
        "\x1b[A",
        "one\\\rtwo",
        "one\x1b\rtwo",
        '"""\rone\rtwo"""',
    ):  # history, then three ways to break a line
        chat.enter(keys)
    assert [message["content"] for message in saved()["messages"][::2]] == [FRANCE] * 2 + ["one\ntwo"] * 3
    assert re.search(r"WEIGHTS +KV.*CPU +[\d.]+ MiB", chat.enter("/memory"), re.DOTALL)
    assert (saved()["system"], saved()["settings"]) == ("Be brief.", {"temperature": 0, "max_tokens": 8})

    chat.enter("/clear")
    assert "Loaded 10 messages" in chat.enter(f"/load {tmp_path}/chat.json")
    chat.enter("/clear")
    chat.enter("/flush")
    assert re.search(r"with\s+0\s+of", chat.enter(FRANCE))
    chat.enter("/clear")
    chat.enter("/set max_tokens default")
    chat.enter("/set ignore_eos true")
    assert "Stopped after" in chat.enter(FRANCE, then=lambda child: (child.expect("Paris"), child.sendintr()))
    assert "Paris" in saved()["messages"][1]["content"]
    chat.child.sendeof()
    chat.child.expect(pexpect.EOF)
    assert chat.child.wait() == 0


def test_an_outgrown_conversation_says_so_and_goes_on(terminal, tiny_path):
    chat = terminal(tiny_path, "-c", 256, "-n", 10, "--set", "ignore_eos=true")
    outputs = [chat.enter("x" * 50) for _ in range(4)]
    assert "dropping the oldest" not in outputs[0] and "dropping the oldest" in "".join(outputs)
    assert all("10 tokens at" in output for output in outputs)
    assert "maximum context length is 256" in chat.enter("x" * 300)


def test_a_model_cannot_drive_the_terminal(terminal, tiny_path):
    only_escapes = ("-n", 3, "--set", 'logit_bias={"27": 100}')
    assert r"\x1b\x1b\x1b" in terminal(tiny_path, *only_escapes).enter("hi")
    assert pexpect.run(
        " ".join(map(repr, [*LLMRUN, "chat", str(tiny_path), "-p", "hi", *map(str, only_escapes)]))
    ).endswith(rb"\x1b\x1b\x1b" + b"\r\n")


def test_moe_and_lora_flags_reach_the_load(tmp_path, tiny_path):
    assert "no experts" in run_cli("chat", tiny_path, "-p", "hi", "--n-cpu-moe", 2).stderr
    adapter = tiny.write_lora(tmp_path / "adapter.gguf")
    assert (
        len({run_cli("chat", tiny_path, "-p", "hi", *GREEDY, *flags).stdout for flags in ([], ["--lora", adapter])})
        == 2
    )


def test_reasoning_goes_to_standard_error(tiny_path, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}<think>")
    only_x = 'logit_bias={"120": 99}'
    result = run_cli("chat", tiny_path, "--chat-template-file", template, "-p", "Hi", "-n", 5, "--set", only_x)
    assert result.stdout == "\n" and "xxxxx" in result.stderr


@pytest.mark.slow
def test_images_go_with_the_next_message_and_into_a_saved_chat(terminal, tmp_path):
    def prompt_tokens(printed):
        return int(re.search(r"of (\d+) prompt tokens", printed)[1])

    photo = tmp_path / "my photo.png"
    tiny_vision.picture(1).save(photo)
    chat = terminal(tiny_vision.write("gemma3", tmp_path), "--image", photo, "-n", 1, "-c", 1024, "--local")
    assert "will have 2 image(s)" in chat.enter(f"/image {tmp_path}/my\\ photo.png")
    assert "not an image" in chat.enter(f"/image {__file__}")
    first = prompt_tokens(chat.enter("Hi"))
    assert first > 2 * tiny_vision.GEMMA3_TOKENS
    chat.enter(f"/save {tmp_path / 'chat.json'}")
    chat.enter(f"/image '{photo}'")
    chat.enter("/image none")
    photo.unlink()
    second = prompt_tokens(chat.enter("So"))
    assert first < second < first + tiny_vision.GEMMA3_TOKENS
    chat.enter(f"/load {tmp_path / 'chat.json'}")
    assert prompt_tokens(chat.enter("So")) == second


def test_an_image_for_a_model_without_vision_is_refused_before_the_load(tiny_path, tmp_path):
    tiny_vision.picture(1).save(tmp_path / "a.png")
    result = run_cli("chat", tiny_path, "--image", tmp_path / "a.png", "-p", "Hi")
    assert result.returncode == 2 and "has no vision" in result.stderr and "Loading" not in result.stderr


@pytest.mark.parametrize(
    ("argument", "is_prompt"),
    [
        *((each, True) for each in ("Why is it so", "Why?", "src/main.py has a bug", "为什么")),
        *((each, False) for each in ("smolm2", "qwen3:8b", "me/repo:Q8_0", "My Models/m.gguf", "~/My Models", "")),
    ],
)
def test_a_lone_argument_is_a_prompt_only_if_it_cannot_be_a_model(argument, is_prompt):
    assert _may_be_prompt(argument, resumes=False) == is_prompt


def test_a_models_name_may_have_a_space(tmp_path):
    tiny.write("llama", tmp_path / "my model.gguf")
    source = ModelSource({"presets": None, "models_dir": tmp_path}, "none", None)
    assert source.is_model("my model") and not source.is_model("my question")

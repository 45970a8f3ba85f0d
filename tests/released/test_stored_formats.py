"""Files that the release wrote are still read. Their names and places are a part of each format.

The presets are read in test_http.py.
"""

import base64
import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import socket
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest

import llmrun
from tests.released.common import (
    SAMPLES,
    age,
    chatting,
    cli,
    converted_model,
    lacks,
    put,
    reused,
    running_worker,
    sample,
)
from tests.support.hub import running_hub

pytestmark = pytest.mark.usefixtures("own_home")

TEXT, TOKENS = "The class defines a method.", [1, 330, 366, 441, 354, 261, 462, 16]
LOGPROBS = [-11.41, -6.4, -9.09, -6.25, -8.39, -7.88, -6.09]  # of the converted model, for all but the first token


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()


def assert_is_the_converted_model(model):
    assert model.tokenize(TEXT, add_special=True) == TOKENS
    scored = model.complete(TOKENS, max_tokens=1, prompt_logprobs=True).prompt_logprobs
    assert [each.logprob for each in scored[1:]] == pytest.approx(LOGPROBS, abs=0.15)


def test_a_fetched_models_record_and_claim(own_home, tiny_path, tmp_path):
    record, claim = (sample(name, HUB=tmp_path / "hub") for name in ("record-fetched.json", "claim.json"))
    link, partial = Path(claim["path"]), put(Path(claim["partial"]), b"unfinished")
    blob = put(partial.with_suffix(""), tiny_path.read_bytes())
    link.parent.mkdir(parents=True)
    link.symlink_to(blob)
    stored = [
        put(own_home / "data/models/tiny-Q4_K_M-9f1a2ee7.json", record),
        put(own_home / f"data/models/downloads/{digest(link)}.json", claim),
    ]
    assert re.search(rf"me/tiny:Q4_K_M +Q4_K_M .* llmrun +{re.escape(str(link))}", cli("ls").stdout)
    cli("rm", "me/tiny")
    assert not [each for each in (*stored, link, blob, partial) if os.path.lexists(each)]


def test_a_converted_model_and_its_record(own_home, tmp_path):
    """The source's files have only the sizes and the time of the real ones, so they can't be converted again."""
    source = tmp_path.resolve() / "small"
    for name, size in {"config.json": 323, "model.safetensors": 511387, "tokenizer.json": 53807}.items():
        os.utime(put(source / name, bytes(size)), (1_700_000_000, 1_700_000_000))
    path = converted_model(own_home / f"data/models/small-Q8_0-{digest(f'{source}:Q8_0')[:8]}.gguf")
    record = put(path.with_suffix(".json"), sample("record-converted.json", SOURCE=source, MODEL=path))
    with llmrun.load(source, context=256, threads=1, devices=[]) as model:
        assert model.info().path == path
        assert_is_the_converted_model(model)
    os.utime(source / "model.safetensors")
    with pytest.raises(llmrun.ModelError, match=r"config\.json"):
        llmrun.load(source)
    cli("rm", source)
    assert not (path.exists() or record.exists())


def test_a_saved_chat_and_the_input_history(own_home, tiny_path, tmp_path):
    history = put(own_home / "data/chat-history-v1", (SAMPLES / "chat-history-v1").read_bytes())
    shutil.copy(SAMPLES / "chat.json", tmp_path)
    with chatting(tiny_path, "-c", 512, "-t", 1, cwd=tmp_path) as (terminal, enter):
        terminal.send("\x12set max_t")  # Ctrl-R, for the oldest entry
        terminal.expect_exact("okens 3")
        terminal.send("\x07\x15\x1b[A")  # give that up, and go up to the newest
        terminal.expect_exact("French")
        assert "Answer\nin French." in enter("")
        enter("/load chat.json")
        assert "aaa" in enter("More")
        enter("/save again.json")
        assert set(re.findall(r"/[a-z]+", enter("/help"))) >= {
            "/system",
            "/set",
            "/save",
            "/load",
            "/flush",
            "/memory",
            "/clear",
            "/help",
            "/exit",
        }
    saved, again = sample("chat.json"), json.loads((tmp_path / "again.json").read_bytes())
    assert not lacks(again, {"system": saved["system"], "settings": saved["settings"]})
    expected = [*saved["messages"], {"role": "user", "content": "More"}, {"role": "assistant", "content": "aaa"}]
    assert not any(lacks(*pair) for pair in zip(again["messages"], expected, strict=True))
    assert history.read_bytes().startswith((SAMPLES / "chat-history-v1").read_bytes())


def test_figures_and_the_json_of_devices_and_plan(own_home, tmp_path):
    """The workers never answer, so all that the plan knows of them is from the samples."""
    listed = json.loads(cli("devices", "--local", "--json").stdout)
    row = {
        "name": "CPU",
        "kind": "cpu",
        "state": "ready",
        "description": "<text>",
        "free_bytes": "<int>",
        "total_bytes": "<int>",
        "address": None,
        "round_trip_s": None,
    }
    assert not lacks(listed, {"devices": [row], "unavailable": []})
    cpu = next(each for each in listed["devices"] if each["name"] == "CPU")
    machine = {"MACHINE": platform.node(), "BUILD": version("llama-cpp-python")}
    machine |= {"DESCRIPTION": cpu["description"], "TOTAL_BYTES": cpu["total_bytes"]}

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b, running_hub() as hub:
        used, spare = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
        stored = {}
        for worker in (used, spare):
            for name in ("cpu-speed", "worker-speed", "link", "worker"):
                content = sample(f"measurements/{name}.json", WORKER=worker, **machine) | {"time": time.time()}
                key = digest(json.dumps(content["key"], sort_keys=True))[:24]
                stored[put(own_home / f"cache/measurements/{key}.json", content)] = content
        hub.repos["me/small"] = {"small-Q8_0.gguf": converted_model(tmp_path / "small.gguf").read_bytes()}
        flags = ["--rpc", f"{used},{spare}", "--layers", f"CPU=1,{used}=1", "-c", 256, "-t", 1, "--json"]
        plan = json.loads(cli("plan", "me/small", *flags, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}).stdout)

    assert {path: json.loads(path.read_bytes()) for path in own_home.glob("cache/measurements/*.json")} == stored
    assert "guess" not in str(plan["notes"])
    # The release predicted 1,859 and 117,000 from them. Without the link's figures, it predicts under a third of that.
    assert 900 < plan["predicted"]["decode_tokens_per_s"] < 4000
    assert 50_000 < plan["predicted"]["prefill_tokens_per_s"] < 250_000
    sizes = dict.fromkeys(("weights_bytes", "kv_bytes", "compute_bytes", "budget_bytes"), "<int>")
    turn = {
        "prompt_tokens": "<int>",
        "reply_tokens": "<int>",
        "first_token_s": "<number>",
        "decode_tokens_per_s": "<number>",
    }
    expected = {
        "context": 256,
        "ubatch_size": "<int>",
        "devices": [{"name": name, "blocks": 1, "output": "<flag>", **sizes} for name in ("CPU", used)],
        "cpu_experts": 0,
        "draft_device": None,
        "unused": [{"name": spare, "reason": "<text>"}],
        "predicted": {"turn": turn},
        "notes": ["<text>"],
        "llama_server_flags": ["--rpc"],
        "quants": [
            {"name": "Q8_0", "file_bytes": 165120, "fits": True, "context": 256, "decode_tokens_per_s": "<number>"}
        ],
    }
    assert not lacks(plan, expected)


def processor():
    """As the release names it in the record of a build."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    sets = re.findall(r"\b(?:avx|sse|ssse|fma|f16c|bmi|amx|asimd|sve|sme|i8mm|bf16)\w*", flags[0]) if flags else ()
    return f"{platform.machine()} {' '.join(sorted(sets)) or platform.processor()}"


def test_the_build_in_use_and_the_json_of_doctor(own_home, tmp_path):
    def findings():
        return json.loads(cli("doctor", "--port", 0, "--json").stdout)["findings"]

    site = tmp_path / "site"
    record = sample("in-use.json", SITE=site, BUILD=version("llama-cpp-python"), PROCESSOR=processor())
    put(own_home / f"cache/toolchain/in-use-{digest(Path(sys.prefix).resolve())[:12]}.json", record)
    gone = findings()
    assert not lacks(gone, [{"level": "warning", "subject": "build", "text": "<text>", "fix": "<text>"}])
    assert any(each["level"] == "warning" and "for cpu" in each["text"] for each in gone)
    site.mkdir()
    (site / "llama_cpp").symlink_to(Path(importlib.util.find_spec("llama_cpp").origin).parent)
    assert any((each["level"], each["subject"]) == ("ok", "build") and str(site) in each["text"] for each in findings())


def test_a_pairing_with_its_keys_weights_code_and_address(own_home, tmp_path):
    home = tmp_path / "worker"
    station, there = home / "data/cluster/workers/attic", {"LLMRUN_HOME": str(home)}
    shutil.copytree(SAMPLES / "cluster/workers/attic", station)
    shutil.copytree(SAMPLES / "weights", home / "cache/weights")
    shutil.copytree(SAMPLES / "cluster/client", own_home / "data/cluster/client")
    pieces = age(list(home.glob("cache/weights/attic/v1/*")))
    env = there | {"LLMRUN_WORKER_NAME": "attic", "LLMRUN_WORKER_DEVICE": "CPU", "LLMRUN_WORKER_THREADS": "1"}
    with running_worker("--listen", "127.0.0.1:0", env=env) as worker:
        (pairing,) = own_home.glob("data/cluster/client/workers/*.json")
        put(pairing, sample(f"cluster/client/workers/{pairing.name}", WORKER=worker.address))
        with llmrun.load(
            converted_model(tmp_path / "small.gguf"), context=256, threads=1, devices=["attic"], gpu_layers=2
        ) as model:
            assert_is_the_converted_model(model)
            used = {"name": "attic", "state": "in use", "error": None, "round_trip_s": "<number>"}
            assert not lacks(model.status(), {"workers": [used]})
        assert pieces and reused(pieces) == pieces.keys()

        # A worker writes these two anew when it starts, so the samples go in afterwards.
        put(station / "invitation.json", sample("cluster/workers/attic/invitation.json") | {"made": time.time()})
        code = (SAMPLES / "open-code.txt").read_text().strip()
        newcomer = {"LLMRUN_HOME": str(tmp_path / "newcomer")}
        assert "attic" in cli("pair", code, "--address", worker.address, env=newcomer).stderr
        shutil.copy(SAMPLES / "cluster/workers/attic/listening.json", station)
        code = cli("pair", env=there).stdout.split()[-1].upper()
        assert (41217).to_bytes(2) + bytes([127, 0, 0, 1]) in base64.b32decode(code + "=" * (-len(code) % 8))

    (client,) = (SAMPLES / "cluster/workers/attic/clients").iterdir()
    cli("unpair", "laptop", env=there)
    assert not (station / "clients" / client.name).exists()

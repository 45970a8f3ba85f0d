"""Checks Ollama's API against what its clients send, on tiny models whose prompts and settings are recorded."""

import datetime
import json
import math

import ollama
import pytest

import llmrun
from llmrun.runtime.supervisor import Supervisor
from llmrun.server.access import Access
from llmrun.server.ollama.model_cards import ps_entry
from llmrun.server.ollama.options import duration_s
from tests.support import templates, tiny
from tests.support.scripted_server import client_of_server

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
OPENING = "<|turn|>user\nHi<|done|><|turn|>assistant\n"
SAYS_AA = {"num_predict": 2, "logit_bias": {"97": 100}}
FIM = {f"tokenizer.ggml.fim_{name}_token_id": id for id, name in enumerate(("pre", "suf", "mid"), 1)}
PRESETS = """
[presets.Chat]
model = "chat.gguf"

[presets."coder:1b"]
model = "coder.gguf"
load = { system = "Be brief." }
sampling = { temperature = 0.25, stop = ["a b", "c"], max_tokens = 9 }

[presets.vectors]
model = "vectors.gguf"
"""


@pytest.fixture(scope="module")
def asked():
    """The command of each request for text."""
    return []


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    template = "{{ note }}{{ reasoning_effort }}" + templates.source("json")
    tiny.write("llama", folder / "chat.gguf", template)
    tiny.write("llama", folder / "coder.gguf", metadata=FIM | {"general.file_type": 15, "llama.odd": math.nan})
    tiny.write("llama", folder / "vectors.gguf", metadata={"llama.pooling_type": 1})
    (folder / "presets.toml").write_text(PRESETS)
    with llmrun.Pool(["Chat"], presets=folder / "presets.toml", context=1024, threads=1, local=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def http(pool, asked):
    submit = Supervisor.submit

    def recording(supervisor, render, sink):
        asked.append(render(supervisor.state.spec).command)
        return submit(supervisor, render, sink)

    with pytest.MonkeyPatch.context() as patch, client_of_server(pool, Access()) as client:
        patch.setattr(Supervisor, "submit", recording)
        yield client


@pytest.fixture(scope="module")
def client(http):
    return ollama.Client(str(http.base_url))


def post(http, route, **body):
    return http.post(f"/api/{route}", json={"model": "Chat", "stream": False, "options": SAYS_AA} | body)


def loaded(client):
    return {each.name: each for each in client.ps().models}


@pytest.mark.parametrize(
    "name", ["Chat:latest", "chat", "CHAT:Latest", "library/chat", "registry.ollama.ai/library/chat"]
)
def test_names_match_as_in_ollama(http, client, name):
    reply = client.chat(name, HI, options=SAYS_AA)
    assert (reply.model, reply.message.content) == (name, "aa")
    assert client.show(name).template == client.show("Chat").template
    assert http.post("/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 1}).json()["model"] == "Chat"


@pytest.mark.parametrize("name", ["chat:7b", "coder", "coder:latest", "other/chat"])
def test_another_tag_or_namespace_is_another_model(client, name):
    for ask in (client.show, client.generate, client.embed, client.embeddings):
        with pytest.raises(ollama.ResponseError, match="not found") as error:
            ask(name)
        assert error.value.status_code == 404


def test_the_cli_shows_loads_lists_and_stops(http, client):
    assert [http.head(path).status_code for path in ("/", "/api/version", "/api/tags")] == [200] * 3
    unset = {"system": "", "template": "", "options": None}
    shown = http.post("/api/show", json={"model": "", "name": "chat", "verbose": False, **unset})
    assert shown.status_code == 200 and "X-Ignored-Fields" not in shown.headers

    empty = {"model": "chat", "prompt": "", "suffix": "", **unset}
    assert http.post("/api/generate", json=empty).json()["done_reason"] == "load"
    entry = loaded(client)["Chat"]
    now = datetime.datetime.now(datetime.UTC)
    assert entry.expires_at.year > now.year + 20  # from which on the CLI says "Forever"
    assert (entry.context_length, entry.size_vram) == (1024, 0) and entry.size > 0

    client.generate("chat", keep_alive="2h")
    hours = (loaded(client)["Chat"].expires_at - now) / datetime.timedelta(hours=1)
    assert round(hours) == 2
    client.generate("chat", keep_alive=-1)
    assert loaded(client)["Chat"].expires_at.year > now.year + 20

    assert http.post("/api/generate", json=empty | {"keep_alive": "0s"}).json()["done_reason"] == "unload"
    assert "Chat" not in loaded(client)


@pytest.mark.parametrize(
    ("host", "cpu_experts", "vram_bytes"), [({}, 0, 33), ({"blocks": 1}, 0, 30), ({"output": True}, 0, 30), ({}, 2, 30)]
)
def test_a_model_is_all_on_the_gpu_if_the_host_computes_none_of_it(pool, host, cpu_experts, vram_bytes):
    def device(size):
        return {"blocks": 0, "output": False, "weights_bytes": size, "kv_bytes": size, "compute_bytes": size}

    plan = {"devices": [device(1) | host, device(10)], "cpu_experts": cpu_experts}
    entry = ps_entry({"name": "Chat", "plan": plan}, pool.get("Chat").info(), math.inf)
    assert (entry["size"], entry["size_vram"]) == (33, vram_bytes)


def test_show_describes_a_model_without_loading_it(http, client):
    shown = client.show("CODER:1b")
    assert shown.capabilities == ["completion", "insert", "tools"]
    weights = 2 * 259 * 64 + 64 + 6 * (2 * 64 + 4 * 64 * 64 + 3 * 96 * 64)
    assert shown.modelinfo["general.parameter_count"] == weights
    assert (shown.details.parameter_size, shown.details.quantization_level) == ("242.9K", "Q4_K_M")
    assert (shown.modelinfo["llama.context_length"], shown.modelinfo["llama.block_count"]) == (1024, 6)
    assert "llama.odd" not in shown.modelinfo  # JSON has no NaN, and Go would refuse the whole reply
    parameters = [tuple(line.split(" ", 1)) for line in shown.parameters.splitlines()]
    expected = [("num_ctx", "1024"), ("temperature", "0.25"), ("num_predict", "9"), ("stop", '"a b"'), ("stop", '"c"')]
    assert set(expected) <= set(parameters)
    assert post(http, "show", model="coder:1b").json()["system"] == "Be brief."
    assert post(http, "show", model="coder:1b", system="Set by the user.").json()["system"] == "Set by the user."
    assert [each.model for each in client.list().models] == ["Chat", "coder:1b", "vectors"]
    assert "coder:1b" not in loaded(client)


@pytest.mark.parametrize(
    ("fields", "options", "ignored"),
    [
        ({}, {"num_ctx": 131072}, "options.num_ctx"),
        ({}, {"num_ctx": 512, "mirostat": 0, "stop": [""], "top_k": 40.0, "seed": None}, None),
        ({}, {"num_thread": 8, "num_gpu": 99}, "options.num_thread, options.num_gpu"),
        ({"truncate": False, "shift": False, "format": "", "keep_alive": "", "think": None, "tools": None}, {}, None),
        ({"truncate": True, "shift": True}, {}, "truncate, shift"),
        ({"num_predict": 1000}, {}, "num_predict"),
        ({"messages": [{"role": "User", "content": "Hi", "images": None, "id": 7}]}, {}, "messages[].id"),
    ],
)
def test_what_changes_no_reply_is_accepted(http, asked, fields, options, ignored):
    response = post(http, "chat", **{"messages": HI} | fields, options=SAYS_AA | options)
    assert (response.json()["message"]["content"], asked[-1].prompt) == ("aa", OPENING)
    assert response.headers.get("X-Ignored-Fields") == ignored


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": "x" * 2000, "truncate": True, "options": {"num_ctx": 4096}}, "exceeds the context length"),
        ({"options": {"num_ctx": "big"}}, "options.num_ctx"),
        ({"options": {"num_predict": 1.5}}, "options.num_predict"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"think": "hard"}, "effort"),
        ({"keep_alive": "5 minutes"}, "keep_alive"),
        ({"template": "{{ .System }}{{ .Prompt }}"}, "--chat-template-file"),
        ({"raw": True, "system": "So"}, "raw"),
        ({"suffix": "}"}, "FIM"),
        ({"context": [9906, 1917]}, "context is not one"),
        ({"context": [-1]}, "context is not one"),
        ({"_debug_render_only": True}, "_debug_render_only"),
    ],
)
def test_what_cannot_be_honoured_is_refused(http, fields, words):
    response = post(http, "generate", **{"prompt": "Hi"} | fields)
    assert response.status_code == 400 and words in response.json()["error"]


def test_options_reach_the_sampler_and_the_template(http, client, asked):
    extra = {"typical_p": 0.5, "chat_template_kwargs": {"note": "N."}, "reasoning_budget": 5}
    client.chat("chat", HI, think="low", options=SAYS_AA | extra)
    assert asked[-1].prompt.startswith("N.low") and asked[-1].sampling.typical_p == 0.5
    post(http, "chat", messages=HI, chat_template_kwargs={"note": "Top."}, options=SAYS_AA | extra)
    assert asked[-1].prompt.startswith("Top.")
    assert "reasoning_budget" in post(http, "chat", messages=HI, reasoning_budget=-2).json()["error"]
    client.generate("chat", "Hi", options=SAYS_AA | {"num_predict": -2, "stop": ["aa"]})
    assert asked[-1].sampling.max_tokens > 1024


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("0s", 0), ("-1", -1), ("-1m0s", -60), ("+5m", 300), ("1h30m", 5400), (".5s", 0.5), ("2\u03bcs", 2e-6)],
)
def test_durations(text, seconds):
    assert duration_s(text) == seconds


def test_a_last_message_of_the_assistant_is_continued(client, asked):
    begun = [*HI, {"role": "assistant", "content": "1, 2, 3,"}]
    assert client.chat("chat", begun, options=SAYS_AA).message.content == "aa"
    assert asked[-1].prompt == f"{OPENING}<think></think>1, 2, 3,"
    client.chat("chat", [*HI, {"role": "assistant", "content": ""}], options=SAYS_AA)
    assert asked[-1].prompt == OPENING
    assert client.chat("chat", begun, format={"const": 7}, think=False).message.content == "7"
    assert asked[-1].prompt == f"{OPENING}1, 2, 3,<|done|><|turn|>assistant\n<think></think>"


def test_tools_and_results_as_go_writes_them(http, asked):
    city = {"type": "string", "enum": None, "default": None}
    tools = [
        {"type": "", "function": {"name": "now", "parameters": {"type": "", "required": None, "properties": None}}},
        {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": city}}}},
    ]
    calls = [
        {"function": {"index": 0, "name": "now", "arguments": {}}},
        {"function": {"index": 1, "name": "weather", "arguments": {"city": "Oslo"}}},
    ]
    results = [{"role": "tool", "tool_name": name, "content": f"{name}!"} for name in ("weather", "now")]
    response = post(http, "chat", tools=tools, messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results])
    assert response.status_code == 200 and "X-Ignored-Fields" not in response.headers
    listed = json.loads(asked[-1].prompt.removeprefix("Tools: ").partition("<|turn|>")[0])
    assert [each["function"]["parameters"] for each in listed] == [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"city": {"type": "string", "default": None}}},
    ]
    assert '{"city": "Oslo"}}</call><|done|><|turn|>tool\nnow!<|done|><|turn|>tool\nweather!' in asked[-1].prompt


def test_a_context_continues_the_conversation(client, asked):
    first = list(client.generate("chat", "Hé 😀", system="So", stream=True, options=SAYS_AA))[-1]
    assert max(first.context) < 2**31
    second = client.generate("chat", "More", context=first.context, options=SAYS_AA)
    client.generate("chat", "Last", system="Thus", context=second.context, options=SAYS_AA)
    turns = ["system\nThus", "user\nHé 😀", "assistant\naa", "user\nMore", "assistant\naa", "user\nLast"]
    assert asked[-1].prompt == "".join(f"<|turn|>{each}<|done|>" for each in turns) + "<|turn|>assistant\n"
    assert asked[-2].prompt.startswith("<|turn|>system\nSo")


def test_a_raw_prompt_and_a_suffix_skip_the_template(client, asked):
    for fields in ({"raw": True, "think": False}, {"template": "{{ .Prompt }}"}, {"raw": True, "suffix": "}"}):
        reply = client.generate("chat", "Hi", options=SAYS_AA, **fields)
        assert (asked[-1].prompt, reply.context, reply.prompt_eval_count) == ("Hi", None, 3)
    for prompt in ("def f(", ""):
        assert client.generate("coder:1b", prompt, suffix="):", options=SAYS_AA).eval_count == 2
        assert (asked[-1].prompt, asked[-1].infill.suffix) == (prompt, "):")


def test_both_embedding_routes(client):
    (unit,) = client.embed("vectors:latest", "Hi", dimensions=0, options={"num_ctx": 8192, "num_thread": 4}).embeddings
    vector = client.embeddings("vectors:latest", "Hi").embedding
    length = math.hypot(*vector)
    assert length > 1.1 and [each / length for each in vector] == pytest.approx(unit, abs=1e-6)
    assert client.embeddings("vectors", "").embedding == client.embed("vectors").embeddings == []
    assert client.embed("vectors", "x" * 2000).prompt_eval_count == 1024
    with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
        client.embed("vectors", "x" * 2000, truncate=False)
    with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
        client.embeddings("vectors", "x" * 2000)


def test_routes_that_are_left_out_say_what_to_do(client, tmp_path):
    (tmp_path / "blob").write_bytes(b"GGUF")
    for ask, words in (
        (lambda: client.create("new", from_="chat"), "preset"),
        (lambda: client.copy("chat", "new"), "--alias"),
        (lambda: client.push("chat"), "Hugging Face"),
        (lambda: client.create_blob(tmp_path / "blob"), "--models-dir"),
    ):
        with pytest.raises(ollama.ResponseError, match=words):
            ask()

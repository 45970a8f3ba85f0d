"""The released routes, request fields and replies, on one server that is set up by the sample of presets."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

from tests.released.common import SAMPLES, cli, lacks
from tests.support import tiny
from tests.support.processes import running_server

REPLIES = Path(__file__).with_name("replies.json")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
)
HI = {"model": "coder", "messages": [{"role": "user", "content": "Hi"}]}
INPUT, PROMPT = {"model": "coder", "input": "Hi"}, {"model": "coder", "prompt": "Hi"}
ARGUMENTS = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Of a city", "parameters": ARGUMENTS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Of a city", "input_schema": ARGUMENTS}]
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
LONG = {"messages": [{"role": "user", "content": "x" * 3000}]}
CHAT, COMPLETE, RESPOND, MESSAGE = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"

# Each is asked for whole and as a stream. The preset makes a free reply "aaa".
WRITING = {
    "chat": (CHAT, HI | {"logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}),
    "chat call": (CHAT, HI | ONE_CALL | {"tools": TOOLS, "max_tokens": 200}),
    "chat reasoning": (CHAT, HI | {"reasoning_effort": "low"}),
    "completion": (COMPLETE, PROMPT | {"logprobs": 1, "stream_options": {"include_usage": True}}),
    "response": (RESPOND, INPUT | {"instructions": "So"}),
    "response call": (
        RESPOND,
        INPUT | ONE_CALL | {"tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 200},
    ),
    "response reasoning": (RESPOND, INPUT | {"reasoning": {"effort": "low"}}),
    "message": (MESSAGE, HI | {"system": "So", "max_tokens": 3}),
    "message stopped": (MESSAGE, HI | {"stop_sequences": ["aa"], "max_tokens": 3}),
    "message call": (
        MESSAGE,
        HI | {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 200},
    ),
    "message reasoning": (MESSAGE, HI | {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 3}),
    "ollama chat": ("/api/chat", HI | {"logprobs": True, "top_logprobs": 1}),
    # It has no tool_choice, so the bias leads into a call, and the format keeps the reply from going on.
    "ollama call": (
        "/api/chat",
        HI
        | {
            "tools": TOOLS,
            "format": {"const": 1},
            "options": {"num_predict": 200, "logit_bias": {"60": 50, "257": 100}},
        },
    ),
    "ollama reasoning": ("/api/chat", HI | {"think": True}),
    "ollama generate": ("/api/generate", PROMPT | {"system": "So"}),
    "ollama generate reasoning": ("/api/generate", PROMPT | {"think": "high"}),
}
# With no body, it is a GET. The controls come in an order that leaves the model running.
CASES = {
    **{name: (path, body | {"stream": False}) for name, (path, body) in WRITING.items()},
    **{f"{name}, streamed": (path, body | {"stream": True}) for name, (path, body) in WRITING.items()},
    "echo": (COMPLETE, {"prompt": ["Hi", [72, 105]], "echo": True, "logprobs": 1}),
    "count": ("/v1/messages/count_tokens", HI | {"system": "So", "tools": ANTHROPIC_TOOLS}),
    "tokenize": ("/tokenize", {"content": "Hi", "add_special": True, "parse_special": False}),
    "detokenize": ("/detokenize", {"tokens": [97, 97, 97], "model": "coder"}),
    "embeddings": (
        "/v1/embeddings",
        {
            "model": "embedder",
            "input": ["Hi"],
            "encoding_format": "float",
            "dimensions": 2,
            "truncate": True,
            "user": "me",
        },
    ),
    "embeddings in base64": ("/v1/embeddings", {"model": "embedder", "input": "Hi", "encoding_format": "base64"}),
    "ollama embed": ("/api/embed", {"model": "embedder", "input": "Hi", "truncate": True, "dimensions": 2}),
    "rerank": (
        "/v1/rerank",
        {
            "model": "reranker",
            "query": "Hi",
            "documents": ["a", {"text": "b"}],
            "top_n": 1,
            "top_k": 1,
            "return_documents": True,
            "truncate": True,
        },
    ),
    "ollama show": ("/api/show", {"model": "coder", "verbose": True}),
    "ollama load": ("/api/generate", {"model": "coder", "keep_alive": "10m"}),
    **{
        path: (path, None)
        for path in (
            "/health",
            "/status",
            "/memory?model=coder",
            "/props",
            "/v1/models",
            "/v1/models/gpt-4o",
            "/api/tags",
            "/api/ps",
            "/api/version",
        )
    },
    "flush": ("/flush_cache", {"model": "coder", "timeout": 30}),
    "empty": ("/empty_device_cache?model=coder&timeout=30", {}),
    "pause in place": ("/pause_generation", {"mode": "in_place"}),
    "pause and abort": ("/pause_generation", {"mode": "abort"}),
    "pause and retract": ("/pause_generation", {"mode": "retract", "empty_device_cache": True}),
    "continue": ("/continue_generation", {"model": "coder"}),
    "update": (
        "/update_weights_from_disk",
        {"model": "reranker", "model_path": "reranker", "lora": [], "abort_all_requests": True, "timeout": 30},
    ),
    "unload": ("/unload", {"model": "reranker", "timeout": 30}),
    "refused control": ("/update_weights_from_disk", {"model_path": "absent.gguf"}),
    "unknown model": ("/unload", {"model": "absent"}),
    "unknown route": ("/absent", None),
    "unknown field": (CHAT, HI | {"no_such_field": 1}),
    "overflow": (CHAT, LONG),
    "response overflow": (RESPOND, {"input": "x" * 3000}),
    "message overflow": (MESSAGE, LONG | {"max_tokens": 3}),
    "ollama overflow": ("/api/chat", LONG),
}
SETTINGS = {
    "logit_bias": {"98": 100},
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "temperature": 0.5,
    "seed": 7,
    "repetition_penalty": 1.01,
    "repeat_penalty": 1.01,
    "repeat_last_n": -1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.1,
    "dry_base": 1.5,
    "dry_allowed_length": 3,
    "dry_penalty_last_n": -1,
    "dry_sequence_breakers": ["\n"],
    "stop": ["END"],
    "ignore_eos": True,
    "cache_prompt": False,
}
METADATA = {
    "user": "me",
    "metadata": {},
    "store": False,
    "service_tier": "auto",
    "safety_identifier": "me",
    "prompt_cache_key": "key",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {},
}
NEUTRAL = {
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "suffix": "",
    "best_of": 1,
    "typical_p": 1,
    "mirostat": 0,
    "xtc_probability": 0,
}
OLLAMA_NEUTRAL = {
    "tfs_z": 1,
    "typical_p": 1,
    "numa": False,
    "low_vram": False,
    "use_mlock": False,
    "use_mmap": True,
    "mirostat": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "num_keep": 4,
    "num_thread": 0,
    "main_gpu": 0,
    "num_gpu": -1,
}
SEVEN = {"const": 7}
FORMAT = {"type": "json_schema", "name": "seven", "schema": SEVEN}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
BEGUN = {"messages": [*HI["messages"], {"role": "assistant", "content": "Well"}]}
# A route, a request, and the text of its reply.
FIELDS = [
    (CHAT, HI | SETTINGS | METADATA | NEUTRAL | {"n": 2, "max_tokens": 2}, "bb"),
    (CHAT, HI | {"max_completion_tokens": 2, "chat_template_kwargs": {"enable_thinking": False}}, "aa"),
    (CHAT, HI | {"n_predict": 1, "reasoning_effort": "none"}, "a"),
    (CHAT, HI | {"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": SEVEN}}}, "7"),
    (CHAT, HI | {"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
    (CHAT, HI | {"json_schema": SEVEN}, "7"),
    (CHAT, HI | {"regex": "7"}, "7"),
    (CHAT, HI | {"grammar": 'root ::= "7"'}, "7"),
    (CHAT, BEGUN | {"continue_final_message": True}, "aaa"),
    (
        CHAT,
        {
            "messages": [
                *HI["messages"],
                {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Rain"}]},
            ]
        },
        "aaa",
    ),
    (COMPLETE, PROMPT | SETTINGS | METADATA | NEUTRAL | {"n": 2, "max_tokens": 2}, "bb"),
    (COMPLETE, {"prompt": [72, 105], "json_schema": SEVEN}, "7"),
    (
        RESPOND,
        INPUT
        | SETTINGS
        | METADATA
        | {"max_output_tokens": 2, "include": [], "client_metadata": {}, "background": False, "truncation": "disabled"},
        "bb",
    ),
    (RESPOND, INPUT | {"text": {"format": FORMAT}, "reasoning": {"effort": "none", "summary": "auto"}}, "7"),
    (
        RESPOND,
        {
            "input": [
                *HI["messages"],
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "1", "namespace": "sky", **CALL["function"]},
                {"type": "function_call_output", "call_id": "1", "output": "Rain"},
            ],
            "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]}],
        },
        "aaa",
    ),
    (
        MESSAGE,
        HI
        | SETTINGS
        | {
            "max_tokens": 2,
            "metadata": {},
            "cache_control": {},
            "service_tier": "auto",
            "mcp_servers": [],
            "context_management": {"edits": []},
        },
        "bb",
    ),
    (MESSAGE, HI | {"output_config": {"format": FORMAT, "effort": "low"}, "thinking": {"type": "disabled"}}, "7"),
    (MESSAGE, HI | {"output_format": FORMAT}, "7"),
    (MESSAGE, BEGUN, "aaa"),
    (
        MESSAGE,
        {
            "system": [{"type": "text", "text": "So", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                *HI["messages"],
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm"},
                        {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Rain"}]},
            ],
        },
        "aaa",
    ),
    (
        "/api/chat",
        HI | {"options": SETTINGS | OLLAMA_NEUTRAL | {"num_predict": 2, "num_ctx": 512}, "keep_alive": -1},
        "bb",
    ),
    ("/api/chat", HI | {"format": SEVEN, "think": False}, "7"),
    (
        "/api/generate",
        PROMPT
        | {
            "raw": True,
            "format": "json",
            "options": {"num_predict": 1},
            "suffix": "",
            "template": "",
            "context": [],
            "images": [],
        },
        "{",
    ),
]
METRICS = [
    "llamacpp:prompt_tokens_total",
    "llamacpp:prompt_seconds_total",
    "llamacpp:tokens_predicted_total",
    "llamacpp:tokens_predicted_seconds_total",
    "llamacpp:requests_processing",
    "llmrun_replies_total",
    "llmrun_cached_tokens_total",
    "llmrun_draft_tokens_total",
    "llmrun_draft_tokens_accepted_total",
    "llmrun_recoveries_total",
    "llmrun_ready",
    "llmrun_workers_away",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in ("config", "models"):
        (folder / name).mkdir()
    shutil.copy(SAMPLES / "presets.toml", folder / "config")
    tiny.write("llama", folder / "config/tiny.gguf", template=TEMPLATE)
    for name, pooling in (("embedder", 1), ("reranker", 4)):
        tiny.write("llama", folder / f"models/{name}.gguf", metadata={"llama.pooling_type": pooling})
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "LLMRUN_HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "LLMRUN_MODELS_DIR": str(folder / "models"),
            "LLMRUN_API_KEY": "secret,other",
            "LLMRUN_ALLOW_ORIGIN": "https://app.example",
            "LLMRUN_ALLOW_HOST": "proxy.example",
        }.items():
            patch.setenv(name, value)
        with (
            running_server("-t", 1) as server,
            httpx.Client(base_url=server.url, headers={"Authorization": "Bearer secret"}, timeout=60) as client,
        ):
            yield client


def ask(client, path, body):
    response = client.get(path) if body is None else client.post(path, json=body)
    kind = response.headers["Content-Type"].partition(";")[0]
    reply = {"status": response.status_code, "type": kind}
    if kind == "application/json":
        return reply | {"body": response.json()}
    if kind == "text/event-stream":
        blocks = (
            dict(line.split(": ", 1) for line in each.split("\n"))
            for each in response.text.split("\n\n")
            if "data: " in each
        )
        events = [each if each["data"] == "[DONE]" else each | {"data": json.loads(each["data"])} for each in blocks]
    else:
        events = [json.loads(line) for line in response.text.split("\n") if line.strip()]
    return reply | {"events": events, "last": events[-1]}


@pytest.mark.parametrize("name", CASES)
def test_reply(client, name):
    assert not lacks(ask(client, *CASES[name]), json.loads(REPLIES.read_bytes())[name])


@pytest.mark.parametrize(("path", "body", "text"), FIELDS, ids=[each[0] for each in FIELDS])
def test_request_fields(client, path, body, text):
    shape = {
        CHAT: {"choices": [{"message": {"content": text}}]},
        COMPLETE: {"choices": [{"text": text}]},
        RESPOND: {"output": [{"content": [{"text": text}]}]},
        MESSAGE: {"content": [{"text": text}]},
        "/api/chat": {"message": {"content": text}},
        "/api/generate": {"response": text},
    }
    reply = client.post(path, json=body | {"stream": False}).json()
    assert not lacks(reply, shape[path]), reply


def test_every_reasoning_effort(client):
    for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
        reply = client.post(CHAT, json=HI | {"reasoning_effort": effort}).json()
        assert not lacks(reply, {"choices": [{"message": {"reasoning_content": "aaa"}}]}), effort


def test_the_sample_of_presets_is_read_whole(client):
    plan = {"context": 2048, "llama_server_flags": ["q8_0"]}
    coder = {"name": "coder", "aliases": ["gpt-4o"], "pinned": True, "plan": plan}
    assert not lacks(client.get("/status").json(), {"models": [coder]})

    def text(**fields):
        return client.post(COMPLETE, json={"prompt": "Hi", "seed": 1, **fields}).json()["choices"][0]["text"]

    assert text(model="gpt-4o") == text(model="unknown") == "aaa"
    free = {"logit_bias": {"257": False}, "max_tokens": 40, "cache_prompt": False}
    assert text(**free) == text(**free, temperature=0.2) != text(**free, temperature=0.8)


def test_metrics(client):
    names = {line.split()[0] for line in client.get("/metrics").text.splitlines()}
    assert {f'{name}{{model="coder"}}' for name in METRICS} <= names


def test_the_page_and_the_description(client):
    assert httpx.get(client.base_url).headers["Content-Type"].startswith("text/html")
    routes = {path: {"post": {}} for path, body in CASES.values() if body is not None and "?" not in path}
    assert not lacks(client.get("/openapi.json").json(), {"openapi": "<text>", "paths": routes})


def test_who_gets_in(client):
    def status(**headers):
        return httpx.get(client.base_url.join("/status"), headers=headers).status_code

    key = {"X-Api-Key": "other"}
    assert (status(), status(**key)) == (401, 200)
    assert (status(**key, Origin="https://app.example"), status(**key, Origin="https://else.example")) == (200, 403)
    assert (status(**key, Host="proxy.example"), status(**key, Host="else.example")) == (200, 403)


def test_ps_unload_and_a_model_that_cannot_load(client, folder):
    env = {"LLMRUN_HOST": "127.0.0.1", "LLMRUN_PORT": str(client.base_url.port)}
    assert "coder" in cli("ps", env=env).stdout
    cli("unload", "coder", "--timeout", 30, env=env)
    path = folder / "config/tiny.gguf"
    away = path.rename(folder / "away")
    try:
        error = {"message": "<text>", "type": "<text>", "param": "<any>", "code": "<any>"}
        assert not lacks(ask(client, CHAT, HI), {"status": 503, "body": {"error": error}})
        assert not lacks(ask(client, "/health", None), {"status": 503, "body": {"error": error | {"code": "stopped"}}})
    finally:
        away.rename(path)

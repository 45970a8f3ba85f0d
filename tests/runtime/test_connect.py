"""One suite for a Model in this process and for one behind `llmrun.connect`. Both are the same pool's."""

import dataclasses
import datetime
import decimal
import enum
import math
import socket
import threading
import uuid
from typing import Annotated, Literal

import numpy as np
import psutil
import pydantic
import pytest
from typing_extensions import TypedDict

import llmrun
from llmrun.server.access import Access
from llmrun.system.running_servers import RunningServer, announced
from tests.released import test_python as released
from tests.support import templates, tiny, tiny_vision
from tests.support.processes import wait_until
from tests.support.scripted_server import client_of_server

AAA = {"max_tokens": 3, "logit_bias": {97: 100}}
ENDLESS = {"ignore_eos": True, "logit_bias": {97: 100}}
KEY = "sécret"


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [
        tiny.write("llama", folder / "tiny.gguf", "{% for m in messages %}{{ m.content }}{% endfor %}!"),
        tiny.write("llama", folder / "caller.gguf", templates.source("xml")),
        tiny.write("llama", folder / "vectors.gguf", metadata={"llama.pooling_type": 1}),
        tiny_vision.write("gemma3", folder / "sees"),
    ]
    with llmrun.Pool(paths, context=2048, threads=1, ubatch_size=64, local=True, spec="off") as pool:
        pool.paths = dict(zip(pool.names(), paths, strict=True))
        yield pool


@pytest.fixture(scope="module")
def url(pool):
    with client_of_server(pool, Access([KEY])) as client:
        yield str(client.base_url)


@pytest.fixture(params=["local", "connected"])
def get(request, pool, url):
    return pool.get if request.param == "local" else lambda name: llmrun.connect(url, name, KEY)


@pytest.fixture
def loaded(get, pool):
    yield get("tiny")
    wait_until(lambda: not pool.get("tiny").status()["requests"])


test_a_reply_with_every_setting = released.test_a_reply_with_every_setting
test_structure_tools_and_reasoning = released.test_structure_tools_and_reasoning
test_streams = released.test_streams
test_a_model_and_its_plan = released.test_a_model_and_its_plan
test_errors_are_raised_for_the_same_causes = released.test_errors_are_raised_for_the_same_causes


def weather(city: Literal["Oslo"]) -> str:
    """Gives the weather."""


def comparable(reply):
    """NaN is not equal to itself, and calls get new ids."""
    choices = [(each.text, each.tokens, each.logprobs, each.finish_reason, each.stop) for each in reply.choices]
    return choices, reply.usage, reply.seed, repr(reply.prompt_logprobs), [each.arguments for each in reply.tool_calls]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny", {"n": 2, "top_logprobs": 3, "prompt_logprobs": True, "logit_bias": {np.int64(3): -math.inf}}),
        ("tiny", {"stop": ["a"], "logit_bias": {97: 100}, "system": "So"}),
        ("caller", {"tools": [weather], "tool_choice": weather, "max_tokens": 200, "reasoning": False}),
        (-1, {"images": [tiny_vision.picture(1)]}),
    ],
    ids=["logprobs", "stop", "tools", "images"],
)
def test_a_connected_reply_equals_the_local_one(pool, url, name, options):
    name = pool.names()[name] if name == -1 else name
    options = {"max_tokens": 12, "seed": 2**64 - 1, "cache_prompt": False} | options
    local, connected = (each.chat("Hi é", **options) for each in (pool.get(name), llmrun.connect(url, name, KEY)))
    assert comparable(connected) == comparable(local)


def test_descriptions_and_vectors_are_equal(pool, url):
    local, connected = pool.get("vectors"), llmrun.connect(url, "vectors", KEY)
    vectors = connected.embed(["Hi", iter([1, 2])])
    assert (vectors, vectors.prompt_tokens) == (local.embed(["Hi", [1, 2]]), 5)
    assert connected.load().to_dict() == local.load().to_dict() and str(connected.load()) == str(local.load())
    assert (connected.info(), connected.status()) == (local.info(), local.status())
    assert connected.memory()["CPU"].used_bytes == local.memory()["CPU"].used_bytes


@pytest.mark.slow
def test_pooling_makes_an_embedding_model_of_a_file_that_does_not_say_so(pool):
    with llmrun.load(pool.paths["tiny"], pooling="mean", context=2048, threads=1, local=True) as model:
        assert model.embed("Hi")[0] == pytest.approx(pool.get("vectors").embed("Hi")[0], abs=1e-5)
    with pytest.raises(llmrun.ArgumentError, match="no classifier"):
        llmrun.load(pool.paths["tiny"], pooling="rank")


def test_an_image_in_a_message_is_read_by_the_client(get, pool, tmp_path):
    tiny_vision.picture(1).save(tmp_path / "a.png")
    model = get(pool.names()[-1])
    message = {"role": "user", "content": [{"type": "image", "image": tmp_path / "a.png"}]}
    assert model.count_tokens(iter([message])) == model.count_tokens("", images=str(tmp_path / "a.png")) > 90


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.stream("Hi", temprature=1), llmrun.ArgumentError, "Did you mean 'temperature'"),
        (lambda model: model.stream("Hi", top_p=7), llmrun.ArgumentError, "top_p must be a number from 0 to 1"),
        (lambda model: model.stream([{"role": "usr"}]), llmrun.ArgumentError, "role must be"),
        (lambda model: model.chat("Hi", response_format={}), llmrun.ArgumentError, "llama-cpp-python's.* schema"),
        (lambda model: model.complete("Hi", stream=True), llmrun.ArgumentError, r"Call stream\(\)"),
        (lambda model: model.chat("Hi", context=5), llmrun.ArgumentError, "Give it to llmrun.load"),
        (lambda model: model.chat("Hi", schema="int"), llmrun.ArgumentError, "JSON Schema object or a type"),
        (lambda model: model.chat("Hi", schema=socket.socket), llmrun.ArgumentError, "that pydantic takes"),
        (lambda model: model.chat("Hi", reasoning=True), llmrun.ArgumentError, "does not support thinking"),
        (lambda model: model.chat("x" * 3000), llmrun.ContextOverflowError, "is 2048 tokens.* has 3002 tokens"),
        (lambda model: model.detokenize([10**6]), llmrun.ArgumentError, "1000000"),
        (lambda model: model.embed("Hi"), llmrun.ArgumentError, "writes text"),
        (lambda model: model.pause("never"), llmrun.ArgumentError, "mode must be one of"),
        (lambda model: model.reload("missing.gguf"), llmrun.ModelError, "no file or folder"),
    ],
)
def test_errors(loaded, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(loaded)
    assert type(caught.value) is error


def test_controls_and_cancelling(loaded):
    loaded.load()
    loaded.pause()
    with loaded.stream("Hi", **ENDLESS) as stream:
        next(stream.chunks())
        with pytest.raises(llmrun.BusyError):
            loaded.flush_cache()
        loaded.resume()
        assert next(stream).startswith("a")
        loaded.pause()
    reply = stream.reply()
    assert (reply.finish_reason, reply.text, reply.usage.prompt_tokens) == ("cancelled", "a" * len(reply.tokens), 4)
    loaded.resume()
    loaded.flush_cache(timeout=None)
    assert loaded.empty_device_cache() > 0 and loaded.status()["emptied"]
    loaded.keep_alive(None)


@pytest.mark.slow
def test_a_failover_is_logged_and_keeps_the_count_of_cached_tokens(loaded, pool, caplog):
    prompt = "A prompt that is found in the cache."
    loaded.chat(prompt, **AAA)
    stream = loaded.stream(prompt, max_tokens=2000, **ENDLESS)
    next(stream)
    loaded.pause()
    assert loaded.status()["requests"]
    psutil.Process(loaded.status()["pid"]).kill()
    loaded.resume()
    reply = stream.reply()
    assert (reply.text, reply.usage.cached_tokens) == ("a" * 2000, reply.usage.prompt_tokens - 1)
    assert "was killed" in caplog.text and ("The server loads tiny again" in caplog.text) == (
        loaded is not pool.get("tiny")
    )


def test_dropping_a_stream_ends_its_request(loaded):
    loaded.load()
    loaded.pause()
    next(loaded.stream("Hi").chunks())
    wait_until(lambda: not loaded.status()["requests"])
    loaded.resume()


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: Literal[1]


class Entry(TypedDict):
    colour: Colour


@pytest.mark.parametrize(
    ("schema", "is_right"),
    [
        (Literal["yes"], lambda value: value == "yes"),
        (Colour, lambda value: value is Colour.RED),
        (Point, lambda value: value == Point(1)),
        (Entry, lambda value: value == {"colour": Colour.RED}),
        (tuple[Point, bool], lambda value: value[0] == Point(1) and isinstance(value[1], bool)),
        (Annotated[list[Point], pydantic.Field(min_length=2, max_length=2)], lambda value: value == [Point(1)] * 2),
        (Annotated[int, pydantic.Field(ge=10, le=20)], lambda value: 10 <= value <= 20),
        (Colour | Point, lambda value: value in (Colour.RED, Point(1))),
        (pydantic.TypeAdapter(uuid.UUID), lambda value: isinstance(value, uuid.UUID)),
        (Annotated[pydantic.RootModel[bool], pydantic.AfterValidator(lambda _: 5)], lambda value: value == 5),
        (dict[Colour, Literal[1]], lambda value: value in ({}, {Colour.RED: 1})),
        (dict[Literal["a"], Literal[1]], lambda value: value in ({}, {"a": 1})),
        (datetime.date, lambda value: isinstance(value, datetime.date)),
        (decimal.Decimal, lambda value: isinstance(value, decimal.Decimal)),
        (Annotated[set[Colour], pydantic.Field(min_length=1, max_length=3)], lambda value: value == {Colour.RED}),
    ],
    ids=lambda each: "" if callable(each) and getattr(each, "__name__", "") == "<lambda>" else str(each)[:30],
)
def test_a_schema_is_any_type(loaded, schema, is_right):
    assert is_right(loaded.chat("Hi", schema=schema, seed=1, max_tokens=300, logit_bias={257: 100}).value)


def test_many_replies_come_in_order_and_a_refused_prompt_loses_no_other(loaded, capsys):
    prompts = ["x" * length for length in range(1, 41)]
    replies = loaded.chat_many(iter(prompts), schema=Literal["yes"], stop=iter(["END"]))
    assert [(each.value, each.usage.prompt_tokens) for each in replies] == [("yes", len(x) + 2) for x in prompts]
    assert loaded.chat_many([]) == [] and capsys.readouterr().err == ""
    with pytest.raises(llmrun.ContextOverflowError) as caught:
        loaded.chat_many(["Hi", "x" * 3000, 5, "Ho"], **AAA)
    assert [each and each.text for each in caught.value.replies] == ["aaa", None, None, "aaa"]
    assert "prompts[1]. 2 of 4" in caught.value.__notes__[0]
    with pytest.raises(llmrun.ArgumentError, match="prompts must be a list"):
        loaded.chat_many("Hi")


def test_many_replies_run_together_and_show_progress_on_a_terminal(pool, monkeypatch, capsys):
    model = pool.get("tiny")
    slots = model.load().parallel
    model.pause()
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    batch = threading.Thread(target=model.chat_many, args=(["Hi"] * 50,), kwargs=AAA)
    batch.start()
    wait_until(lambda: model.status()["requests"] == 2 * slots)
    model.resume()
    batch.join()
    assert "50 replies" in (printed := capsys.readouterr().err) and "100%" in printed


def test_what_cannot_cross_http_is_refused_by_name(url):
    with pytest.raises(llmrun.ArgumentError, match="logits_processors can't be sent"):
        llmrun.connect(url, "tiny", KEY).stream("Hi", logits_processors=[lambda tokens, logits: logits])
    with pytest.raises(llmrun.ArgumentError, match="131,072 log probabilities of the prompt"):
        llmrun.connect(url, "tiny", KEY).complete([1] * 2000, prompt_logprobs=True, top_logprobs=100)


@pytest.mark.parametrize(
    "fields",
    [
        {"images": [__file__]},
        {"options": {"images": [__file__]}},
        {"options": {"logits_processors": ["os.system"]}},
        {"options": {"schema": "__import__('os')"}},
    ],
)
def test_the_server_opens_no_path_and_runs_no_code_for_a_client(pool, url, fields):
    from llmrun.runtime.remote.connection import Server

    with pytest.raises(llmrun.ArgumentError, match=r"pattern|is not a sampling option|object or a type, not"):
        Server.at(url, KEY).call("/llmrun/v1/stream", {"model": pool.names()[-1], "messages": "Hi", **fields})


def test_connecting(pool, url, own_home):
    for arguments, error, message in [
        ((url, "tiny"), llmrun.ArgumentError, "needs its key"),
        ((url, "tiny", "wrong"), llmrun.ArgumentError, "doesn't take that key"),
        ((url, "tyny", KEY), llmrun.UnknownModelError, "Did you mean 'tiny'"),
        ((f"{url}/elsewhere", "tiny", KEY), llmrun.EngineError, "is not llmrun"),
        (("ftp://host",), llmrun.ArgumentError, "not a server's address"),
        (("127.0.0.1:1",), llmrun.EngineError, "No server answers at http://127.0.0.1:1"),
    ]:
        with pytest.raises(error, match=message):
            llmrun.connect(*arguments)
    with announced(RunningServer(url, KEY)):
        assert llmrun.connect(model=pool.paths["tiny"]).name == "tiny"
        assert llmrun.connect(f"{url.replace('http://127.0.0.1', 'localhost')}/v1/", "caller").name == "caller"


def test_closing_ends_its_own_requests_and_leaves_the_model(pool, url):
    local = pool.get("tiny")
    local.load()
    local.pause()
    with llmrun.connect(url, "tiny", KEY) as model:
        next((stream := model.stream("Hi")).chunks())
    for call in (stream.reply, model.status):
        with pytest.raises(llmrun.EngineError, match="closed"):
            call()
    wait_until(lambda: not local.status()["requests"])
    local.resume()
    assert local.status()["state"] == "ready"

"""Provides the routes behind `llmrun.connect`, each of which makes one call on a Model, and those for llmrun's tools.

They are not part of the public HTTP API. Released clients use them, so a change must keep those working.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import pydantic
import pydantic_core
from fastapi import Response

from llmrun import ArgumentError, Chunk, Error, Model, Plan, Pool, Reply, Stream
from llmrun.chat.chat_request import CHAT_OPTIONS, FORMAT_OPTIONS
from llmrun.config import checks
from llmrun.config.sampling_params import SETTINGS
from llmrun.outputs import Results
from llmrun.runtime.local_model import failover_notices
from llmrun.runtime.pool_admin import find_model, plan_in
from llmrun.runtime.remote.connection import PREFIX, error_fields
from llmrun.runtime.remote.wire import Opening, StreamEvent, WholeReply
from llmrun.runtime.stream import output_of
from llmrun.server import limits
from llmrun.server.dialects import Dialect
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Body, Items, Json, json_response, post_route
from llmrun.server.prompts import check_size
from llmrun.server.reply_format import ReplyFormat
from llmrun.server.request_log import RequestLog
from llmrun.server.request_record import current, noted
from llmrun.server.routing import Router

_CALLS = ("context", "info", "status", "load", "tokenize", "detokenize", "embed", "rerank")
_CONTROLS = ("flush_cache", "empty_device_cache", "pause", "resume", "reload", "unload", "keep_alive", "memory")


class Find(Body):
    """Holds the arguments of `find_model`. With no model, it asks for the default one."""

    model: str | None = None
    file: str | None = None
    is_preset: bool = False


class Call(Body):
    """Names a model, and holds the keywords of the method that the route is named for."""

    model: str
    arguments: dict[str, Any] = pydantic.Field(default_factory=dict)


class ChatCall(Body):
    """Holds the arguments of `Model.stream`. An image is only ever its own data, and never a path."""

    model: str
    messages: Any
    system: str | None = None
    images: Items[Annotated[str, pydantic.Field(pattern="^data:")]] = pydantic.Field(default_factory=list)
    options: dict[str, Any] = pydantic.Field(default_factory=dict)


class CompletionCall(Body):
    """Holds the arguments of `Model.stream_completion`."""

    model: str
    prompt: Any
    suffix: str | None = None
    options: dict[str, Any] = pydantic.Field(default_factory=dict)


class _PythonDialect(Dialect):
    """Names an error's class beside its message."""

    stream_end = ""

    def describe(self, error: Error) -> tuple[Json, int]:
        body, status = super().describe(error)
        return {"error": body["error"] | error_fields(error)}, status


class _PythonFormat(ReplyFormat):
    """Writes a reply as the events of `wire.StreamEvent`."""

    can_say_cancelled = True

    def __init__(self, model: Model, stream: Stream, options: Json) -> None:
        self._next_notice = failover_notices(model)
        self._output = output_of(stream)
        self._scores_prompt = bool(options.get("prompt_logprobs"))

    def whole(self, replies: Sequence[Reply]) -> Json:
        return StreamEvent(reply=WholeReply.of(replies[0])).to_json()

    def opening(self) -> Iterable[Json]:
        if (
            self._scores_prompt
            and self._output.prompt_tokens * (1 + self._output.top_logprobs) > limits.PROMPT_LOGPROBS
        ):
            raise ArgumentError(
                f"That asks for more than {limits.PROMPT_LOGPROBS:,} log probabilities of the prompt. Lower "
                "top_logprobs, or use llmrun.load."
            )
        return [
            StreamEvent(opening=Opening(prompt_tokens=self._output.prompt_tokens, seed=self._output.seed)).to_json()
        ]

    def events(self, prompt_index: int, chunk: Chunk) -> Iterable[Json]:
        return filter(None, [self.heartbeat(), StreamEvent.model_construct(chunk=chunk).to_json()])

    def heartbeat(self) -> Json | None:
        notice = self._next_notice()
        return StreamEvent(notice=notice).to_json() if notice else None

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]:
        return [self.whole(replies)]


def routes(pool: Pool, log: RequestLog) -> list[Router]:
    router = Router(PREFIX, _PythonDialect(), is_listed=False)
    control_router = Router(PREFIX, _PythonDialect(), is_listed=False, is_control=True)

    @post_route(router, "/find", Find)
    def find(body: Find) -> Response:
        model = pool.get() if body.model is None else _model(pool, body.model, body.file, body.is_preset)
        return _result({"name": model.name, "aliases": model.aliases})

    @post_route(router, "/stream", ChatCall)
    def chat(body: ChatCall) -> Response:
        checks.known_names("sampling option", body.options, [*SETTINGS, *CHAT_OPTIONS])
        model = _model(pool, body.model)
        stream = model.stream(body.messages, system=body.system, images=body.images, **body.options)
        return GenerationResponse([stream], _PythonFormat(model, stream, body.options), is_streamed=True)

    @post_route(router, "/stream_completion", CompletionCall)
    def complete(body: CompletionCall) -> Response:
        checks.known_names("sampling option", body.options, [*SETTINGS, *FORMAT_OPTIONS])
        model = _model(pool, body.model)
        stream = model.stream_completion(body.prompt, suffix=body.suffix, **body.options)
        return GenerationResponse([stream], _PythonFormat(model, stream, body.options), is_streamed=True)

    @post_route(router, "/count_tokens", ChatCall)
    def count_tokens(body: ChatCall) -> Response:
        checks.known_names("option of count_tokens", body.options, CHAT_OPTIONS)
        model = _model(pool, body.model)
        return _result(model.count_tokens(body.messages, system=body.system, images=body.images, **body.options))

    for method in _CALLS:
        post_route(router, f"/{method}", Call)(_handler(pool, method))
    for method in _CONTROLS:
        post_route(control_router, f"/{method}", Call)(_handler(pool, method))

    @router.get("/capabilities")
    def capabilities() -> Response:
        """Is for the web page. None is a model that is not on disk, or can't be read."""
        return _result({name: info and info.capabilities for name, info in pool.infos().items()})

    @post_route(control_router, "/plan", Call)
    def plan(body: Call) -> Response:
        return _result(plan_in(pool, body.model))

    @control_router.get("/clients")
    async def clients() -> Response:
        return _result(log.clients())

    return [router, control_router]


def _handler(pool: Pool, method: str) -> Callable[[Call], Response]:
    def call(body: Call) -> Response:
        model = _model(pool, body.model)
        if method == "context":
            return _result(model.context)
        function = getattr(model, method)
        try:
            inspect.signature(function).bind(**body.arguments)
        except TypeError as error:
            raise ArgumentError(f"This server's {method} can't be called like that: {error}. Upgrade it.") from None
        texts = body.arguments.get("texts", [body.arguments.get("text")])
        if isinstance(texts, list):
            check_size(method, [each if isinstance(each, str) else "" for each in texts])
        return _result(function(**body.arguments))

    return call


def _model(pool: Pool, name: str, file: str | None = None, is_preset: bool = False) -> Model:
    """Notes no unknown name for the log, since `llmrun chat` may have taken a prompt for one."""
    model = find_model(pool, name, file, is_preset)
    current.get().model = model.name
    return model


def _result(value: object) -> Response:
    if isinstance(value, Plan):
        value = value.to_dict()
    elif isinstance(value, Results):
        value = {"values": list(noted(value)), "prompt_tokens": value.prompt_tokens}
    return json_response({"result": pydantic_core.to_jsonable_python(value)})

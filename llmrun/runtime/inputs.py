"""Checks a Model's requests, and writes them as orders for its supervisor."""

import secrets
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llmrun.chat.messages import Conversation, normalise
from llmrun.chat.prompt_builder import ChatRequest, PreparedPrompt, reasoning_of, response_format_of
from llmrun.chat.tool_calls.definitions import tool_set_of
from llmrun.config import checks
from llmrun.config.sampling_params import SETTINGS
from llmrun.engine.protocol import Embed, Generate
from llmrun.errors import ArgumentError
from llmrun.outputs import Results
from llmrun.runtime.lifecycle.controls import ask
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.output_processor import OutputProcessor
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor
from llmrun.types.constraints import ResponseFormat

FORM_OPTIONS = ("schema", "regex", "grammar")
CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning", "continue_final_message", *FORM_OPTIONS)


def chat_request_of(messages: Conversation, system: str | None, options: Mapping[str, Any]) -> ChatRequest:
    continues = options.get("continue_final_message")
    return ChatRequest(
        normalise(messages, system),
        tool_set_of(options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls")),
        form_of(options),
        reasoning_of(options.get("reasoning")),
        continues is not None and checks.flag("continue_final_message", continues),
    )


def form_of(options: Mapping[str, Any]) -> ResponseFormat | None:
    return response_format_of(*map(options.get, FORM_OPTIONS))


def generate(
    supervisor: Supervisor,
    owner: object,
    write: Callable[[ModelSpec], PreparedPrompt],
    options: Mapping[str, object],
    own: tuple[str, ...],
) -> Stream:
    """`write` has dealt with its `own` options. The stream keeps the owner alive."""
    checks.known_names("sampling option", options, [*SETTINGS, *own])
    settings = {name: value for name, value in options.items() if name not in own and value is not None}
    asked = supervisor.model_spec.defaults.updated(settings)
    seed = secrets.randbits(31) if asked.seed is None or asked.seed == -1 else asked.seed  # llama.cpp's "any"
    given: dict[str, Any] = {name: getattr(asked, name) for name in settings}
    if asked.top_logprobs:
        given["logprobs"] = True
    record = OutputProcessor(asked.n, seed, options.get("schema"), asked.top_logprobs)

    def order(model_spec: ModelSpec) -> Generate:
        turn, sampling = write(model_spec), replace(model_spec.defaults, **given)
        if turn.constraint and sampling.ignore_eos:
            raise ArgumentError("ignore_eos would keep a schema, a grammar or a tool call from ending. Leave it out.")
        record.outline = turn.outline
        return Generate(turn.prompt, sampling, seed, constraint=turn.constraint, markers=turn.outline.markers)

    return Stream(record, lambda sink: supervisor.submit(order, sink), owner)


def embed(supervisor: Supervisor, texts: object, query: str | None, truncate: object, normalize: object) -> Results:
    entries = [texts] if isinstance(texts, str) else checks.items("texts", texts)
    checked = tuple(
        checks.text(f"texts[{index}]", each)
        if isinstance(each, str) or query is not None
        else ids(f"texts[{index}]", each)
        for index, each in enumerate(entries)
    )
    command = Embed(checked, query, checks.flag("truncate", truncate), checks.flag("normalize", normalize))
    tokens, rows = ask(supervisor, command)() if checked else (0, [])
    results = Results(array("f", row).tolist() if query is None else array("f", row)[0] for row in rows)
    results.prompt_tokens = tokens
    return results


def ids(name: str, tokens: object) -> tuple[int, ...]:
    given = checks.items(name, tokens)
    if {*map(type, given)} == {int} and 0 <= min(given) <= max(given) <= checks.INT32_MAX:  # far quicker
        return given
    return tuple(checks.integer(f"A token id in {name}", token, 0) for token in given)

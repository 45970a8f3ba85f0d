"""Checks the arguments of a Model's requests, and submits them to its supervisor."""

import math
import secrets
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from llmrun.chat.prompt_builder import PreparedPrompt
from llmrun.config import checks
from llmrun.config.counterparts import check_keywords
from llmrun.config.sampling_params import SETTINGS, SamplingParams
from llmrun.engine.protocol import Command, Embed, Generate, Infill, Pooled
from llmrun.errors import ArgumentError
from llmrun.outputs import Results
from llmrun.runtime.lifecycle.messages import Rendering
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.output_processor import OutputProcessor
from llmrun.runtime.pickled_processors import pickled_processors
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor

_ANY_SEED = -1  # as in llama.cpp


def checked_settings(options: Mapping[str, object], prompt_options: tuple[str, ...]) -> dict[str, Any]:
    """Returns the sampling settings among a request's options, checked. Raises ArgumentError for an unknown option."""
    check_keywords("sampling option", options, [*SETTINGS, *prompt_options, "logits_processors"])
    given = {name: value for name, value in options.items() if name in SETTINGS and value is not None}
    settings = {name: SETTINGS[name](name, value) for name, value in given.items()}
    if settings.get("top_logprobs"):
        settings["logprobs"] = True
    return settings


def with_iterators_read(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options that can be read more than once."""
    return {name: tuple(value) if isinstance(value, Iterator) else value for name, value in options.items()}


def generate(
    supervisor: Supervisor,
    model: object,
    with_defaults: Callable[[ModelSpec], ModelSpec],
    build_prompt: Callable[[ModelSpec], PreparedPrompt],
    options: Mapping[str, object],
    prompt_options: tuple[str, ...],
    infill: Infill | None = None,
) -> Stream:
    """Submits a request for text. All options are sampling settings, but for those that `build_prompt` has taken.

    The stream keeps `model` alive, and `with_defaults` must not.
    """
    # Only these outlast a reload. The other settings are then the new model's defaults.
    overrides = checked_settings(options, prompt_options)
    processors = pickled_processors(options.get("logits_processors"))
    checked = replace(with_defaults(supervisor.state.spec).defaults, **overrides)
    seed = secrets.randbits(31) if checked.seed is None or checked.seed == _ANY_SEED else checked.seed

    def render(loaded: ModelSpec) -> Rendering:
        spec = with_defaults(loaded)
        prepared = build_prompt(spec)
        sampling = replace(spec.defaults, **overrides)
        if prepared.constraint and sampling.ignore_eos:
            raise ArgumentError("ignore_eos would keep a schema, a grammar or a tool call from ending. Leave it out.")
        command = command_for(prepared, sampling, seed, infill)
        return Rendering(replace(command, processors=processors), prepared.outline)

    output = OutputProcessor(checked.n, seed, options.get("schema"), checked.top_logprobs)
    return Stream(output, lambda sink: supervisor.submit(render, sink), model)


def command_for(
    prepared: PreparedPrompt, sampling: SamplingParams, seed: int, infill: Infill | None = None
) -> Generate:
    """Returns the engine's command for a rendered request."""
    outline = prepared.outline
    return Generate(
        prepared.prompt,
        sampling,
        seed,
        constraint=prepared.constraint,
        markers=outline.markers,
        infill=infill,
        outline=outline.parts if outline.markers else None,
        reasoning_budget=prepared.reasoning_budget if outline.reasoning else None,
    )


def embed_command(texts: object, query: str | None, truncate: object, normalize: object) -> Embed:
    """Checks the arguments of `embed`, or with a query of `rerank`. Only texts to embed may be token ids."""
    entries = [texts] if isinstance(texts, str) else checks.items("texts", texts)
    checked: list[str | tuple[int, ...]] = []
    for index, entry in enumerate(entries):
        if isinstance(entry, str) or query is not None:
            checked.append(checks.text(f"texts[{index}]", entry))
        else:
            checked.append(token_ids(f"texts[{index}]", entry))
    return Embed(tuple(checked), query, checks.flag("truncate", truncate), checks.flag("normalize", normalize))


def embed(supervisor: Supervisor, command: Embed) -> Results:
    """Returns a vector for each text, or with a query a score for each."""
    results = Results()
    if command.texts:
        pooled: Pooled = ask(supervisor, command)
        results.prompt_tokens = pooled.prompt_tokens
        for row in pooled.rows:
            floats = array("f", row)
            results.append(floats.tolist() if command.query is None else floats[0])
    return results


def ask(supervisor: Supervisor, command: Command) -> Any:
    """Submits a command that is the same for any model, and waits for its one answer."""
    return supervisor.call(supervisor.rendered(lambda _: Rendering(command)))


def token_ids(name: str, tokens: object) -> tuple[int, ...]:
    """Checks a list of token ids. The engine checks that they are in the model's vocabulary."""
    given = checks.items(name, tokens)
    are_plain_ints = set(map(type, given)) == {int}
    if are_plain_ints and min(given) >= 0 and max(given) <= checks.INT32_MAX:  # far quicker than one by one
        return given
    return tuple(checks.integer(f"A token id in {name}", token, 0) for token in given)


def seconds(timeout: object, name: str = "timeout") -> float:
    """Checks a time limit. None is no limit."""
    return math.inf if timeout is None else checks.number(name, timeout, 0, math.inf)

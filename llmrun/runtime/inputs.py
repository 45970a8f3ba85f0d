"""Checks the arguments of a Model's requests, and submits them to its supervisor."""

import secrets
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llmrun.chat.chat_request import FORMAT_OPTIONS, format_of
from llmrun.chat.prompt_builder import PreparedPrompt, build_completion_prompt
from llmrun.config import checks
from llmrun.config.sampling_params import SETTINGS, SamplingParams
from llmrun.engine.protocol import Command, Embed, Generate, Infill, Pooled
from llmrun.errors import ArgumentError
from llmrun.outputs import Results
from llmrun.runtime.lifecycle.messages import Rendering
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.output_processor import OutputProcessor
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor

_ANY_SEED = -1  # as in llama.cpp


def generate(
    supervisor: Supervisor,
    model: object,
    build_prompt: Callable[[ModelSpec], PreparedPrompt],
    options: Mapping[str, object],
    prompt_options: tuple[str, ...],
    infill: Infill | None = None,
) -> Stream:
    """Submits a request for text. All options are sampling settings, but for those that `build_prompt` has taken.

    The stream keeps `model` alive.
    """
    checks.known_names("sampling option", options, [*SETTINGS, *prompt_options])
    settings = {name: value for name, value in options.items() if name not in prompt_options and value is not None}
    checked = supervisor.state.spec.defaults.updated(settings)
    seed = secrets.randbits(31) if checked.seed is None or checked.seed == _ANY_SEED else checked.seed
    # Only these outlast a reload. The other settings are then the new model's defaults.
    overrides: dict[str, Any] = {name: getattr(checked, name) for name in settings}
    if checked.top_logprobs:
        overrides["logprobs"] = True

    def render(spec: ModelSpec) -> Rendering:
        prepared = build_prompt(spec)
        sampling = replace(spec.defaults, **overrides)
        if prepared.constraint and sampling.ignore_eos:
            raise ArgumentError("ignore_eos would keep a schema, a grammar or a tool call from ending. Leave it out.")
        command = command_for(prepared, sampling, seed, infill)
        return Rendering(command, prepared.outline)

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


def complete(
    supervisor: Supervisor,
    model: object,
    prompt: str | tuple[int, ...],
    infill: Infill | None,
    options: Mapping[str, object],
) -> Stream:
    """Submits a request for text without the chat template. The prompt and the infill have been checked."""
    prepared = build_completion_prompt(prompt, format_of(options))
    return generate(supervisor, model, lambda _: prepared, options, FORMAT_OPTIONS, infill)


def embed(supervisor: Supervisor, texts: object, query: str | None, truncate: object, normalize: object) -> Results:
    """Returns a vector for each text, or with a query a score for each. Only texts to embed may be token ids."""
    entries = [texts] if isinstance(texts, str) else checks.items("texts", texts)
    checked: list[str | tuple[int, ...]] = []
    for index, entry in enumerate(entries):
        if isinstance(entry, str) or query is not None:
            checked.append(checks.text(f"texts[{index}]", entry))
        else:
            checked.append(token_ids(f"texts[{index}]", entry))
    command = Embed(tuple(checked), query, checks.flag("truncate", truncate), checks.flag("normalize", normalize))
    results = Results()
    if checked:
        pooled: Pooled = ask(supervisor, command)
        results.prompt_tokens = pooled.prompt_tokens
        for row in pooled.rows:
            floats = array("f", row)
            results.append(floats.tolist() if query is None else floats[0])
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

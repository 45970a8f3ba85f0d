"""Makes the requests that exercise a model's cache, and keeps each reply with its prompt."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llmrun
from architectures.tiny_models import REPLY_TOKENS, TinyModel

# A reply of few different tokens repeats itself, so that n-gram drafts are made, and are right now and then.
_SETTINGS: dict[str, Any] = {
    "max_tokens": REPLY_TOKENS,
    "seed": 1,
    "temperature": 1,
    "logit_bias": dict.fromkeys((5, 6, 7), 50),
    "frequency_penalty": 1,  # a drafter leaves its own tokens out of that, so a model that drafts for itself errs too
    "ignore_eos": True,
    "logprobs": True,
}
_TEMPLATE_TOKENS = 5  # at the end of a reply, that a chat template writes differently in the next turn


class Turn(NamedTuple):
    """A request and its reply. `repeated` is how many of the prompt's first tokens the request just before had."""

    name: str
    prompt: list[int]
    reply: llmrun.Reply
    repeated: int = 0

    @property
    def text(self) -> list[int]:
        return [*self.prompt, *self.reply.tokens]


def first_turn(loaded: llmrun.Model, model: TinyModel) -> Turn:
    return _turn(loaded, "the first turn", model.long_prompt)


def cached_turns(loaded: llmrun.Model, model: TinyModel, first: Turn) -> Iterator[Turn]:
    """Goes on from the first turn, which must be the last that was computed: in turns, in a fork, and in a batch."""
    second = _next_turn(loaded, "a next turn", first.text, model.tokens(9, seed=1))
    yield second
    yield _next_turn(loaded, "a changed turn", second.text[:-_TEMPLATE_TOKENS], model.tokens(11, seed=2))
    yield _turn(loaded, "a fork", [*first.prompt[:-45], *model.tokens(7, seed=3)])

    prompts = [[*first.prompt, *model.tokens(count, seed=count)] for count in (4, 6, 13)]
    prompts.append(model.tokens(41, seed=5))
    loaded.pause()
    streams = [loaded.stream_completion(prompt, **_SETTINGS) for prompt in prompts]
    loaded.resume()
    for number, (prompt, stream) in enumerate(zip(prompts, streams, strict=True), 1):
        yield Turn(f"request {number} of a batch", prompt, stream.reply())


def turn_after_emptying(loaded: llmrun.Model, model: TinyModel, last: Turn) -> Turn:
    loaded.empty_device_cache()
    return _turn(loaded, "a turn after emptying", [*last.text, *model.tokens(3, seed=7)])


def _next_turn(loaded: llmrun.Model, name: str, repeated: Sequence[int], added: Sequence[int]) -> Turn:
    return _turn(loaded, name, [*repeated, *added])._replace(repeated=len(repeated))


def _turn(loaded: llmrun.Model, name: str, prompt: list[int]) -> Turn:
    return Turn(name, prompt, loaded.complete(prompt, **_SETTINGS))

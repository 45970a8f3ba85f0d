"""Holds what the user's process knows of an open request, which is enough for another engine to go on with it."""

from dataclasses import replace
from typing import NamedTuple

from llmrun.engine.protocol import Command, Detokenize, Drawn, Embed, Finish, Generate, Pooled, Step
from llmrun.runtime.lifecycle.messages import Render, Sink
from llmrun.runtime.model_spec import ModelSpec
from llmrun.types.images import ImagePrompt

CANCELLED = Finish("cancelled", 0, 0.0, 0.0)

_UNLIMITED_REPLY_TOKENS = 512  # that a reply without a limit is taken to need yet
_BYTES_PER_TOKEN = 2  # on the low side, so that the guess at a prompt's length is on the high side


class DrawnTokens(NamedTuple):
    """The tokens of one choice so far. It is a linked list, so that adding one copies and changes nothing."""

    length: int = 0
    last: Drawn | None = None
    earlier: "DrawnTokens | None" = None

    def plus(self, drawn: Drawn) -> "DrawnTokens":
        return DrawnTokens(self.length + 1, drawn, self)

    def in_order(self) -> tuple[Drawn, ...]:
        newest_first = []
        link: DrawnTokens | None = self
        while link is not None and link.last is not None:
            newest_first.append(link.last)
            link = link.earlier
        return tuple(reversed(newest_first))


class RequestState(NamedTuple):
    """One open request. It outlives any engine, and is immutable."""

    sink: Sink
    render: Render
    spec: ModelSpec  # that `command` is written for
    command: Command
    generates: bool  # it runs the model. Tokenizing and detokenizing don't, so no pause or control holds them.
    submitted_at: float
    choices: tuple[DrawnTokens | None, ...]  # None is one that has finished; only a Generate has any
    prompt_tokens: int | None = None  # once an engine has accepted it
    first_token_at: float | None = None
    cached_tokens: int = 0  # as the engine of its first token found them
    is_replayed: bool = False  # an engine has taken it over in mid-reply
    crashes: float = 0  # of engines that had it, since its last token

    @property
    def has_begun(self) -> bool:
        """Says whether a part of the reply has reached the caller."""
        return self.first_token_at is not None

    @property
    def has_token_ids(self) -> bool:
        """Says whether it holds token ids, which mean something only in its own model's vocabulary."""
        command = self.command
        if isinstance(command, Embed):
            return not all(isinstance(text, str) for text in command.texts)
        if isinstance(command, Generate):
            names_tokens = bool(command.sampling.logit_bias or command.processors)
            return self.has_begun or isinstance(command.prompt, tuple) or names_tokens
        return isinstance(command, Detokenize)

    @property
    def needed_tokens(self) -> int:
        """Returns the context that it needs in order to finish."""
        if not isinstance(self.command, Generate):
            return 0
        prompt = self.command.prompt
        if isinstance(prompt, ImagePrompt):
            prompt = prompt.text
        guess = len(prompt.encode()) // _BYTES_PER_TOKEN if isinstance(prompt, str) else len(prompt)
        drawn = max((choice.length for choice in self.choices if choice is not None), default=0)
        reply_tokens = self.command.sampling.max_tokens or drawn + _UNLIMITED_REPLY_TOKENS
        return (self.prompt_tokens or guess) + reply_tokens

    def command_to_send(self) -> Command:
        """Returns the command, with the tokens that earlier engines drew for it."""
        if not (isinstance(self.command, Generate) and self.has_begun):
            return self.command
        made = tuple(None if choice is None else choice.in_order() for choice in self.choices)
        return replace(self.command, made=made)

    def after(self, step: Step, now: float) -> "RequestState":
        """Returns the request with one more step of one choice."""
        choices = list(self.choices)
        drawn = choices[step.choice]
        if drawn is None or step.finish or step.token is None:
            choices[step.choice] = None
        else:
            choices[step.choice] = drawn.plus((step.token, step.logprob))
        if self.first_token_at is None:
            return self._replace(
                choices=tuple(choices), first_token_at=now, cached_tokens=step.cached_tokens, crashes=0
            )
        return self._replace(choices=tuple(choices), crashes=0)

    def with_whole_timings(self, step: Step, now: float) -> Step:
        """Returns a step with the times of the whole reply. An engine that took over has timed only its own part."""
        if not (step.finish and self.is_replayed and self.first_token_at is not None):
            return step
        prefill_s = self.first_token_at - self.submitted_at
        decode_s = now - self.first_token_at
        finish = step.finish._replace(cached_tokens=self.cached_tokens, prefill_s=prefill_s, decode_s=decode_s)
        return step._replace(finish=finish)


class Totals(NamedTuple):
    """The sums over a model's replies. `completion_tokens` counts each token at once, and the rest count at the end."""

    replies: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    prefill_s: float = 0
    decode_s: float = 0

    def plus_tokens(self, count: int) -> "Totals":
        return self._replace(completion_tokens=self.completion_tokens + count)

    def plus_pooled(self, pooled: Pooled) -> "Totals":
        """Counts a request for vectors or scores as a reply that is all prompt, as llama-server does."""
        return self.plus_reply(Finish("stop", 0, pooled.seconds, 0.0), pooled.prompt_tokens)

    def plus_reply(self, finish: Finish, prompt_tokens: int) -> "Totals":
        return self._replace(
            replies=self.replies + 1,
            prompt_tokens=self.prompt_tokens + prompt_tokens,
            cached_tokens=self.cached_tokens + finish.cached_tokens,
            draft_tokens=self.draft_tokens + finish.draft_tokens,
            draft_tokens_accepted=self.draft_tokens_accepted + finish.draft_tokens_accepted,
            prefill_s=self.prefill_s + finish.prefill_s,
            decode_s=self.decode_s + finish.decode_s,
        )

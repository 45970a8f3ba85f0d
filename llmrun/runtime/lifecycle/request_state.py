"""The parent's record of an open request, from which another engine can go on with it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from llmrun.engine.protocol import (
    Accepted,
    Command,
    Control,
    Detokenize,
    Drawn,
    Embed,
    Event,
    Failed,
    Finish,
    Generate,
    Step,
)
from llmrun.errors import EngineError
from llmrun.runtime.model_spec import ModelSpec

Sink = Callable[[Event], None]
"""Takes a request's next event, without blocking."""

Order = Callable[[ModelSpec], Command]
"""Writes a request for a model. One that waits through a reload is written again, with the new template."""

CANCELLED = Finish("cancelled", 0, 0.0, 0.0)

_ROOM_TO_FINISH = 512  # tokens, for a reply without a limit


@dataclass
class Totals:
    """Of a model's replies. All but `completion_tokens` count when one finishes."""

    replies: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    prefill_s: float = 0
    decode_s: float = 0

    def add(self, step: Step, prompt_tokens: int) -> None:
        self.completion_tokens += step.token is not None
        if finish := step.finish:
            self.replies += 1
            self.prompt_tokens += prompt_tokens
            for name in ("cached_tokens", "draft_tokens", "draft_tokens_accepted", "prefill_s", "decode_s"):
                setattr(self, name, getattr(self, name) + getattr(finish, name))


class RequestState:
    def __init__(self, order: Order, model_spec: ModelSpec, sink: Sink, totals: Totals) -> None:
        self._order, self._model_spec, self._sink, self._totals = order, model_spec, sink, totals
        self.command = order(model_spec)
        self.generates = isinstance(self.command, Generate | Embed)
        self.is_control = isinstance(self.command, Control)
        self.sent = self._accepted = self._is_replayed = False
        self.crashes = 0.0  # of engines that had it, since its last token
        self._prompt_tokens, self._made_at, self._first_token_at = 0, time.monotonic(), 0.0
        choices = self.command.sampling.n if isinstance(self.command, Generate) else 0
        self._made: list[list[Drawn] | None] = [[] for _ in range(choices)]

    @property
    def has_begun(self) -> bool:
        return any(drawn != [] for drawn in self._made)

    @property
    def has_token_ids(self) -> bool:
        """Which mean something only in its own model's vocabulary."""
        command = self.command
        if isinstance(command, Embed):
            return not all(isinstance(each, str) for each in command.texts)
        if isinstance(command, Generate):
            return self.has_begun or not isinstance(command.prompt, str) or bool(command.sampling.logit_bias)
        return isinstance(command, Detokenize)

    @property
    def needed_tokens(self) -> int:
        """Of context, to go on."""
        if not isinstance(self.command, Generate):
            return 0
        made = max(map(len, filter(None, self._made)), default=0)
        prompt = self.command.prompt  # until it is tokenised, a guess on the high side
        prompt_tokens = self._prompt_tokens or (len(prompt.encode()) // 2 if isinstance(prompt, str) else len(prompt))
        return prompt_tokens + (self.command.sampling.max_tokens or made + _ROOM_TO_FINISH)

    def command_for(self, model_spec: ModelSpec) -> Command:
        if model_spec is not self._model_spec:
            if self.has_token_ids and not model_spec.has_tokens_of(self._model_spec):
                raise EngineError("The model was replaced by one with other token ids. Send the request again.")
            self.command, self._model_spec = self.command if self.has_begun else self._order(model_spec), model_spec
        if isinstance(self.command, Generate) and self.has_begun:
            self._is_replayed = True
            return replace(self.command, made=tuple(None if each is None else tuple(each) for each in self._made))
        return self.command

    def deliver(self, event: Event) -> bool:
        """Says whether that was the last."""
        if isinstance(event, Step):
            self.crashes, self._first_token_at = 0, self._first_token_at or time.monotonic()
            self._totals.add(event, self._prompt_tokens)
            self._sink(event._replace(finish=self._whole(event.finish)) if event.finish else event)
            if event.finish or event.token is None:
                self._made[event.choice] = None
                return all(drawn is None for drawn in self._made)
            if (drawn := self._made[event.choice]) is not None:
                drawn.append((event.token, event.logprob))
            return False
        if not isinstance(event, Accepted):
            self._sink(event)
            return True
        if not self._accepted or (event.prompt_tokens != self._prompt_tokens and not self.has_begun):
            self._sink(event)
        self._accepted, self._prompt_tokens = True, event.prompt_tokens
        return False

    def _whole(self, finish: Finish) -> Finish:
        """An engine that took over has timed only its own part."""
        if not self._is_replayed:
            return finish
        first = self._first_token_at
        return finish._replace(prefill_s=first - self._made_at, decode_s=time.monotonic() - first)

    def abort(self) -> None:
        """Ends the reply with what has been made."""
        if isinstance(self.command, Embed):
            self._sink(Failed(EngineError("The request was aborted. Send it again.")))
        elif not self._accepted:
            self._sink(Accepted(0))
        for choice, drawn in enumerate(self._made):
            if drawn is not None:
                self._sink(Step(choice, None, "", (), CANCELLED))

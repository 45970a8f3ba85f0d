"""Drafts with a small model. It draws with the request's own noise, so it agrees wherever the two models nearly do."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from llmrun.engine.kv.keys import common_prefix, token_keys
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.kv.slot import Slot
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.request import Request
from llmrun.engine.spec_decode.estimates import FIRST_RATE, AcceptanceRate, TypicalTime
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.errors import Error
from llmrun.types.batch import Span
from llmrun.types.logits import Logits

_PAYBACK_STEPS = 128  # reading a prompt must pay for itself within these
_LEAST_PROMPT_TOKENS = 16  # a shorter step says little about the time that each token of a prompt takes


@dataclass
class _DraftState:
    """Holds what the proposer holds for a request that has a slot in the draft model's pool."""

    slot: Slot
    acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    draft: list[int] = field(default_factory=list)  # the guesses that the request has yet to reach or to refute
    draft_start: int = 0  # the request's length before the first of them


class DraftModelProposer(Proposer):
    """Owns the draft model's runner and prefix cache. A request that its pool has no room for gets no drafts."""

    def __init__(
        self, runner: ModelRunner, cache: PrefixCache, budget: int, vocabulary_size: int, checkpoints: bool
    ) -> None:
        self._runner = runner
        self._cache = cache
        self._budget = budget  # the most tokens in a step of the draft model
        self._vocabulary_size = vocabulary_size  # the smaller of the two models'
        self._needs_rollbacks = checkpoints
        self._states: dict[Request, _DraftState] = {}
        self._cached_lengths: dict[Request, int] = {}  # for requests without a state, what the cache has of them
        self._acceptance = AcceptanceRate()  # of all requests
        self._step_time = TypicalTime()
        self._prompt_token_time = TypicalTime()

    def chances(self, request: Request, most: int) -> list[float]:
        if not self._has_room(request, most):
            self._release(request)
            return []
        state = self._states.get(request)
        acceptance = state.acceptance if state else AcceptanceRate()
        chance = acceptance.estimate(prior=self._acceptance.estimate(prior=FIRST_RATE))
        return [chance**count for count in range(1, most + 1)]

    def seconds(self, counts: Mapping[Request, int]) -> float:
        """Counts the drafting steps, and this step's share of reading the texts that the model hasn't read yet."""
        prompt_tokens = 0.0
        for request in counts:
            payback_steps = max(1, min(_PAYBACK_STEPS, request.draft_room / 2))
            prompt_tokens += self._unread_tokens(request) / payback_steps
        return max(counts.values()) * self._step_time.seconds + prompt_tokens * self._prompt_token_time.seconds

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        """A request whose text the model hasn't read yet gets nothing, and a step's worth of that text is read."""
        chunks = self._unread_chunks(counts)
        while chunks:
            rows = self._step(chunks)
            chunks = {}
            for request, logits in rows.items():
                state = self._states[request]
                try:
                    state.draft.append(request.guess(logits[: self._vocabulary_size], len(state.draft)))
                except Error:  # the draft model's logits are not finite, which needn't fail the request
                    continue
                if len(state.draft) < counts[request] and self._prepare_rollback(state.slot):
                    chunks[request] = state.draft[-1:]
        return {each: self._states[each].draft[:count] for each, count in counts.items() if each in self._states}

    def update(self, running: Collection[Request]) -> None:
        self._acceptance.fade()
        self._step_time.fade()
        self._prompt_token_time.fade()
        self._cached_lengths = {each: length for each, length in self._cached_lengths.items() if each in running}
        for request, state in list(self._states.items()):
            state.acceptance.fade()
            if state.draft:
                self._learn_from_draft(request, state)
            if request not in running:
                self._release(request)

    def flush(self) -> None:
        self._states = {}
        self._cached_lengths = {}
        self._cache.clear()

    def _learn_from_draft(self, request: Request, state: _DraftState) -> None:
        """Counts the guesses that the request has reached. From a wrong one on, they leave the draft model's cache."""
        drawn = request.keys[state.draft_start :]
        accepted = common_prefix(token_keys(state.draft), drawn)
        for acceptance in (state.acceptance, self._acceptance):
            acceptance.accepted += accepted
            acceptance.verified += min(accepted + 1, len(drawn), len(state.draft))
        state.draft = state.draft[accepted:] if accepted == len(drawn) else []
        state.draft_start = len(request.tokens)
        if not state.draft:
            self._cache.drop_rejected(state.slot, common_prefix(state.slot.keys, request.keys[:-1]))

    def _unread_tokens(self, request: Request) -> int:
        if state := self._states.get(request):
            return max(0, len(request.keys) - len(state.slot.keys))
        if request not in self._cached_lengths:
            self._cached_lengths[request] = self._cache.match(request.keys).length
        return len(request.keys) - self._cached_lengths[request]

    def _unread_chunks(self, counts: Mapping[Request, int]) -> dict[Request, Sequence[int]]:
        """Returns a step's worth of unread tokens, for the requests whose drafts are too short, fewest first."""
        chunks: dict[Request, Sequence[int]] = {}
        left = self._budget
        for request in sorted(counts, key=self._unread_tokens):
            if not left:
                break
            state = self._acquire(request)
            if not state or len(state.draft) >= counts[request]:
                continue
            state.draft_start = len(request.tokens)
            read = len(state.slot.keys)
            if read < len(request.tokens):
                chunks[request] = request.tokens[read : read + left]
            elif read < len(request.tokens) + len(state.draft) and self._prepare_rollback(state.slot):
                chunks[request] = state.draft[-1:]
            left -= len(chunks.get(request, ()))
        return chunks

    def _has_room(self, request: Request, draft_tokens: int) -> bool:
        free = self._cache.pool.capacity - draft_tokens
        requests = {*self._states, request}
        if sum(len(each.keys) for each in requests) <= free:  # it is far quicker to count as if nothing were shared
            return True
        held = self._cache.pool.cells_of([state.slot for state in self._states.values()])
        return len(request.keys) <= free and held + sum(map(self._unread_tokens, requests)) <= free

    def _acquire(self, request: Request) -> _DraftState | None:
        """Returns the request's state, which is made now if a slot is idle."""
        if request not in self._states and not all(slot.in_use for slot in self._cache.pool.slots):
            match = self._cache.match(request.keys[:-1])
            self._states[request] = _DraftState(self._cache.acquire(match))
        return self._states.get(request)

    def _release(self, request: Request) -> None:
        if state := self._states.pop(request, None):
            self._cache.drop_rejected(state.slot, common_prefix(state.slot.keys, request.keys))
            self._cache.release(state.slot)

    def _prepare_rollback(self, slot: Slot) -> bool:
        return not self._needs_rollbacks or self._cache.save_rollback(slot)

    def _step(self, chunks: Mapping[Request, Sequence[int]]) -> dict[Request, Logits]:
        """Computes the chunks that the pool has room for, and returns the logits of those that end their text."""
        spans = {}
        for request, tokens in chunks.items():
            self._cache.make_room(len(tokens))
            if self._cache.pool.used + len(tokens) > self._cache.pool.capacity:
                continue
            slot = self._states[request].slot
            start = len(slot.keys)
            known = [token if token < self._vocabulary_size else 0 for token in tokens]
            outputs = 1 if start + len(tokens) >= len(request.tokens) else 0
            spans[request] = Span(slot.sequence, start, known, outputs)
            self._cache.pool.extend(slot, request.keys[start : start + len(tokens)] or token_keys(tokens))
        if not spans:
            return {}
        batch = list(spans.values())
        started = time.perf_counter()
        rows = self._runner.submit(batch).borrow().logits  # `draft` is done with them before its next step
        if len(rows):  # a step without logits may return before it is done
            self._observe(batch, time.perf_counter() - started)
        with_logits = [request for request, span in spans.items() if span.outputs]
        return dict(zip(with_logits, rows, strict=True))

    def _observe(self, batch: Sequence[Span], seconds: float) -> None:
        tokens = sum(len(span.inputs) for span in batch)
        if tokens <= 2 * len(batch):  # after a draft that was accepted whole, two tokens are unread
            self._step_time.add(seconds)
        elif tokens >= _LEAST_PROMPT_TOKENS:
            self._prompt_token_time.add(seconds / tokens)

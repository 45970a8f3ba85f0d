"""Drafts with a small model. It draws with the request's own noise, so it agrees wherever the two models nearly do."""

import collections
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from llmrun.engine.kv.prefix_cache import PrefixCache, Slot, common_prefix
from llmrun.engine.model_runner import Logits, ModelRunner
from llmrun.engine.request import Request
from llmrun.errors import Error
from llmrun.types.batch import Span

# Of a draft token's chance. It is hopeful, and what was seen fades back to it, so that drafting is tried now and then.
_FIRST_CHANCE, _FIRST_WEIGHT, _KEPT_AT_A_STEP = 0.75, 6, 0.995
_PAYBACK_STEPS = 128  # over which reading a prompt must pay for itself


@dataclass
class _Tally:
    hits: float = 0
    tries: float = 0

    def chance(self, otherwise: float) -> float:
        return (self.hits + _FIRST_WEIGHT * otherwise) / (self.tries + _FIRST_WEIGHT)

    def fade(self) -> None:
        self.hits, self.tries = self.hits * _KEPT_AT_A_STEP, self.tries * _KEPT_AT_A_STEP


class _Seconds:
    """A typical time. It fades while it isn't measured, so that one slow step can't end drafting for good."""

    def __init__(self) -> None:
        self._samples, self.typical = collections.deque[float](maxlen=5), 0.0

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.typical = statistics.median_low(self._samples)

    def fade(self) -> None:
        self.typical *= _KEPT_AT_A_STEP


@dataclass
class _Seat:
    slot: Slot
    tally: _Tally = field(default_factory=_Tally)
    start: int = 0  # of the last draft
    draft: list[int] = field(default_factory=list)


class DraftModelProposer:
    def __init__(
        self, runner: ModelRunner, cache: PrefixCache, budget: int, vocabulary_size: int, checkpoints: bool
    ) -> None:
        """`vocabulary_size` is the smaller of the two models'."""
        self._runner, self._cache, self._budget = runner, cache, budget
        self._vocabulary_size, self._checkpoints = vocabulary_size, checkpoints
        self._seats: dict[Request, _Seat] = {}
        self._tally = _Tally()
        self._step_s, self._token_s = _Seconds(), _Seconds()
        self._cached: dict[Request, int] = {}  # of those without a seat

    def chances(self, request: Request, most: int) -> list[float]:
        if not self._has_room(request, most):
            if seat := self._seats.pop(request, None):
                self._cache.release(seat.slot)
            return []
        seat = self._seats.get(request)
        chance = (seat.tally if seat else _Tally()).chance(self._tally.chance(_FIRST_CHANCE))
        return [chance**count for count in range(1, most + 1)]

    def seconds(self, counts: Mapping[Request, int]) -> float:
        unread = sum(self._unread(each) / max(1, min(_PAYBACK_STEPS, each.room / 2)) for each in counts)
        return max(counts.values()) * self._step_s.typical + unread * self._token_s.typical

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        """A request whose text it hasn't read yet gets nothing, and a step's worth of that text is read."""
        pieces, left = {}, self._budget
        for request in sorted(counts, key=self._unread):
            if left and (seat := self._seat(request)):
                seat.start, read = len(request.tokens), len(seat.slot.tokens)
                pieces[request] = list(request.tokens[read : read + left])
                left -= len(pieces[request])
        while pieces:
            rows, pieces = self._step(pieces), {}
            for request, logits in rows.items():
                seat = self._seats[request]
                try:
                    seat.draft.append(request.guess(logits[: self._vocabulary_size], len(seat.draft)))
                except Error:  # its logits are not finite, which needn't fail the request
                    continue
                if len(seat.draft) < counts[request] and (not self._checkpoints or self._cache.mark(seat.slot)):
                    pieces[request] = seat.draft[-1:]
        return {request: self._seats[request].draft for request in counts if request in self._seats}

    def follow(self, running: Collection[Request]) -> None:
        for each in (self._tally, self._step_s, self._token_s):
            each.fade()
        self._cached = {request: length for request, length in self._cached.items() if request in running}
        for request, seat in list(self._seats.items()):
            seat.tally.fade()
            if seat.draft:
                drawn = request.tokens[seat.start :]  # up to the first miss, and that one
                for tally in (seat.tally, self._tally):
                    tally.hits += sum(a == b for a, b in zip(seat.draft, drawn, strict=False))
                    tally.tries += min(len(seat.draft), len(drawn))
                self._cache.settle(seat.slot, common_prefix(seat.slot.tokens, request.tokens[:-1]))
                seat.draft = []
            if request not in running:
                self._cache.release(self._seats.pop(request).slot)

    def flush(self) -> None:
        self._seats, self._cached = {}, {}
        self._cache.clear()

    def _unread(self, request: Request) -> int:
        if seat := self._seats.get(request):
            return len(request.tokens) - len(seat.slot.tokens)
        if request not in self._cached:
            self._cached[request] = self._cache.match(request.tokens).length
        return len(request.tokens) - self._cached[request]

    def _has_room(self, request: Request, draft_tokens: int) -> bool:
        free, all_of_them = self._cache.capacity - draft_tokens, {*self._seats, request}
        if sum(len(each.tokens) for each in all_of_them) <= free:
            return True
        held = self._cache.cells_of([seat.slot for seat in self._seats.values()])
        return len(request.tokens) <= free and held + sum(map(self._unread, all_of_them)) <= free

    def _seat(self, request: Request) -> _Seat | None:
        if request not in self._seats and not all(slot.in_use for slot in self._cache.slots):
            self._seats[request] = _Seat(self._cache.acquire(self._cache.match(request.tokens[:-1])))
        return self._seats.get(request)

    def _step(self, pieces: Mapping[Request, Sequence[int]]) -> dict[Request, Logits]:
        """The logits of those that have reached their text's end. Those that the pool has no room for are left out."""
        cache, spans = self._cache, {}
        for request, tokens in pieces.items():
            cache.make_room(len(tokens))
            if cache.used + len(tokens) <= cache.capacity:
                slot, known = self._seats[request].slot, [each * (each < self._vocabulary_size) for each in tokens]
                start = len(slot.tokens)
                spans[request] = Span(slot.sequence, start, known, start + len(tokens) >= len(request.tokens))
                cache.extend(slot, tokens)
        if not spans:
            return {}
        started = time.perf_counter()
        rows = self._runner.decode(list(spans.values()))
        seconds, count = time.perf_counter() - started, sum(len(span.tokens) for span in spans.values())
        if len(rows) and count <= 2 * len(spans):
            self._step_s.add(seconds)
        elif len(rows) and count >= 16:
            self._token_s.add(seconds / count)
        return dict(zip((request for request, span in spans.items() if span.outputs), rows, strict=True))

"""Decides how many draft tokens each request gets in a step: as many as make the most tokens a second, or none.

A step takes the likeliest draft tokens of all its requests. Their chances come from the proposers, and what they add
to the step's time comes from `StepCostModel`. A lone request over a pipeline of workers gets a `chain` instead.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from llmrun.engine.kv.slot import Slot
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.request import Request
from llmrun.engine.scheduled_step import DraftLimits, ScheduledStep
from llmrun.engine.spec_decode.chain import LEAST_GAIN, Chain, best_chain
from llmrun.engine.spec_decode.cost_model import BatchShape, StepCostModel
from llmrun.engine.spec_decode.proposer import Proposer

# The sizes that a step with drafts may have. Kernels are fast at these, a few sizes are soon measured, and each new
# size costs a worker round trips.
_STEP_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_CHANGE_EXTRA = 0.05  # in plain steps, at least, for a step of another size than the last, whose graph is built anew
_COMPARED_TOKENS = 4  # proposers are compared by a draft of this length
_HURRIED_S = 0.004  # between plain steps as quick as this, searching for a draft would cost about a percent
_CHAIN_TOKENS = 128  # a chain is judged by this many of its guesses
_HOPELESS_CHANCE = 0.05  # a step that is less likely to be of use isn't worth the workers' time


class _Offer(NamedTuple):
    """Holds what one proposer could draft for one request."""

    proposer: Proposer
    chances: list[float]


_Offers = Mapping[Request, _Offer]
_Ranked = Sequence[tuple[float, Request]]  # draft tokens from the likeliest on, each as its chance and its request


class SpeculationPolicy:
    """Owns the proposers and the cost model, and is the scheduler's `Drafter`.

    The decode thread calls `update` before it schedules a step, `prepare` after it has submitted it, and `observe` with
    its output.
    """

    def __init__(
        self, proposers: Sequence[Proposer], pipeline: PipelinePolicy, outputs: int, fixed: int | None, recomputes: bool
    ) -> None:
        self._proposers = proposers
        self._pipeline = pipeline
        self._outputs = outputs  # the most rows of logits in a step
        self._fixed = fixed  # a draft length that the user has set
        # Beyond its snapshots, a recurrent model can only undo a draft as a whole, and then reads the accepted tokens
        # again.
        self._recomputes = recomputes
        self._costs = StepCostModel()
        self._is_hurried = False
        self._chain: tuple[Request, Proposer] | None = None  # the lone request, and whose guesses it has in flight

    def update(self, running: Mapping[Request, Slot]) -> None:
        if self._chain and self._chain[0] not in running:
            self._chain = None
        for proposer in self._proposers:
            proposer.update(running)

    def prepare(self) -> None:
        """Lets the proposers work while the step that has just been submitted is computed."""
        for proposer in self._proposers:
            proposer.prepare(self._is_hurried)

    def flush(self) -> None:
        self._chain = None
        for proposer in self._proposers:
            proposer.flush()

    def propose(self, requests: Sequence[Request], limits: DraftLimits) -> dict[Request, Sequence[int]]:
        if not self._proposers:
            return {}
        room = min(limits.room, self._outputs - len(requests))
        self._chain = None
        if room <= 0:
            return {}
        if limits.may_chain and (chain := self._start_chain(requests[0], room)) is not None:
            return {requests[0]: chain}
        shape = BatchShape.of([len(request.tokens) for request in requests])
        plain_s = self._costs.plain_s(shape)
        if not (plain_s or self._fixed):
            return {}
        self._is_hurried = bool(plain_s and plain_s < _HURRIED_S and not self._fixed)
        most_tokens = min(room, self._fixed or room, limits.snapshots if limits.needs_snapshots else room)
        offers = self._best_offers(requests, most_tokens, plain_s)
        if not offers:
            return {}
        if limits.needs_snapshots:
            ranked = _rank_evenly(requests, offers, room)
            counts: Iterable[int] = ((size - 1) * len(requests) for size in _STEP_SIZES)
        else:
            ranked = _rank(offers)[:room]
            counts = (size - len(requests) for size in _STEP_SIZES if size > len(requests))
        if plain_s and not self._fixed:
            ranked = ranked[: self._best_count(shape, plain_s, ranked, offers, counts, limits.snapshots)]
        drafts: dict[Request, Sequence[int]] = {}
        for proposer, own_counts in _by_proposer(ranked, offers).items():
            drafts |= proposer.draft(own_counts)
        return drafts

    def extend(self, request: Request, room: int, steps_in_flight: int) -> Sequence[int]:
        guessed = len(request.guesses)
        room = min(room, self._outputs)
        if not self._chain or self._chain[0] is not request or room <= 0:
            return ()
        _, proposer = self._chain
        chances = proposer.chances(request, min(request.draft_room, guessed + _CHAIN_TOKENS))
        if len(chances) <= guessed or (chances[guessed] < _HOPELESS_CHANCE and not self._fixed):
            return ()
        chain = self._best_chain(request, _Offer(proposer, chances), room)
        if steps_in_flight >= chain.depth:
            return ()
        count = min(len(chances), guessed + min(room, chain.step_tokens))
        draft = proposer.draft({request: count}).get(request, ())
        return draft[guessed:] if list(draft[:guessed]) == request.guesses else ()

    def observe(self, step: ScheduledStep, seconds: float) -> None:
        """Learns what a step cost."""
        if step.has_prompt:
            self._costs.interrupt()
        elif self._proposers:
            shape = BatchShape.of([span.start + 1 for span in step.batch])
            self._costs.observe(shape, step.cells - shape.streams, seconds)

    def _start_chain(self, request: Request, room: int) -> Sequence[int] | None:
        """Returns the guesses that go with a lone request's last token, and notes whose guesses are to follow.

        It returns None if the best proposer can't chain.
        """
        offer = self._best_offers([request], _CHAIN_TOKENS, self._pipeline.decode_timing(1).latency_s).get(request)
        if not offer:
            return ()
        if not offer.proposer.can_chain:
            return None
        self._chain = (request, offer.proposer)
        count = min(room, len(offer.chances), self._best_chain(request, offer, room + 1).step_tokens - 1)
        return offer.proposer.draft({request: count}).get(request, ()) if count else ()

    def _best_chain(self, request: Request, offer: _Offer, most_tokens: int) -> Chain:
        most_tokens = min(most_tokens, len(offer.chances) + 1)
        sizes = [self._fixed + 1] if self._fixed else [size for size in (1, *_STEP_SIZES) if size <= most_tokens]
        return best_chain(
            offer.chances, sizes, self._pipeline.decode_timing, lambda count: offer.proposer.seconds({request: count})
        )

    def _best_offers(self, requests: Sequence[Request], most_tokens: int, plain_s: float | None) -> _Offers:
        """Picks a proposer for each request that any can draft for."""
        best: dict[Request, _Offer] = {}
        for request in requests:
            most = min(most_tokens, request.draft_room)
            for proposer in self._proposers:
                if chances := proposer.chances(request, most):
                    offer = _Offer(proposer, chances)
                    rival = best.get(request)
                    if not rival or _speedup(request, offer, plain_s) > _speedup(request, rival, plain_s):
                        best[request] = offer
        return best

    def _best_count(
        self, shape: BatchShape, plain_s: float, ranked: _Ranked, offers: _Offers, counts: Iterable[int], snapshots: int
    ) -> int:
        """Returns the best of these ascending counts of the ranked tokens to draft, or 0.

        Times are in plain steps, and rates in tokens for each.
        """
        costs = self._costs
        best_rate = LEAST_GAIN * shape.streams
        best_count = 0
        for count in counts:
            if count > len(ranked):
                break
            accepted = sum([chance for chance, _ in ranked[:count]])
            tokens = shape.streams + accepted
            steps = 1 + costs.extra(shape, count)
            if count != costs.last_draft_tokens:
                steps += max(costs.after_draft_extra, _CHANGE_EXTRA if costs.last_draft_tokens else 0)
            if self._recomputes and count > snapshots * shape.streams:
                miss_chance = 1 - ranked[count - 1][0]
                steps += miss_chance * costs.extra(shape, max(1, round(accepted)))
            if tokens / steps <= best_rate:  # it loses even if drafting is free
                continue
            by_proposer = _by_proposer(ranked[:count], offers)
            steps += sum(proposer.seconds(own) for proposer, own in by_proposer.items()) / plain_s
            if tokens / steps >= best_rate:
                best_rate = tokens / steps
                best_count = count
        return best_count


def _speedup(request: Request, offer: _Offer, plain_s: float | None) -> float:
    """Estimates what a short draft from this offer gains, as if verifying it were free."""
    chances = offer.chances[:_COMPARED_TOKENS]
    drafting_steps = offer.proposer.seconds({request: len(chances)}) / plain_s if plain_s else 0
    return (1 + sum(chances)) / (1 + drafting_steps)


def _rank(offers: _Offers) -> _Ranked:
    """Sorts the draft tokens by chance. Chances fall along a draft, so a cut of the list leaves a prefix of each."""
    tokens = []
    for request, offer in offers.items():
        for chance in offer.chances:
            tokens.append((chance, request))
    return sorted(tokens, key=lambda token: -token[0])


def _rank_evenly(requests: Sequence[Request], offers: _Offers, room: int) -> _Ranked:
    """Lists each request's first draft token, then each one's second, and so on for as long as all have one."""
    if len(offers) < len(requests):
        return []
    length = min(room // len(requests), *(len(offer.chances) for offer in offers.values()))
    return [(offer.chances[index], request) for index in range(length) for request, offer in offers.items()]


def _by_proposer(ranked: _Ranked, offers: _Offers) -> Mapping[Proposer, Mapping[Request, int]]:
    """Counts, for each proposer, the tokens that it is to draft for each request."""
    counts: dict[Proposer, collections.Counter[Request]] = collections.defaultdict(collections.Counter)
    for _, request in ranked:
        counts[offers[request].proposer][request] += 1
    return counts

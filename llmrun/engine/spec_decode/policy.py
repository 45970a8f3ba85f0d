"""Decides how many draft tokens each request gets in a step: as many as make the most tokens a second, or none."""

import collections
from collections.abc import Collection, Mapping, Sequence

from llmrun.engine.request import Request
from llmrun.engine.spec_decode.cost_model import BatchShape, StepCostModel
from llmrun.engine.spec_decode.proposer import Proposer

# Of a step with drafts. Kernels like these, few sizes are soon measured, and each new one costs a worker round trips.
_STEP_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LEAST_GAIN = 1.03  # for what the estimates miss

Offers = dict[Request, tuple[Proposer, list[float]]]


class SpeculationPolicy:
    def __init__(self, drafters: Sequence[Proposer], outputs: int, fixed: int | None, recomputes: bool) -> None:
        """A step has at most `outputs` rows of logits. A model that `recomputes` can only undo a draft as a whole."""
        self._drafters, self._outputs, self._fixed, self._recomputes = drafters, outputs, fixed, recomputes
        self._costs = StepCostModel()
        self._crowd: BatchShape | None = None  # of the step that is under way, if it has only streams

    def follow(self, running: Collection[Request]) -> None:
        for drafter in self._drafters:
            drafter.follow(running)

    def flush(self) -> None:
        for drafter in self._drafters:
            drafter.flush()

    def propose(self, requests: Sequence[Request], room: int) -> dict[Request, Sequence[int]]:
        """For a step of one token from each, which has room for that many more."""
        if not self._drafters:
            return {}
        self._crowd = crowd = BatchShape.of([len(each.tokens) for each in requests])
        room, plain_s = min(room, self._outputs - len(requests)), self._costs.plain_s(crowd)
        if room <= 0 or not (plain_s or self._fixed):
            return {}
        offers: Offers = {}
        for request in requests:
            most = min(room, request.room, self._fixed or room)
            if found := [(each, chances) for each in self._drafters if (chances := each.chances(request, most))]:
                offers[request] = (
                    max(found, key=lambda offer: _worth(request, offer, plain_s)) if found[1:] else found[0]
                )
        if not offers:
            return {}
        # A request's chances only fall, so any start of this list is a start of each one's draft.
        ranked = [(chance, request) for request, (_, chances) in offers.items() for chance in chances]
        ranked = sorted(ranked, key=lambda each: -each[0])[:room]
        count = len(ranked) if self._fixed or not plain_s else self._best_count(crowd, plain_s, ranked, offers)
        drafts: dict[Request, Sequence[int]] = {}
        for drafter, counts in _by_drafter(ranked[:count], offers).items():
            drafts |= drafter.draft(counts)
        return drafts

    def observe(self, draft_tokens: int, seconds: float) -> None:
        """Every step."""
        crowd, self._crowd = self._crowd, None
        if crowd:
            self._costs.observe(crowd, draft_tokens, seconds)
        else:
            self._costs.interrupt()

    def _best_count(
        self, crowd: BatchShape, plain_s: float, ranked: list[tuple[float, Request]], offers: Offers
    ) -> int:
        costs, streams = self._costs, crowd.streams
        best_rate, best_count = _LEAST_GAIN * streams, 0
        for count in (size - streams for size in _STEP_SIZES if 0 < size - streams <= len(ranked)):
            accepted = sum(chance for chance, _ in ranked[:count])
            steps = 1 + costs.extra(crowd, count) + costs.return_extra
            if self._recomputes:
                steps += (1 - ranked[count - 1][0]) * costs.extra(crowd, max(1, round(accepted)))
            if (streams + accepted) / steps > best_rate:
                steps += sum(each.seconds(part) for each, part in _by_drafter(ranked[:count], offers).items()) / plain_s
                best_rate, best_count = max((best_rate, best_count), ((streams + accepted) / steps, count))
        return best_count


def _worth(request: Request, offer: tuple[Proposer, list[float]], plain_s: float | None) -> float:
    """Of a short draft, as if checking it were free."""
    drafter, chances = offer[0], offer[1][:4]
    return (1 + sum(chances)) / (1 + (drafter.seconds({request: len(chances)}) / plain_s if plain_s else 0))


def _by_drafter(ranked: list[tuple[float, Request]], offers: Offers) -> Mapping[Proposer, Mapping[Request, int]]:
    counts: dict[Proposer, collections.Counter[Request]] = collections.defaultdict(collections.Counter)
    for _, request in ranked:
        counts[offers[request][0]][request] += 1
    return counts

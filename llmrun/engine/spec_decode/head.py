"""Drafts with the model's own head, which draws with the request's noise as a draft model does."""

import functools
import time
from collections.abc import Mapping, Sequence

from llmrun.engine.kv.keys import common_prefix, token_keys
from llmrun.engine.kv.slot import Slot
from llmrun.engine.request import Request
from llmrun.engine.spec_decode.estimates import FIRST_RATE, AcceptanceRate, TypicalTime
from llmrun.engine.spec_decode.head_cache import HeadCache
from llmrun.engine.spec_decode.head_steps import DraftOrder
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.errors import Error
from llmrun.types.logits import Logits


class HeadProposer(Proposer):
    """Keeps an acceptance rate for each place in a draft, since a head is trained for the first few."""

    can_chain = False  # it needs the hidden rows of the step in flight

    def __init__(self, cache: HeadCache, most_tokens: int) -> None:
        self._cache = cache
        self._rates = [AcceptanceRate() for _ in range(most_tokens)]
        self._chances: list[float] = []
        self._step_time = TypicalTime()
        self._running: Mapping[Request, Slot] = {}
        self._drafts: dict[Request, tuple[int, list[int]]] = {}  # not yet verified, after that many tokens

    def chances(self, request: Request, most: int) -> list[float]:
        is_current = self._cache.is_current(self._running[request].sequence, len(request.tokens) - 1)
        return self._chances[:most] if is_current else []

    def seconds(self, counts: Mapping[Request, int]) -> float:
        return self._cache.steps_for(max(counts.values())) * self._step_time.seconds

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        orders = [
            DraftOrder(self._running[request].sequence, request.tokens[-1], count, functools.partial(_guess, request))
            for request, count in counts.items()
        ]
        started = time.perf_counter()
        drafts = dict(zip(counts, self._cache.draft(orders), strict=True))
        self._step_time.add((time.perf_counter() - started) / self._cache.steps_for(max(counts.values())))
        self._drafts |= {request: (len(request.tokens), draft) for request, draft in drafts.items()}
        return drafts

    def update(self, running: Mapping[Request, Slot]) -> None:
        self._running = running
        self._step_time.fade()
        for request, (length, draft) in list(self._drafts.items()):
            if len(request.tokens) > length or request not in running:
                del self._drafts[request]
                self._learn(draft, request.tokens[length:])
        self._chances = []
        chance = 1.0
        rate = FIRST_RATE
        for counted in self._rates:
            counted.fade()
            rate = counted.estimate(prior=rate)
            chance *= rate
            self._chances.append(chance)

    def flush(self) -> None:
        self._drafts = {}

    def _learn(self, draft: list[int], drawn: list[int]) -> None:
        accepted = common_prefix(token_keys(draft), token_keys(drawn))
        for index in range(min(accepted + 1, len(draft), len(drawn))):
            self._rates[index].verified += 1
            if index < accepted:
                self._rates[index].accepted += 1


def _guess(request: Request, logits: Logits, ahead: int) -> int | None:
    try:
        return request.guess(logits, ahead)
    except Error:  # the head's logits are not finite, which needn't fail the request
        return None

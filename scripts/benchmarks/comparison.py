"""Compares two servers in paired laps.

A machine's speed drifts, so only the ratio of two laps that ran one after the other is trusted.
"""

import functools
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.servers import Server
from benchmarks.workloads import PENALTIES, WORKLOADS

T = TypeVar("T")
LapPair = tuple[Callable[[], Lap], Callable[[], Lap]]  # functions that run our lap and theirs


@dataclass(frozen=True)
class Comparison:
    """Holds the laps of two sides. Laps at the same index ran one after the other, on the same prompts."""

    name: str
    ours: list[Lap]
    theirs: list[Lap]

    @property
    def ratios(self) -> list[float]:
        """Returns our speed over theirs for each pair of laps. Above 1, ours is faster."""
        return [ours.tokens_per_s / theirs.tokens_per_s for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def first_token_ratios(self) -> list[float]:
        """Returns their time to the first token over ours for each pair of laps. Above 1, ours is faster."""
        return [theirs.first_token_s / ours.first_token_s for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "ratio": self.ratio}


def compare(
    ours: Server, theirs: Server, workload: str, laps: int, rng: random.Random, *, penalties: bool
) -> Comparison:
    """Runs a workload on both servers, with new prompts for each pair of laps."""

    def next_pair() -> LapPair:
        bodies = WORKLOADS[workload].bodies(rng, functools.partial(count_tokens, ours.port), penalties=penalties)
        return lambda: run_lap(ours.port, bodies), lambda: run_lap(theirs.port, bodies)

    name = f"{workload}, penalties" if penalties else workload
    return _alternate(name, laps, next_pair)


def penalty_cost(server: Server, laps: int, rng: random.Random) -> Comparison:
    """Compares every penalty on with all off. The 2,000-token prompt is cached, so that only decoding is timed."""
    workload = replace(WORKLOADS["long"], output_tokens=24)
    (off,) = workload.bodies(rng, functools.partial(count_tokens, server.port), penalties=False)
    on = {**off, **PENALTIES, "repetition_penalty": 1.1}
    run_lap(server.port, [on])

    def next_pair() -> LapPair:
        seed = {"seed": rng.randrange(2**31)}
        return lambda: run_lap(server.port, [on | seed]), lambda: run_lap(server.port, [off | seed])

    return _alternate("penalties on / off", laps, next_pair)


def warm_up(server: Server) -> None:
    """Makes the server do what it does only once: page in the weights, compile the template and find DRY's breakers."""
    workload = replace(WORKLOADS["crowd"], clients=2, output_tokens=8)
    run_lap(server.port, workload.bodies(random.Random(0), len, penalties=True))


def running_order(sides: Iterable[T], lap: int) -> list[T]:
    """Returns the sides as given in even laps and reversed in odd ones, so that a drift in speed favours none."""
    order = list(sides)
    if lap % 2:
        order.reverse()
    return order


def run_in_turn(running: Mapping[str, Server], requests: Sequence[Sequence[dict[str, Any]]]) -> dict[str, list[Lap]]:
    """Sends each lap's requests to one server after another, and returns the laps by the server's name."""
    results: dict[str, list[Lap]] = {name: [] for name in running}
    for lap, bodies in enumerate(requests):
        for name in running_order(running, lap):
            results[name].append(run_lap(running[name].port, bodies))
    return results


def median_with_range(values: Sequence[float], digits: int = 2) -> str:
    """Returns one cell of a Markdown table, such as `1.02 (0.97-1.10)`."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def median_and_range(values: Sequence[float], digits: int = 2) -> str:
    """Returns two cells of a Markdown table, such as `1.02 | 0.97-1.10`."""
    return f"{statistics.median(values):.{digits}f} | {min(values):.{digits}f}-{max(values):.{digits}f}"


def _alternate(name: str, laps: int, next_pair: Callable[[], LapPair]) -> Comparison:
    result = Comparison(name, [], [])
    for lap in range(laps):
        run_ours, run_theirs = next_pair()
        for side, run in running_order([(result.ours, run_ours), (result.theirs, run_theirs)], lap):
            side.append(run())
    return result

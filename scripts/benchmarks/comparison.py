"""Paired measurements. The machine's speed drifts, so only the ratio within a pair of neighbouring laps is trusted."""

import functools
import random
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.servers import Server
from benchmarks.workloads import PENALTIES, WORKLOADS


@dataclass(frozen=True)
class Race:
    name: str
    ours: list[Lap]
    theirs: list[Lap]

    @property
    def ratios(self) -> list[float]:
        """Of speed: above 1, ours is faster."""
        return [a.tokens_per_s / b.tokens_per_s for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "ratio": self.ratio}


Runners = tuple[Callable[[], Lap], Callable[[], Lap]]


def against(ours: Server, theirs: Server, workload: str, penalties: bool, laps: int, rng: random.Random) -> Race:
    def pair() -> Runners:
        bodies = WORKLOADS[workload].bodies(rng, functools.partial(count_tokens, ours.port), penalties)
        return lambda: run_lap(ours.port, bodies), lambda: run_lap(theirs.port, bodies)

    return _alternate(workload + (", penalties" if penalties else ""), laps, pair)


def penalty_cost(server: Server, laps: int, rng: random.Random) -> Race:
    """Every penalty on against all off, behind one cached 2,000-token prompt, so that only decoding is timed."""
    workload = replace(WORKLOADS["long"], output_tokens=24)
    (off,) = workload.bodies(rng, functools.partial(count_tokens, server.port), penalties=False)
    on = {**off, **PENALTIES, "repetition_penalty": 1.1}
    run_lap(server.port, [on])

    def pair() -> Runners:
        seed = {"seed": rng.randrange(2**31)}
        return lambda: run_lap(server.port, [on | seed]), lambda: run_lap(server.port, [off | seed])

    return _alternate("penalties on / off", laps, pair)


def warm_up(server: Server) -> None:
    """Pays for what happens once: paging in, compiling the template, finding DRY's breakers."""
    run_lap(server.port, replace(WORKLOADS["crowd"], clients=2, output_tokens=8).bodies(random.Random(0), len, True))


def _alternate(name: str, laps: int, pair: Callable[[], Runners]) -> Race:
    race = Race(name, [], [])
    for lap in range(laps):
        turns = list(zip((race.ours, race.theirs), pair(), strict=True))
        for results, run in reversed(turns) if lap % 2 else turns:
            results.append(run())
    return race

"""Measures the first token of a long prompt after a restart, over the same prompt's when it was new."""

import functools
import random
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.comparison import median_with_range
from benchmarks.machines import home_at
from benchmarks.workloads import WORKLOADS

_WORKLOAD = replace(WORKLOADS["long"], output_tokens=4)


def measure_restart(model: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns the laps. Each server is told to stop as soon as it has answered."""
    cold: list[Lap] = []
    restarted: list[Lap] = []
    with tempfile.TemporaryDirectory() as home, home_at(Path(home)):
        for _ in range(laps):
            bodies: list[dict[str, Any]] = []
            for own in (cold, restarted):
                with servers.llmrun(model, ["--disk-cache", "10G"]) as server:
                    count = functools.partial(count_tokens, server.port)
                    bodies = bodies or _WORKLOAD.bodies(rng, count, penalties=False)
                    own.append(run_lap(server.port, bodies))
                    server.process.terminate()
                    server.process.wait()
    shares = [after.first_token_s / before.first_token_s for before, after in zip(cold, restarted, strict=True)]
    times = (median_with_range([lap.first_token_s for lap in own]) for own in (cold, restarted))
    print("\n| Model | Cold, s | After a restart, s | Over cold |\n|---|---|---|---|")
    print(f"| {model.name} | {' | '.join(times)} | {median_with_range(shares, 3)} |", flush=True)
    return {"cold": [asdict(lap) for lap in cold], "restarted": [asdict(lap) for lap in restarted]}

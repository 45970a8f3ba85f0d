"""Compares llmrun on an archive with llmrun on its own native build, lap by lap on the same requests."""

import functools
import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from benchmarks.client import count_tokens, run_lap
from benchmarks.workloads import WORKLOADS

from llmrun.store.fetch import fetch_model

_MODEL = "smollm2:360m"
_TITLES = {"chat": "Prose", "crowd": "Eight users", "long": "A prompt of 2,000 tokens"}
# Where its buffers happen to lie gives each process a speed of its own, so both start anew after this many laps.
_LAPS_PER_START = {"chat": 8, "crowd": 2, "long": 2}


def ratios(archives_python: Path, starts: int, rng: random.Random) -> dict[str, list[float]]:
    """Returns the archive's speed over the native build's, for each lap of each workload."""
    found: dict[str, list[float]] = {title: [] for title in _TITLES.values()}
    for _ in range(starts):
        for title, ratio in _laps_of_one_start(archives_python, rng):
            found[title].append(ratio)
    return found


def _laps_of_one_start(archives_python: Path, rng: random.Random) -> Iterator[tuple[str, float]]:
    model = fetch_model(_MODEL)
    with servers.llmrun(model, ()) as native, servers.llmrun(model, (), python=archives_python) as archive:
        count = functools.partial(count_tokens, native.port)
        for server in (native, archive):
            run_lap(server.port, WORKLOADS["prompt"].bodies(rng, count, penalties=False))  # to warm up
        for name, title in _TITLES.items():
            for lap in range(_LAPS_PER_START[name]):
                bodies = WORKLOADS[name].bodies(rng, count, penalties=False)
                order = (native, archive) if lap % 2 else (archive, native)
                seconds = {server.port: run_lap(server.port, bodies).seconds for server in order}
                yield title, seconds[native.port] / seconds[archive.port]

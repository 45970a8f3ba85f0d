"""Measures what a draft model gains on prose, at adaptive and fixed draft lengths, against no speculation."""

import contextlib
import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.client import Lap, run_lap
from benchmarks.comparison import median_and_range, running_order, warm_up
from benchmarks.emulated_link import Link
from benchmarks.workers import layers_in_halves, workers
from benchmarks.workloads import WORKLOADS
from llmrun.store.fetch import fetch_model

_SLOW_LINK = Link(round_trip_ms=20, megabits_per_s=1000)
_PLACEMENTS = {"local": [], "two workers at 20 ms": [_SLOW_LINK, _SLOW_LINK]}
_WORKLOAD = replace(WORKLOADS["chat"], output_tokens=48)


def measure_draft_model(laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns the laps by the target's placement and the mode of drafting."""
    target = fetch_model("smollm2:1.7b")
    draft_flags = ["-md", str(fetch_model("smollm2:135m"))]
    modes = {"adaptive": draft_flags, "off": ["--spec", "off"], "K = 7": [*draft_flags, "--draft-tokens", "7"]}
    print("\n1.7B with 135M as draft\n")
    print("| Target | Drafts | Per token, ms | Speed over off | Range |\n|---|---|---|---|---|")
    results = {}
    for placement, links in _PLACEMENTS.items():
        by_mode: dict[str, list[Lap]] = {mode: [] for mode in modes}
        for lap in range(laps):
            bodies = _WORKLOAD.bodies(rng, len, penalties=False)
            # Identical processes differ by a few percent. New ones in every lap keep that out of the median.
            with contextlib.ExitStack() as stack:
                ports = {mode: _start_server(target, links, modes[mode], stack) for mode in running_order(modes, lap)}
                for mode, port in ports.items():
                    by_mode[mode].append(run_lap(port, bodies))
        for mode, own in by_mode.items():
            ratios = [off.per_token_s / on.per_token_s for on, off in zip(own, by_mode["off"], strict=True)]
            per_token_ms = 1000 * statistics.median(lap.per_token_s for lap in own)
            print(f"| {placement} | {mode} | {per_token_ms:.0f} | {median_and_range(ratios)} |", flush=True)
        results[placement] = {mode: [asdict(lap) for lap in own] for mode, own in by_mode.items()}
    return results


def _start_server(model: Path, links: Sequence[Link], mode_flags: Sequence[str], stack: contextlib.ExitStack) -> int:
    """Starts and warms up a server, with a worker behind each link, until `stack` closes. Returns its port."""
    flags = ["-c", "2048"]
    if links:
        addresses = stack.enter_context(workers(links))
        flags += ["--rpc", ",".join(addresses), *layers_in_halves(model, addresses)]
    server = stack.enter_context(servers.llmrun(model, [*flags, *mode_flags]))
    warm_up(server)
    return server.port

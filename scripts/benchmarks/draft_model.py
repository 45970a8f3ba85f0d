"""Races llmrun against itself on prose: with no drafts, and with a draft model at adaptive and fixed lengths."""

import contextlib
import random
import statistics
from dataclasses import asdict, replace
from typing import Any

from benchmarks import comparison, servers
from benchmarks.client import Lap, run_lap
from benchmarks.contests import in_halves
from benchmarks.emulated_link import Link
from benchmarks.workers import workers
from benchmarks.workloads import WORKLOADS
from llmrun.store.fetch import fetch_model

_PLACES = {"local": [], "two workers at 20 ms": [Link(20, 1000)] * 2}


def race_drafts(laps: int, rng: random.Random) -> dict[str, Any]:
    target, draft = fetch_model("smollm2:1.7b"), ["-md", str(fetch_model("smollm2:135m"))]
    modes = {"adaptive": draft, "off": ["--spec", "off"], "K = 7": [*draft, "--draft-tokens", "7"]}
    print(
        "\n1.7B with 135M as draft\n\n| Target | Drafts | Per token, ms | Speed over off | Range |\n" + "|---" * 5 + "|"
    )
    results = {}
    for place, links in _PLACES.items():
        by_mode: dict[str, list[Lap]] = {mode: [] for mode in modes}
        for lap in range(laps):
            bodies = replace(WORKLOADS["chat"], output_tokens=48).bodies(rng, len, penalties=False)
            # New processes in every lap, or the few percent by which two alike differ would stand in every ratio.
            with contextlib.ExitStack() as stack:
                ports = {}
                for mode, flags in reversed(modes.items()) if lap % 2 else modes.items():
                    rpc = ["--rpc", ",".join(stack.enter_context(workers(links)))] if links else []
                    flags = ["-c", "2048", *in_halves(target, rpc), *flags]
                    comparison.warm_up(server := stack.enter_context(servers.llmrun(target, flags)))
                    ports[mode] = server.port
                for mode, port in ports.items():
                    by_mode[mode].append(run_lap(port, bodies))
        for mode, own in by_mode.items():
            ratios = [b.per_token_s / a.per_token_s for a, b in zip(own, by_mode["off"], strict=True)]
            per_token_ms, spread = (
                1000 * statistics.median(lap.per_token_s for lap in own),
                f"{min(ratios):.2f}-{max(ratios):.2f}",
            )
            print(f"| {place} | {mode} | {per_token_ms:.0f} | {statistics.median(ratios):.2f} | {spread} |", flush=True)
        results[place] = {mode: list(map(asdict, own)) for mode, own in by_mode.items()}
    return results

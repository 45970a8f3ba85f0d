"""Compares llmrun with llama-server on this machine's own devices, when both have the same flags."""

import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import comparison, servers
from benchmarks.comparison import Comparison
from llmrun.store.fetch import fetch_model

_PENALTY_COST = "penalty-cost"
LOCAL_WORKLOADS = ("chat", "crowd", "long", _PENALTY_COST)
_PENALTY_LAPS_PER_LAP = 8  # an effect of 1% takes many laps to see


def compare_with_equal_flags(
    model: str,
    programs: Path,
    flags: Sequence[str],
    workloads: Sequence[str],
    penalty_modes: Sequence[bool],
    laps: int,
    rng: random.Random,
) -> dict[str, Any]:
    """Prints a row for each workload with penalties off or on, and returns the laps and each server's memory."""
    path = fetch_model(model)
    print(f"\n{model}: llmrun / llama-server\n")
    print("| Workload | Speed ratio | Range | Tokens/s | First token, ms | Per token, ms |\n|---|---|---|---|---|---|")
    done: list[Comparison] = []

    def record(result: Comparison) -> None:
        done.append(result)
        _print_row(result)

    with servers.llmrun(path, flags) as ours, servers.llama_server(programs, path, flags) as theirs:
        for server in (ours, theirs):
            comparison.warm_up(server)
        for workload in workloads:
            if workload == _PENALTY_COST:
                record(comparison.penalty_cost(ours, laps * _PENALTY_LAPS_PER_LAP, rng))
                continue
            for penalties in penalty_modes:
                record(comparison.compare(ours, theirs, workload, laps, rng, penalties=penalties))
        memory_bytes = {server.name: server.memory_bytes() for server in (ours, theirs)}
    print("\nResident memory: " + ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in memory_bytes.items()))
    return {"races": [each.to_dict() for each in done], "memory_bytes": memory_bytes}


def _print_row(result: Comparison) -> None:
    def medians(field: str, *, scale: float, digits: int) -> str:
        ours = scale * statistics.median(getattr(lap, field) for lap in result.ours)
        theirs = scale * statistics.median(getattr(lap, field) for lap in result.theirs)
        return f"{ours:.{digits}f} / {theirs:.{digits}f}"

    cells = (
        result.name,
        f"{result.ratio:.3f}",
        f"{min(result.ratios):.2f}-{max(result.ratios):.2f}",
        medians("tokens_per_s", scale=1, digits=1),
        medians("first_token_s", scale=1000, digits=0),
        medians("per_token_s", scale=1000, digits=2),
    )
    print(f"| {' | '.join(cells)} |", flush=True)

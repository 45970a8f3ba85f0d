"""Measures what a paired worker's tunnel costs a token, and what its weight cache saves a load, against plain RPC."""

import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import llmrun
from benchmarks.comparison import median_and_range, running_order
from benchmarks.machines import Machine, machine, own_home
from benchmarks.workers import halves
from benchmarks.workloads import WORKLOADS

_REPLIES_PER_LAP = 6
_REPLY_TOKENS = 32


@dataclass(frozen=True)
class _Load:
    model: llmrun.Model
    megabytes: float  # that crossed the links
    seconds: float


def measure_tunnel(model: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns each lap's figures."""
    rows = [_run_lap(model, rng, lap) for lap in range(laps)]
    print("\nTwo workers at 1 ms, each with half of the blocks\n\n| | Median | Range |\n|---|---|---|")
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"| {name} | {median_and_range(values, digits=3)} |", flush=True)
    return {"laps": rows}


def _run_lap(model: Path, rng: random.Random, lap: int) -> dict[str, float]:
    """Measures on new workers, since two identical processes differ in speed by a few percent."""
    with own_home(), contextlib.ExitStack() as stack:
        plain_machines = [stack.enter_context(machine(None)) for _ in range(2)]
        paired_machines = [stack.enter_context(machine(name)) for name in ("a", "b")]
        first = _load(model, paired_machines, stack, rpc=[])
        first.model.close()
        second = _load(model, paired_machines, stack, rpc=[])
        plain = _load(model, plain_machines, stack, rpc=[each.name for each in plain_machines])

        workload = replace(WORKLOADS["chat"], output_tokens=_REPLY_TOKENS)
        ratios = []
        for index in range(_REPLIES_PER_LAP):
            (body,) = workload.bodies(rng, len, penalties=False)
            speeds = {}
            for loaded in running_order((plain.model, second.model), lap + index):
                reply = loaded.chat(body["messages"], max_tokens=_REPLY_TOKENS, ignore_eos=True)
                speeds[loaded] = reply.timings.decode_tokens_per_s
            ratios.append(speeds[second.model] / speeds[plain.model])
    return {
        "Decode speed, tunnel / plain": statistics.median(ratios),
        "First load, MB": first.megabytes,
        "Second load, MB": second.megabytes,
        "First load, s": first.seconds,
        "Second load, s": second.seconds,
        "Plain load, s": plain.seconds,
    }


def _load(model: Path, machines: Sequence[Machine], stack: contextlib.ExitStack, *, rpc: list[str]) -> _Load:
    """Loads the model in halves on the two machines, until `stack` closes."""
    layers = halves(model, [each.name for each in machines])
    before_bytes = sum(each.cable.carried_bytes for each in machines)
    started = time.perf_counter()
    loaded = stack.enter_context(llmrun.load(model, rpc=rpc, layers=layers, context=2048, spec="off"))
    carried_bytes = sum(each.cable.carried_bytes for each in machines) - before_bytes
    return _Load(loaded, megabytes=carried_bytes / 1e6, seconds=time.perf_counter() - started)

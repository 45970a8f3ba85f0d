"""Measures paired workers: what their tunnel costs a token, and what their weight cache and own files save a load."""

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
from benchmarks.workers import NEAR, halves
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
    return _report("Paired workers", [_run_lap(model, rng, lap) for lap in range(laps)])


def measure_own_files(model: Path, laps: int) -> dict[str, Any]:
    """Prints what is sent to new paired workers that have the model's file, and returns each lap's figures."""
    return _report("Paired workers that have the model's file", [_load_from_own_files(model) for _ in range(laps)])


def _report(title: str, rows: list[dict[str, float]]) -> dict[str, Any]:
    print(f"\n{title}: two, each with half of the blocks, on emulated links ({NEAR})\n")
    print("| | Median | Range |\n|---|---|---|")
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


def _load_from_own_files(model: Path) -> dict[str, float]:
    """Plans and then loads, so that the planner's first speed test is counted apart from the load."""
    with own_home(), contextlib.ExitStack() as stack:
        machines = [stack.enter_context(machine(name, stored_model=model)) for name in ("a", "b")]
        paired_bytes = _sent_bytes(machines)
        llmrun.plan(model, **_options(model, machines))
        test_bytes = _sent_bytes(machines) - paired_bytes
        load = _load(model, machines, stack, rpc=[])
        load_bytes = _sent_bytes(machines) - paired_bytes - test_bytes
        names = {each.name for each in machines}
        weights_bytes = sum(each.weights_bytes for each in load.model.load().devices if each.name in names)
    return {
        "Weights on the workers, MB": weights_bytes / 1e6,
        "Sent for the first speed test, MB": test_bytes / 1e6,
        "Sent for the first speed test, % of the weights": 100 * test_bytes / weights_bytes,
        "Sent for the load, MB": load_bytes / 1e6,
        "Sent for the load, % of the weights": 100 * load_bytes / weights_bytes,
        "Load, s": load.seconds,
    }


def _sent_bytes(machines: Sequence[Machine]) -> int:
    return sum(each.cable.sent_bytes for each in machines)


def _options(model: Path, machines: Sequence[Machine]) -> dict[str, Any]:
    return {"layers": halves(model, [each.name for each in machines]), "context": 2048, "spec": "off"}


def _load(model: Path, machines: Sequence[Machine], stack: contextlib.ExitStack, *, rpc: list[str]) -> _Load:
    """Loads the model in halves on the two machines, until `stack` closes."""
    before_bytes = sum(each.cable.carried_bytes for each in machines)
    started = time.perf_counter()
    loaded = stack.enter_context(llmrun.load(model, rpc=rpc, **_options(model, machines)))
    carried_bytes = sum(each.cable.carried_bytes for each in machines) - before_bytes
    return _Load(loaded, megabytes=carried_bytes / 1e6, seconds=time.perf_counter() - started)

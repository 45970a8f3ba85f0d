"""What the tunnel costs a token, and what its cache saves a load, against plain RPC over the same link."""

import contextlib
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import llmrun
from benchmarks.machines import machine, own_home
from benchmarks.workloads import WORKLOADS
from llmrun.store.gguf_header import read_header

_REPLIES_PER_LAP = 6


def race_tunnel(model: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Each lap has new workers, since two alike differ by some percent."""
    rows = [_lap(model, rng, paired_first=bool(lap % 2)) for lap in range(laps)]
    print("\nTwo workers at 1 ms, each with half of the blocks\n\n| | Median | Range |\n|---|---|---|")
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"| {name} | {statistics.median(values):.3f} | {min(values):.3f}-{max(values):.3f} |", flush=True)
    return {"laps": rows}


def _lap(model: Path, rng: random.Random, paired_first: bool) -> dict[str, float]:
    blocks = read_header(model).of_architecture("block_count")
    with own_home(), contextlib.ExitStack() as stack:
        plain, paired = ([stack.enter_context(machine(each)) for each in names] for names in ([None] * 2, "ab"))

        def load(is_paired: bool) -> tuple[llmrun.Model, float, float]:
            machines = paired if is_paired else plain
            a, b = (each.name for each in machines)
            before, started = sum(each.cable.carried_bytes for each in machines), time.perf_counter()
            layers = {a: blocks // 2, b: blocks - blocks // 2}
            loaded = llmrun.load(model, rpc=[] if is_paired else [a, b], layers=layers, context=2048, spec="off")
            carried_bytes = sum(each.cable.carried_bytes for each in machines) - before
            return stack.enter_context(loaded), carried_bytes / 1e6, time.perf_counter() - started

        first, cold_mb, cold_s = load(True)
        first.close()
        (ours, warm_mb, warm_s), (theirs, _, plain_s) = load(True), load(False)
        ratios = []
        for reply in range(_REPLIES_PER_LAP):
            (body,) = replace(WORKLOADS["chat"], output_tokens=32).bodies(rng, len, penalties=False)
            speeds = {
                each: each.chat(body["messages"], max_tokens=32, ignore_eos=True).timings.decode_tokens_per_s
                for each in ((ours, theirs) if paired_first ^ reply % 2 else (theirs, ours))
            }
            ratios.append(speeds[ours] / speeds[theirs])
    return {
        "Decode speed, tunnel / plain": statistics.median(ratios),
        "First load, MB": cold_mb,
        "Second load, MB": warm_mb,
        "First load, s": cold_s,
        "Second load, s": warm_s,
        "Plain load, s": plain_s,
    }

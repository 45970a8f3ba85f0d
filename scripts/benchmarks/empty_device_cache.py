"""What `empty_device_cache` gives back to the system, and what the next request then costs."""

import random
import time
from pathlib import Path
from typing import Any

import psutil

import llmrun
from benchmarks.emulated_link import Link
from benchmarks.workers import NEAR, WIFI, workers
from benchmarks.workloads import document

_CONTEXT, _PROMPT_TOKENS = 2048, 500
_PLACES: dict[str, list[Link]] = {"host": [], "near worker": [NEAR], "Wi-Fi worker": [WIFI]}


def measure_emptying(model: Path, rng: random.Random) -> dict[str, Any]:
    print("\nEmptying the device cache\n")
    print("| KV on | Pool | Fall in resident memory / KV | Emptying, s | Next request, s | Cold, s | Cached |")
    print("|---" * 7 + "|")
    results: dict[str, Any] = {}
    for place, links in _PLACES.items():
        with workers(links) as addresses:
            options: dict[str, Any] = {"rpc": addresses, "gpu_layers": -1} if addresses else {"devices": []}
            with llmrun.load(model, context=_CONTEXT, local=True, **options) as loaded:
                for pool, prompts in (("a quarter full", 1), ("full", 4)):
                    results[f"{place}, {pool}"] = row = _empty_after(loaded, prompts, rng)
                    print(f"| {place} | {pool} | {' | '.join(f'{each:.2f}' for each in row.values())} |", flush=True)
    return results


def _empty_after(model: llmrun.Model, prompts: int, rng: random.Random) -> dict[str, float]:
    for _ in range(prompts):
        prompt = document(_PROMPT_TOKENS, rng, lambda text: len(model.tokenize(text)))
        cold = model.complete(prompt, max_tokens=1)
    kv_bytes, before = sum(each.kv_bytes for each in model.memory().values()), _resident_bytes()
    started = time.perf_counter()
    model.empty_device_cache()
    emptied, after = time.perf_counter(), _resident_bytes()
    again = time.perf_counter()
    usage = model.complete(prompt, max_tokens=1).usage
    return {
        "fall": (before - after) / kv_bytes,
        "emptying_s": emptied - started,
        "next_request_s": time.perf_counter() - again,
        "cold_s": cold.timings.prefill_s,
        "cached": usage.cached_tokens / usage.prompt_tokens,
    }


def _resident_bytes() -> int:
    """Of the engine and the workers together, so that memory that only moves between them counts for nothing."""
    return sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))

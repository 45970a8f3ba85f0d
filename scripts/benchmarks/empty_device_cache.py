"""Measures how much memory `empty_device_cache` gives back to the system, and what the next request then costs."""

import random
import time
from pathlib import Path
from typing import Any

import psutil

import llmrun
from benchmarks.emulated_link import Link
from benchmarks.workers import NEAR, WIFI, workers
from benchmarks.workloads import document

_CONTEXT = 2048
_PROMPT_TOKENS = 500
_PROMPTS_BY_FILL = {"a quarter full": 1, "full": 4}
_PLACEMENTS: dict[str, list[Link]] = {"host": [], "near worker": [NEAR], "Wi-Fi worker": [WIFI]}


def measure_emptying(model: Path, rng: random.Random) -> dict[str, Any]:
    """Prints and returns a row for each place of the KV cache and each fill of the pool."""
    print("\nEmptying the device cache\n")
    print("| KV on | Pool | Fall in resident memory / KV | Emptying, s | Next request, s | Cold, s | Cached |")
    print("|---|---|---|---|---|---|---|")
    results: dict[str, Any] = {}
    for placement, links in _PLACEMENTS.items():
        with workers(links) as addresses:
            options: dict[str, Any] = {"rpc": addresses, "gpu_layers": -1} if addresses else {"devices": []}
            with llmrun.load(model, context=_CONTEXT, local=True, **options) as loaded:
                for fill, prompts in _PROMPTS_BY_FILL.items():
                    row = _fill_and_empty(loaded, prompts, rng)
                    results[f"{placement}, {fill}"] = row
                    cells = " | ".join(f"{value:.2f}" for value in row.values())
                    print(f"| {placement} | {fill} | {cells} |", flush=True)
    return results


def _fill_and_empty(model: llmrun.Model, prompts: int, rng: random.Random) -> dict[str, float]:
    """Computes that many new prompts, empties the cache, and sends the last prompt again."""
    for _ in range(prompts):
        prompt = document(_PROMPT_TOKENS, rng, lambda text: len(model.tokenize(text)))
        cold = model.complete(prompt, max_tokens=1)
    kv_bytes = sum(device.kv_bytes for device in model.memory().values())

    before_bytes = _resident_bytes()
    started = time.perf_counter()
    model.empty_device_cache()
    emptying_s = time.perf_counter() - started
    after_bytes = _resident_bytes()

    started = time.perf_counter()
    usage = model.complete(prompt, max_tokens=1).usage
    next_request_s = time.perf_counter() - started
    return {
        "fall": (before_bytes - after_bytes) / kv_bytes,
        "emptying_s": emptying_s,
        "next_request_s": next_request_s,
        "cold_s": cold.timings.prefill_s,
        "cached": usage.cached_tokens / usage.prompt_tokens,
    }


def _resident_bytes() -> int:
    """Returns the sum over the engine and the workers, so that memory that only moves between them doesn't count."""
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))

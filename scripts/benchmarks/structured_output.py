"""What a grammar costs: a token, the first request, and the streams that run while it is compiled."""

import itertools
import random
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import llmrun

_TOPICS = ("a harbour town", "a mountain railway", "an old library", "a street market", "a research station")
_TEXT = {"type": "string", "maxLength": 120}
_SIGHT = {"type": "object", "properties": {"name": _TEXT, "visitors": {"type": "integer"}, "about": _TEXT}}
_SCHEMA = {"type": "array", "minItems": 8, "items": _SIGHT | {"required": ["name", "visitors", "about"]}}
_TOOLS = [{"name": f"look_up_{index}", "parameters": _SIGHT} for index in range(2)]
_TOKENS = 48


def measure_structure(path: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    rows: dict[str, list[float]] = {}
    for spec in ("off", "auto"):
        with llmrun.load(path, context=4096, local=True, spec=spec) as model:
            if spec == "off":
                rows |= _stall(model)
            rows[f"Speed with a schema over without, --spec {spec}"] = [
                _ratio(model, rng, lap) for lap in range(8 * laps)
            ]
    print("\n| | Median | Middle half |\n|---|---|---|")
    for name, values in rows.items():
        low, high = sorted(values)[len(values) // 4], sorted(values)[3 * len(values) // 4]
        print(f"| {name} | {statistics.median(values):.3f} | {low:.3f}-{high:.3f} |", flush=True)
    return rows


def _ratio(model: llmrun.Model, rng: random.Random, lap: int) -> float:
    question = f"List the sights of {rng.choice(_TOPICS)} with {rng.randrange(100, 9000)} people, as JSON."
    options: list[dict[str, Any]] = [{"schema": _SCHEMA}, {"ignore_eos": True}]
    speeds = {}
    for index in (0, 1) if lap % 2 else (1, 0):
        model.flush_cache()
        speeds[index] = model.chat(question, max_tokens=_TOKENS, **options[index]).timings.decode_tokens_per_s
    return speeds[0] / speeds[1]


def _stall(model: llmrun.Model) -> dict[str, list[float]]:
    """The first grammar of a load is by far the slowest, since it indexes the vocabulary."""
    arrivals: list[float] = []
    with model.stream_completion("Once", ignore_eos=True) as stream:
        threading.Thread(target=lambda: arrivals.extend(time.perf_counter() for _ in stream.chunks())).start()
        time.sleep(3)
        started = time.perf_counter()
        with model.stream("Hello", tools=_TOOLS) as first:
            next(first.chunks())
        ended = time.perf_counter()
        time.sleep(2)
    gaps = [(later - earlier, earlier) for earlier, later in itertools.pairwise(arrivals[1:])]
    return {
        "The first grammar, s": [ended - started],
        "Another stream's longest gap before it, s": [max(gap for gap, at in gaps if at + gap < started)],
        "The same while it is compiled, s": [max(gap for gap, at in gaps if started < at + gap and at < ended - 0.1)],
    }

"""Measures what a grammar costs each token, the first request, and the streams that run while it is compiled."""

import itertools
import random
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import llmrun
from benchmarks.comparison import running_order

_TOPICS = ("a harbour town", "a mountain railway", "an old library", "a street market", "a research station")
_TEXT = {"type": "string", "maxLength": 120}
_SIGHT = {"type": "object", "properties": {"name": _TEXT, "visitors": {"type": "integer"}, "about": _TEXT}}
_SCHEMA = {"type": "array", "minItems": 8, "items": _SIGHT | {"required": ["name", "visitors", "about"]}}
_TOOLS = [{"name": f"look_up_{index}", "parameters": _SIGHT} for index in range(2)]
_REPLY_TOKENS = 48
_PAIRS_PER_LAP = 8
# The new request's prompt also delays the other stream. Gaps that begin this close to its first chunk are left out.
_PROMPT_MARGIN_S = 0.1


def measure_structured_output(path: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns the values behind each of its rows."""
    rows: dict[str, list[float]] = {}
    for spec in ("off", "auto"):
        with llmrun.load(path, context=4096, local=True, spec=spec) as model:
            if spec == "off":
                rows |= _time_first_grammar(model)
            ratios = [_speed_ratio(model, rng, lap) for lap in range(_PAIRS_PER_LAP * laps)]
            rows[f"Speed with a schema over without, --spec {spec}"] = ratios
    print("\n| | Median | Middle half |\n|---|---|---|")
    for name, values in rows.items():
        ordered = sorted(values)
        low = ordered[len(values) // 4]
        high = ordered[3 * len(values) // 4]
        print(f"| {name} | {statistics.median(values):.3f} | {low:.3f}-{high:.3f} |", flush=True)
    return rows


def _speed_ratio(model: llmrun.Model, rng: random.Random, lap: int) -> float:
    """Returns the decoding speed with a schema over that without, for one new question."""
    question = f"List the sights of {rng.choice(_TOPICS)} with {rng.randrange(100, 9000)} people, as JSON."
    modes: dict[str, dict[str, Any]] = {"free": {"ignore_eos": True}, "schema": {"schema": _SCHEMA}}
    speeds = {}
    for mode in running_order(modes, lap):
        model.flush_cache()
        speeds[mode] = model.chat(question, max_tokens=_REPLY_TOKENS, **modes[mode]).timings.decode_tokens_per_s
    return speeds["schema"] / speeds["free"]


def _time_first_grammar(model: llmrun.Model) -> dict[str, list[float]]:
    """Times a load's first grammar, which is by far the slowest since it indexes the vocabulary, beside a stream."""
    arrivals: list[float] = []
    with model.stream_completion("Once", ignore_eos=True) as stream:

        def note_arrivals() -> None:
            for _ in stream.chunks():
                arrivals.append(time.perf_counter())

        threading.Thread(target=note_arrivals).start()
        time.sleep(3)  # to see the stream's gaps without a grammar
        started = time.perf_counter()
        with model.stream("Hello", tools=_TOOLS) as first:
            next(first.chunks())
        ended = time.perf_counter()
        time.sleep(2)  # so that the last gap ends
    gaps = list(itertools.pairwise(arrivals[1:]))  # the first chunk is empty, and comes before the prompt is read
    before_s = [end - start for start, end in gaps if end < started]
    during_s = [end - start for start, end in gaps if started < end and start < ended - _PROMPT_MARGIN_S]
    return {
        "The first grammar, s": [ended - started],
        "Another stream's longest gap before it, s": [max(before_s)],
        "The same while it is compiled, s": [max(during_s)],
    }

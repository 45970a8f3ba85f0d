"""Measures how much a finished long conversation slows a new one, where attention passes over idle cells."""

import functools
import os
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import servers
from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.comparison import Comparison, median_and_range, running_order, warm_up
from benchmarks.workloads import body, document, message, question

_LONG_TOKENS = 4000
_REPLY_TOKENS = 96


def compare_after_long_chat(
    model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random
) -> dict[str, Any]:
    """In each lap a long conversation gets a turn, and then a new chat is timed. Row-list attention is off."""
    with (
        mock.patch.dict(os.environ, LLAMA_KV_ROWS_DISABLE="1"),
        servers.llmrun(model, flags) as fresh,  # it never sees the long conversation
        servers.llmrun(model, flags) as ours,
        servers.llama_server(programs, model, [*flags, "--kv-unified"], match_llmrun=False) as theirs,
    ):
        long_chat = [message("user", document(_LONG_TOKENS, rng, functools.partial(count_tokens, ours.port)))]
        runs: dict[servers.Server, list[Lap]] = {fresh: [], ours: [], theirs: []}  # ours runs next to both
        returns: dict[servers.Server, list[Lap]] = {ours: [], theirs: []}
        for server in runs:
            warm_up(server)
        for server in returns:
            run_lap(server.port, [body(long_chat, 2, rng)])
        for lap in range(laps):
            new_chat = body([message("user", question(rng, len))], _REPLY_TOKENS, rng)
            for server in running_order(runs, lap):
                runs[server].append(run_lap(server.port, [new_chat]))
            for server in running_order(returns, lap):
                returns[server].append(run_lap(server.port, [body(long_chat, 2, rng)]))
    results = [
        Comparison("a new chat, over llmrun with an empty cache", runs[ours], runs[fresh]),
        Comparison("a new chat, over llama-server", runs[ours], runs[theirs]),
        Comparison("the long one again, over llama-server", returns[ours], returns[theirs]),
    ]
    print("\nAfter a long conversation\n\n| Speed of | Ratio | Range | Seconds |\n|---|---|---|---|")
    for result in results:
        sides = (result.ours, result.theirs)
        seconds = " / ".join(f"{statistics.median(lap.seconds for lap in side):.2f}" for side in sides)
        print(f"| {result.name} | {median_and_range(result.ratios)} | {seconds} |", flush=True)
    return {result.name: result.to_dict() for result in results}

"""Compares llmrun's placement over two workers with llama-server's, and its predicted speeds with the measured ones."""

import contextlib
import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.client import read_plan
from benchmarks.comparison import Comparison, compare, median_and_range, warm_up
from benchmarks.emulated_link import Link
from benchmarks.workers import FAR, NEAR, WIFI, layers_in_halves, workers

_LAPS_PER_CLUSTER = 2  # after which the workers and the servers are replaced


@dataclass(frozen=True)
class Split:
    """Describes two workers, and how a model is divided between them."""

    links: tuple[Link, Link]
    in_halves: bool  # otherwise each server chooses for itself


SPLITS = {
    "near-far": Split((NEAR, FAR), in_halves=False),
    "halves": Split((WIFI, WIFI), in_halves=True),
}


def compare_placement(
    name: str, model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random
) -> dict[str, Any]:
    """Prints a table for the named split, and returns the laps, llmrun's plan in each lap, and the ratios."""
    split = SPLITS[name]
    chat = Comparison("chat", [], [])
    prompt = Comparison("prompt", [], [])
    plans = []
    for _ in range(math.ceil(laps / _LAPS_PER_CLUSTER)):
        with contextlib.ExitStack() as stack:
            ours, theirs = _start_servers(split, model, programs, flags, stack)
            for result in (chat, prompt):
                part = compare(ours, theirs, result.name, _LAPS_PER_CLUSTER, rng, penalties=False)
                result.ours.extend(part.ours)
                result.theirs.extend(part.theirs)
            plans += [read_plan(ours.port)] * _LAPS_PER_CLUSTER

    ratios = {
        "chat speed": chat.ratios,
        "first token of 512": prompt.first_token_ratios,
        "predicted / measured decoding": [
            plan["predicted"]["decode_tokens_per_s"] * lap.per_token_s
            for plan, lap in zip(plans, chat.ours, strict=True)
        ],
        "predicted / measured prefill": [
            plan["predicted"]["prefill_tokens_per_s"] * lap.first_token_s / lap.prompt_tokens
            for plan, lap in zip(plans, prompt.ours, strict=True)
        ],
    }
    print(f"\n{name} ({'; '.join(map(str, split.links))})\n\n| Ratio | Median | Range |\n|---|---|---|")
    for title, values in ratios.items():
        print(f"| {title} | {median_and_range(values)} |", flush=True)
    return {"races": [asdict(chat), asdict(prompt)], "plans": plans, "ratios": ratios}


def _start_servers(
    split: Split, model: Path, programs: Path, flags: Sequence[str], stack: contextlib.ExitStack
) -> tuple[servers.Server, servers.Server]:
    """Starts and warms up llmrun and llama-server, until `stack` closes."""
    # A plain worker takes one client, so each server gets a pair of its own.
    our_pair = stack.enter_context(workers(split.links))
    their_pair = stack.enter_context(workers(split.links))
    our_flags = [*flags, "--rpc", ",".join(our_pair)]
    their_flags = [*flags, "--rpc", ",".join(their_pair), "-ngl", "all"]
    if split.in_halves:
        our_flags += layers_in_halves(model, our_pair)
        their_flags += ["-ts", "1,1"]
    else:
        our_flags += ["-dev", ",".join(our_pair)]
    ours = stack.enter_context(servers.llmrun(model, our_flags))
    theirs = stack.enter_context(servers.llama_server(programs, model, their_flags))
    warm_up(ours)
    warm_up(theirs)
    return ours, theirs

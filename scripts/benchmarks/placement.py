"""Races llmrun's placement over two workers against llama-server's."""

import contextlib
import http.client
import json
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import comparison, servers
from benchmarks.emulated_link import Link
from benchmarks.workers import FAR, NEAR, WIFI, workers
from llmrun.store.gguf_header import read_header

_LAPS_PER_CLUSTER = 2


@dataclass(frozen=True)
class Split:
    links: tuple[Link, Link]
    ours: Callable[[str, str, int], list[str]]  # flags, from the workers and the number of blocks
    theirs: tuple[str, ...] = ()


SPLITS = {
    "near-far": Split((NEAR, FAR), lambda a, b, _: ["-dev", f"{a},{b}"]),
    "halves": Split((WIFI, WIFI), lambda a, b, n: ["--layers", f"{a}={n // 2},{b}={n - n // 2}"], ("-ts", "1,1")),
}


def race_split(
    name: str, model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random
) -> dict[str, Any]:
    split, blocks = SPLITS[name], read_header(model).of_architecture("block_count")
    chat, prompt, plans = comparison.Race("chat", [], []), comparison.Race("prompt", [], []), []
    for _ in range(-(-laps // _LAPS_PER_CLUSTER)):
        with contextlib.ExitStack() as stack:
            a, b, *others = stack.enter_context(workers(split.links * 2))  # a worker serves one client
            ours = stack.enter_context(servers.llmrun(model, [*flags, "--rpc", f"{a},{b}", *split.ours(a, b, blocks)]))
            their_flags = [*flags, "--rpc", ",".join(others), "-ngl", "all", *split.theirs]
            theirs = stack.enter_context(servers.llama_server(programs, model, their_flags))
            for server in (ours, theirs):
                comparison.warm_up(server)
            for race in (chat, prompt):
                part = comparison.against(ours, theirs, race.name, False, _LAPS_PER_CLUSTER, rng)
                race.ours.extend(part.ours)
                race.theirs.extend(part.theirs)
            plans += [_plan(ours.port)] * _LAPS_PER_CLUSTER

    ratios = {
        "chat speed": chat.ratios,
        "first token of 512": [
            b.first_token_s / a.first_token_s for a, b in zip(prompt.ours, prompt.theirs, strict=True)
        ],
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
        print(f"| {title} | {statistics.median(values):.2f} | {min(values):.2f}-{max(values):.2f} |", flush=True)
    return {"races": [asdict(chat), asdict(prompt)], "plans": plans, "ratios": ratios}


def _plan(port: int) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/status")
        return json.load(connection.getresponse())["models"][0]["plan"]

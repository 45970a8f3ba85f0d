"""Compares llmrun over several workers with hand-tuned llama-server, and with an earlier llmrun.

llmrun gets no flags but the placement. Each server has workers of its own, since a plain worker takes one client.
"""

import contextlib
import functools
import random
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.baseline import exported
from benchmarks.client import Lap, count_tokens, read_plan, run_lap
from benchmarks.comparison import median_with_range, run_in_turn
from benchmarks.contests import OURS, SLOT_FLAGS, requests_for_laps
from benchmarks.machines import home_at
from benchmarks.pipeline_rows import Row
from benchmarks.workers import layers_in_halves, workers
from benchmarks.workloads import WORKLOADS, body, message
from llmrun.store.fetch import fetch_model

HAND_TUNED = "llama-server, hand-tuned"
EVEN_SPLIT = "llama-server, hand-tuned but split evenly"

Result = Mapping[str, Any]  # a row as it is stored

_WARM_UP = [message("system", "Be kind."), message("user", "Tell a story.")]
_WARM_UP_TOKENS = 8
_LONE_REQUEST = replace(WORKLOADS["chat"], output_tokens=12)


def measure_row(row: Row, programs: Path, baseline: str, laps: int | None, rng: random.Random) -> Result:
    """Returns each server's laps, and llmrun's plan. If `laps` is None, the row's own number is run."""
    with contextlib.ExitStack() as stack:
        running = _start_servers(row, programs, baseline, stack)
        our_port = running[OURS].port
        count = functools.partial(count_tokens, our_port)
        requests = requests_for_laps(row.bodies, laps or row.laps, rng, count, row.model if row.is_edit else None)
        for server in running.values():
            run_lap(server.port, [body(_WARM_UP, _WARM_UP_TOKENS, random.Random(0))])
        by_server = run_in_turn(running, requests)
        lone_laps = by_server[OURS]
        if len(requests[0]) > 1:  # the planner predicts the speeds of one request at a time
            lone_laps = [run_lap(our_port, _LONE_REQUEST.bodies(rng, count, penalties=False))]
        return {
            "title": row.title,
            "model": row.model,
            "cluster": row.cluster,
            "hand_tuned_flags": row.hand_tuned_flags,
            "hand_tuned_split": row.hand_tuned_split,
            "plan": read_plan(our_port),
            "laps": {name: [asdict(lap) for lap in own] for name, own in by_server.items()},
            "lone_laps": [asdict(lap) for lap in lone_laps],
        }


def speeds(row: Row, result: Result, server: str) -> list[float]:
    """Returns a server's tokens a second in each lap, by the row's main measure."""
    return _measured(result, server, _reading if row.to_first_token else _whole_request)


def describe(row: Row, result: Result) -> Iterator[str]:
    """Yields the lines that report a row: its setting, llmrun's plan and predictions, and a table of paired ratios."""
    yield f"{result['title']}, {result['model']}: {result['cluster']}"
    if result["hand_tuned_flags"] is not None:
        split = f" -ts {result['hand_tuned_split']}" if result["hand_tuned_split"] else ""
        yield f"llama-server's flags: {shlex.join(result['hand_tuned_flags'])}{split}"
    yield f"llmrun's plan: {_placement(result['plan'])}"
    if predicted := result["plan"]["predicted"]:
        laps = [Lap(**lap) for lap in result["lone_laps"]]
        decoding = median_with_range([predicted["decode_tokens_per_s"] / _writing(lap) for lap in laps])
        prefill = median_with_range([predicted["prefill_tokens_per_s"] / _reading(lap) for lap in laps])
        yield (
            f"Predicted over measured speed of one request: decoding {decoding}, "
            f"prefill {prefill} (predicted for 512 tokens, measured on {laps[0].prompt_tokens})"
        )

    yield "\n| Speed of | Against | llmrun, tokens/s | The other, tokens/s | Ratio |\n|---|---|---|---|---|"
    measures = {"Reading the prompt": _reading} if row.to_first_token else {"The whole request": _whole_request}
    if result["lone_laps"] == result["laps"][OURS] and not row.to_first_token:
        measures["Writing alone"] = _writing
    for title, measure in measures.items():
        ours = _measured(result, OURS, measure)
        for rival in (name for name in result["laps"] if name != OURS):
            theirs = _measured(result, rival, measure)
            ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
            cells = (median_with_range(ours, 1), median_with_range(theirs, 1), median_with_range(ratios))
            yield f"| {title} | {rival} | {' | '.join(cells)} |"


def _measured(result: Result, server: str, measure: Callable[[Lap], float]) -> list[float]:
    return [measure(Lap(**lap)) for lap in result["laps"][server]]


def _whole_request(lap: Lap) -> float:
    return lap.tokens_per_s


def _reading(lap: Lap) -> float:
    return lap.prompt_tokens / lap.first_token_s


def _writing(lap: Lap) -> float:
    return 1 / lap.per_token_s


def _placement(plan: Mapping[str, Any]) -> str:
    devices = [
        f"{each['name']}: {each['blocks']} blocks{' and the output layer' if each['output'] else ''}"
        for each in plan["devices"]
    ]
    draft = f"; the draft model on {plan['draft_device']}" if plan["draft_device"] else ""
    return f"{', '.join(devices)}{draft}; ubatch {plan['ubatch_size']}"


def _start_servers(row: Row, programs: Path, baseline: str, stack: contextlib.ExitStack) -> dict[str, servers.Server]:
    """Starts the servers until `stack` closes. They are in running order, with llmrun between its rivals."""
    model = fetch_model(row.model)
    draft_flags = ["-md", str(fetch_model(row.draft_model))] if row.draft_model else []

    def new_workers() -> list[str]:
        return stack.enter_context(workers([row.link] * row.worker_count, row.pace))

    def start_llmrun(source: Path | None) -> servers.Server:
        addresses = new_workers()
        placement = layers_in_halves(model, addresses) if row.in_halves else ["-dev", ",".join(addresses)]
        flags = ["--rpc", ",".join(addresses), *placement, *draft_flags]
        # The planner remembers a worker's speed by its port, which a worker of another pace may have had before.
        with home_at(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmrun-")))):
            return stack.enter_context(servers.llmrun(model, flags, source))

    def start_llama_server(split: str) -> servers.Server:
        flags = ["--rpc", ",".join(new_workers()), "-ngl", "all", "-ts", split, *SLOT_FLAGS]
        flags += row.hand_tuned_flags or ()
        return stack.enter_context(servers.llama_server(programs, model, flags, match_llmrun=False))

    even_split = ",".join(["1"] * row.worker_count)
    running = {}
    if row.hand_tuned_flags is not None:
        running[HAND_TUNED] = start_llama_server(row.hand_tuned_split or even_split)
    running[OURS] = start_llmrun(None)
    if row.hand_tuned_split:
        running[EVEN_SPLIT] = start_llama_server(even_split)
    if row.against_baseline:
        running[f"llmrun at {baseline}"] = start_llmrun(stack.enter_context(exported(baseline)))
    return running

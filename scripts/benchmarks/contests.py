"""Compares llmrun with no flags against llama-server's defaults, its best known flags, and llama-cpp-python.

A contest is one workload of that comparison, as `scripts/bench --contest` names it.
"""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import llmrun
from benchmarks import servers
from benchmarks.client import count_tokens
from benchmarks.comparison import run_in_turn, warm_up
from benchmarks.workers import OUTPUT_TENSORS, WIFI, layers_in_halves, workers
from benchmarks.workloads import WORKLOADS, CountTokens, code_edit, is_edit, shared_system_prompt
from llmrun.store.fetch import fetch_model

# The servers' names, in the table and in the stored laps.
OURS = "llmrun"
DEFAULTS = "llama-server"
HAND_SET = "llama-server, hand-set"
BINDINGS = "llama-cpp-python"

SLOT_FLAGS = ("-np", "8", "-c", "8192", "--kv-unified", "--cache-ram", "0")
_NGRAM_FLAGS = ("--spec-type", "ngram-simple")
_SPLIT_FLAGS = ("-ngl", "all", "-ts", "1,1", "-ub", "128", "-ot", f"{OUTPUT_TENSORS}=CPU", *SLOT_FLAGS)

MakeBodies = Callable[[random.Random, CountTokens], list[dict[str, Any]]]


@dataclass(frozen=True)
class Contest:
    """Describes one workload of the comparison."""

    bodies: MakeBodies  # makes the requests of one lap
    laps: int
    hand_set_flags: tuple[str, ...]
    over_wifi: bool = False  # the model is split in halves over two workers
    local_model: str = "smollm2:360m"
    has_only_defaults: bool = False  # the other servers are left out, since a lap is long

    @property
    def model(self) -> str:
        return "smollm2:135m" if self.over_wifi else self.local_model


def _without_penalties(workload: str) -> MakeBodies:
    return functools.partial(WORKLOADS[workload].bodies, penalties=False)


CONTESTS = {
    "Prose": Contest(_without_penalties("chat"), laps=10, hand_set_flags=SLOT_FLAGS),
    "Prose, eight users": Contest(_without_penalties("crowd"), laps=6, hand_set_flags=SLOT_FLAGS),
    "Code edit": Contest(code_edit, laps=6, hand_set_flags=(*SLOT_FLAGS, *_NGRAM_FLAGS)),
    "Long prompt": Contest(_without_penalties("long"), laps=3, hand_set_flags=SLOT_FLAGS),
    "Long turn": Contest(_without_penalties("turn"), laps=4, hand_set_flags=(), has_only_defaults=True),
    "Long turn, 1.7B": Contest(
        _without_penalties("turn"), laps=3, hand_set_flags=(), local_model="smollm2:1.7b", has_only_defaults=True
    ),
    "Prose, 1.7B": Contest(
        _without_penalties("chat"), laps=6, hand_set_flags=(), local_model="smollm2:1.7b", has_only_defaults=True
    ),
    "Shared system prompt": Contest(shared_system_prompt, laps=2, hand_set_flags=(*SLOT_FLAGS, "-np", "1")),
    "Wi-Fi: prose": Contest(_without_penalties("chat"), laps=6, hand_set_flags=_SPLIT_FLAGS, over_wifi=True),
    "Wi-Fi: eight users": Contest(_without_penalties("crowd"), laps=4, hand_set_flags=_SPLIT_FLAGS, over_wifi=True),
    "Wi-Fi: code edit": Contest(code_edit, laps=6, hand_set_flags=(*_SPLIT_FLAGS, *_NGRAM_FLAGS), over_wifi=True),
}


def run_contest(name: str, programs: Path, laps: int | None, rng: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Returns each server's laps as they are stored. If `laps` is None, the contest's own number is run."""
    contest = CONTESTS[name]
    with contextlib.ExitStack() as stack:
        running = _start_servers(contest, programs, stack)
        for server in running.values():
            warm_up(server)
        count = functools.partial(count_tokens, running[OURS].port)
        editor = contest.model if contest.bodies is code_edit else None
        results = run_in_turn(running, requests_for_laps(contest.bodies, laps or contest.laps, rng, count, editor))
    return {server_name: [asdict(lap) for lap in own] for server_name, own in results.items()}


def requests_for_laps(
    make_bodies: MakeBodies, laps: int, rng: random.Random, count: CountTokens, editor: str | None
) -> list[list[dict[str, Any]]]:
    """Returns new requests for each lap. If `editor` names a model, they are all code edits that it makes."""
    candidates = (make_bodies(rng, count) for _ in itertools.count())
    if not editor:
        return list(itertools.islice(candidates, laps))
    # A separate copy of the model tries each prompt, so that no server has it in its cache.
    with llmrun.load(editor, local=True, disk_cache="off") as spare_model:
        return list(itertools.islice((each for each in candidates if _makes_the_edit(spare_model, each[0])), laps))


def _makes_the_edit(model: llmrun.Model, body: dict[str, Any]) -> bool:
    reply = model.chat(body["messages"], max_tokens=body["max_tokens"], temperature=0)
    return is_edit(body["messages"][0]["content"], reply.text)


def _start_servers(contest: Contest, programs: Path, stack: contextlib.ExitStack) -> dict[str, servers.Server]:
    """Starts the servers until `stack` closes. They are in running order, with llmrun next to both llama-servers."""
    model = fetch_model(contest.model)
    default_flags: list[str] = []
    our_flags: list[str] = []
    hand_set_flags = list(contest.hand_set_flags)
    if contest.over_wifi:
        # A plain worker takes one client, so each server gets a pair of its own.
        default_pair, our_pair, hand_set_pair = (stack.enter_context(workers([WIFI, WIFI])) for _ in range(3))
        # llama-server's copies of old prompts take minutes over these links, which would swamp all else.
        default_flags = ["--rpc", ",".join(default_pair), "--cache-ram", "0"]
        our_flags = ["--rpc", ",".join(our_pair), *layers_in_halves(model, our_pair)]
        hand_set_flags = ["--rpc", ",".join(hand_set_pair), *hand_set_flags]

    running = {
        DEFAULTS: stack.enter_context(servers.llama_server(programs, model, default_flags, match_llmrun=False)),
        OURS: stack.enter_context(servers.llmrun(model, our_flags)),
    }
    if contest.has_only_defaults:
        return running
    running[HAND_SET] = stack.enter_context(servers.llama_server(programs, model, hand_set_flags, match_llmrun=False))
    if not contest.over_wifi:  # llama-cpp-python can't use workers
        running[BINDINGS] = stack.enter_context(servers.bindings_server(model))
    return running

"""The full race: llmrun with no flags, against llama-server's defaults, its best flags, and llama-cpp-python."""

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llmrun.store.header import read_header
from llmrun.store.obtain import obtain
from race import races, servers
from race.client import Lap, count_tokens, run_lap
from race.workers import WIFI, workers
from race.workloads import WORKLOADS, CountTokens, code_edit, shared_system_prompt

OURS, DEFAULTS, HAND_SET, BINDINGS = "llmrun", "llama-server", "llama-server, hand-set", "llama-cpp-python"

_SLOTS = ("-np", "8", "-c", "8192", "--kv-unified", "--cache-ram", "0")
_LOOKUP = ("--spec-type", "ngram-simple")
_SPLIT = ("-ngl", "all", "-ts", "1,1", "-ub", "128", "-ot", r"^output\.|^output_norm\.|^token_embd\.=CPU", *_SLOTS)

Bodies = Callable[[random.Random, CountTokens], list[dict[str, Any]]]


def _plain(name: str) -> Bodies:
    return functools.partial(WORKLOADS[name].bodies, penalties=False)


@dataclass(frozen=True)
class Contest:
    bodies: Bodies
    laps: int
    hand_set: tuple[str, ...]
    over_wifi: bool = False
    defaults: tuple[str, ...] = ()


CONTESTS = {
    "Prose": Contest(_plain("chat"), 10, _SLOTS),
    "Prose, eight users": Contest(_plain("crowd"), 6, _SLOTS),
    "Code edit": Contest(code_edit, 6, (*_SLOTS, *_LOOKUP)),
    "Long prompt": Contest(_plain("long"), 3, _SLOTS),
    "Shared system prompt": Contest(shared_system_prompt, 2, (*_SLOTS, "-np", "1")),
    "Wi-Fi: prose": Contest(_plain("chat"), 6, _SPLIT, over_wifi=True),
    # Its copy of old prompts in RAM would take minutes over these links.
    "Wi-Fi: eight users": Contest(_plain("crowd"), 4, _SPLIT, over_wifi=True, defaults=("--cache-ram", "0")),
    "Wi-Fi: code edit": Contest(code_edit, 6, (*_SPLIT, *_LOOKUP), over_wifi=True),
}


def run_contest(name: str, programs: Path, laps: int | None, rng: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Each server's laps."""
    contest = CONTESTS[name]
    with contextlib.ExitStack() as stack:
        field = {each: stack.enter_context(server) for each, server in _field(contest, programs, stack).items()}
        results: dict[str, list[Lap]] = {each: [] for each in field}
        for server in field.values():
            races.warm_up(server)
        for lap in range(laps or contest.laps):
            bodies = contest.bodies(rng, functools.partial(count_tokens, field[OURS].port))
            for each in reversed(field) if lap % 2 else field:
                results[each].append(run_lap(field[each].port, bodies))
    return {each: list(map(asdict, own)) for each, own in results.items()}


def _field(
    contest: Contest, programs: Path, stack: contextlib.ExitStack
) -> dict[str, contextlib.AbstractContextManager[servers.Server]]:
    """In running order, in which llmrun is next to both llama-servers."""
    model = obtain("smollm2:135m" if contest.over_wifi else "smollm2:360m")

    def rpc() -> list[str]:
        return ["--rpc", ",".join(stack.enter_context(workers([WIFI, WIFI])))] if contest.over_wifi else []

    field = {
        DEFAULTS: servers.llama_server(programs, model, [*rpc(), *contest.defaults], fair=False),
        OURS: servers.llmrun(model, in_halves(model, rpc())),
        HAND_SET: servers.llama_server(programs, model, [*rpc(), *contest.hand_set], fair=False),
    }
    return field if contest.over_wifi else field | {BINDINGS: servers.bindings_server(model)}


def in_halves(model: Path, rpc: Sequence[str]) -> list[str]:
    """Left to itself, llmrun would keep so small a model on one device."""
    if not rpc:
        return []
    blocks, (a, b) = read_header(model).of_architecture("block_count"), rpc[1].split(",")
    return [*rpc, "--layers", f"{a}={blocks // 2},{b}={blocks - blocks // 2}"]

"""The full race: llmrun with no flags, against llama-server's defaults, its best flags, and llama-cpp-python."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import llmrun
from benchmarks import comparison, servers
from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.workers import WIFI, workers
from benchmarks.workloads import WORKLOADS, CountTokens, code_edit, is_edit, shared_system_prompt
from llmrun.store.fetch import fetch_model
from llmrun.store.gguf_header import read_header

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

    @property
    def model(self) -> str:
        return "smollm2:135m" if self.over_wifi else "smollm2:360m"


CONTESTS = {
    "Prose": Contest(_plain("chat"), 10, _SLOTS),
    "Prose, eight users": Contest(_plain("crowd"), 6, _SLOTS),
    "Code edit": Contest(code_edit, 6, (*_SLOTS, *_LOOKUP)),
    "Long prompt": Contest(_plain("long"), 3, _SLOTS),
    "Shared system prompt": Contest(shared_system_prompt, 2, (*_SLOTS, "-np", "1")),
    "Wi-Fi: prose": Contest(_plain("chat"), 6, _SPLIT, over_wifi=True),
    "Wi-Fi: eight users": Contest(_plain("crowd"), 4, _SPLIT, over_wifi=True),
    "Wi-Fi: code edit": Contest(code_edit, 6, (*_SPLIT, *_LOOKUP), over_wifi=True),
}


def run_contest(name: str, programs: Path, laps: int | None, rng: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Each server's laps."""
    contest = CONTESTS[name]
    with contextlib.ExitStack() as stack:
        field = {each: stack.enter_context(server) for each, server in _field(contest, programs, stack).items()}
        results: dict[str, list[Lap]] = {each: [] for each in field}
        for server in field.values():
            comparison.warm_up(server)
        count = functools.partial(count_tokens, field[OURS].port)
        prompts: Iterator[list[dict[str, Any]]] = (contest.bodies(rng, count) for _ in itertools.count())
        if contest.bodies is code_edit:
            judge = stack.enter_context(llmrun.load(contest.model, local=True))
            prompts = filter(functools.partial(_gets_edited, judge), prompts)
        for lap in range(laps or contest.laps):
            bodies = next(prompts)
            for each in reversed(field) if lap % 2 else field:
                results[each].append(run_lap(field[each].port, bodies))
    return {each: list(map(asdict, own)) for each, own in results.items()}


def _gets_edited(trier: llmrun.Model, bodies: list[dict[str, Any]]) -> bool:
    """Tried on a copy of the model that doesn't race, so that no server has seen the text."""
    messages, max_tokens = bodies[0]["messages"], bodies[0]["max_tokens"]
    return is_edit(messages[0]["content"], trier.chat(messages, max_tokens=max_tokens, temperature=0).text)


def _field(
    contest: Contest, programs: Path, stack: contextlib.ExitStack
) -> dict[str, contextlib.AbstractContextManager[servers.Server]]:
    """In running order, in which llmrun is next to both llama-servers."""
    model = fetch_model(contest.model)

    def rpc() -> list[str]:
        return ["--rpc", ",".join(stack.enter_context(workers([WIFI, WIFI])))] if contest.over_wifi else []

    field = {
        # Its copies of old prompts take minutes over these links, which would swamp all else.
        DEFAULTS: servers.llama_server(
            programs, model, [*rpc(), *["--cache-ram", "0"] * contest.over_wifi], fair=False
        ),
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

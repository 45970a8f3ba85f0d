"""Compares llmrun's prefix cache with llama-server's, on a shared system prompt and on conversations."""

import functools
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.comparison import Comparison, median_and_range, running_order, warm_up
from benchmarks.workloads import body, message, question, shared_system_prompt

_REPLY_TOKENS = 24


@dataclass(frozen=True)
class _Conversations:
    chats: int  # which take turns
    turns: int  # in each chat
    counted_replies: int  # only the last ones are compared


_CONVERSATIONS = {
    "turn 10": _Conversations(chats=1, turns=10, counted_replies=1),
    "four interleaved": _Conversations(chats=4, turns=3, counted_replies=8),
}


def compare_shared_prompt(
    model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random
) -> dict[str, Any]:
    """Sends eight requests with one system prompt to llmrun, and to llama-server with eight slots and with one."""
    with (
        servers.llmrun(model, flags) as ours,
        servers.llama_server(programs, model, flags) as eight_slots,
        servers.llama_server(programs, model, [*flags, "-np", "1"]) as one_slot,
    ):
        count = functools.partial(count_tokens, ours.port)
        runs: dict[servers.Server, list[Lap]] = {eight_slots: [], ours: [], one_slot: []}  # ours runs next to both
        for server in runs:
            warm_up(server)
        for lap in range(laps):
            bodies = shared_system_prompt(rng, count)
            for server in running_order(runs, lap):
                runs[server].append(run_lap(server.port, bodies))
    results = [
        Comparison("eight slots", runs[ours], runs[eight_slots]),
        Comparison("one slot", runs[ours], runs[one_slot]),
    ]
    print("\nA shared system prompt\n\n| llama-server with | Speed ratio | Range | Tokens/s |\n|---|---|---|---|")
    for result in results:
        sides = (result.ours, result.theirs)
        speeds = " / ".join(f"{statistics.median(lap.tokens_per_s for lap in side):.1f}" for side in sides)
        print(f"| {result.name} | {median_and_range(result.ratios)} | {speeds} |", flush=True)
    return {result.name: result.to_dict() for result in results}


def compare_conversations(
    model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random
) -> dict[str, Any]:
    """Compares the time to the first token in the later turns of conversations."""
    results = []
    with servers.llmrun(model, flags) as ours, servers.llama_server(programs, model, flags) as theirs:
        for server in (ours, theirs):
            warm_up(server)
        for name, conversations in _CONVERSATIONS.items():
            result = Comparison(name, [], [])
            for _ in range(laps):
                pairs = list(_converse(ours, theirs, conversations, rng))
                for our_lap, their_lap in pairs[-conversations.counted_replies :]:
                    result.ours.append(our_lap)
                    result.theirs.append(their_lap)
            results.append(result)
    print("\nConversations\n")
    print("| Workload | First token, as fast | Range | ms | Tokens computed |\n|---|---|---|---|---|")
    for result in results:
        sides = (result.ours, result.theirs)
        times_ms = " / ".join(f"{1000 * statistics.median(lap.first_token_s for lap in side):.0f}" for side in sides)
        computed = " / ".join(f"{_mean_computed_tokens(side):.0f}" for side in sides)
        print(
            f"| {result.name} | {median_and_range(result.first_token_ratios)} | {times_ms} | {computed} |", flush=True
        )
    return {result.name: result.to_dict() for result in results}


def _converse(
    ours: servers.Server, theirs: servers.Server, conversations: _Conversations, rng: random.Random
) -> Iterator[tuple[Lap, Lap]]:
    """Yields our lap and theirs for each turn. Both servers get the same questions, and each its own replies."""
    histories = []
    for _ in range(conversations.chats):
        system = message("system", f"{rng.randrange(10**4)} is this chat's number. Be helpful.")
        histories.append({ours: [system], theirs: [system]})
    for _ in range(conversations.turns):
        for history in histories:
            user_message = message("user", question(rng, len))
            laps = {}
            for server in rng.sample((ours, theirs), 2):
                laps[server] = run_lap(server.port, [body([*history[server], user_message], _REPLY_TOKENS, rng)])
                history[server] += [user_message, message("assistant", laps[server].text)]
            yield laps[ours], laps[theirs]


def _mean_computed_tokens(laps: Sequence[Lap]) -> float:
    return statistics.fmean(lap.prompt_tokens - lap.cached_tokens for lap in laps)

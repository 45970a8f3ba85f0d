"""Races in which requests begin alike: a crowd behind one system prompt, and conversations."""

import functools
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import comparison, servers
from benchmarks.client import Lap, count_tokens, run_lap
from benchmarks.workloads import body, message, question, shared_system_prompt

_TURN_TOKENS = 24


def race_shared(model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random) -> dict[str, Any]:
    with (
        servers.llmrun(model, flags) as ours,
        servers.llama_server(programs, model, flags) as eight,
        servers.llama_server(programs, model, [*flags, "-np", "1"]) as one,
    ):
        count = functools.partial(count_tokens, ours.port)
        runs: dict[servers.Server, list[Lap]] = {eight: [], ours: [], one: []}  # ours is next to both
        for server in runs:
            comparison.warm_up(server)
        for lap in range(laps):
            bodies = shared_system_prompt(rng, count)
            for server in reversed(runs) if lap % 2 else runs:
                runs[server].append(run_lap(server.port, bodies))
    done = [comparison.Race("eight slots", runs[ours], runs[eight]), comparison.Race("one slot", runs[ours], runs[one])]
    print("\nA shared system prompt\n\n| llama-server with | Speed ratio | Range | Tokens/s |\n|---|---|---|---|")
    for race in done:
        speeds = (f"{statistics.median(lap.tokens_per_s for lap in each):.1f}" for each in (race.ours, race.theirs))
        print(f"| {race.name} | {_spread(race.ratios)} | {' / '.join(speeds)} |", flush=True)
    return {race.name: race.to_dict() for race in done}


def race_turns(model: Path, programs: Path, flags: Sequence[str], laps: int, rng: random.Random) -> dict[str, Any]:
    done = []
    with servers.llmrun(model, flags) as ours, servers.llama_server(programs, model, flags) as theirs:
        for server in (ours, theirs):
            comparison.warm_up(server)
        # The conversations, their turns, and how many of the last replies count.
        for name, (chats, turns, counted) in {"turn 10": (1, 10, 1), "four interleaved": (4, 3, 8)}.items():
            pairs = [pair for _ in range(laps) for pair in list(_converse(ours, theirs, chats, turns, rng))[-counted:]]
            done.append(comparison.Race(name, *map(list, zip(*pairs, strict=True))))
    print(
        "\nConversations\n\n| Workload | First token, as fast | Range | ms | Tokens computed |\n|---|---|---|---|---|"
    )
    for race in done:
        ratios = [b.first_token_s / a.first_token_s for a, b in zip(race.ours, race.theirs, strict=True)]
        both = (race.ours, race.theirs)
        times = (f"{1000 * statistics.median(lap.first_token_s for lap in each):.0f}" for each in both)
        computed = (f"{statistics.fmean(lap.prompt_tokens - lap.cached_tokens for lap in each):.0f}" for each in both)
        print(f"| {race.name} | {_spread(ratios)} | {' / '.join(times)} | {' / '.join(computed)} |", flush=True)
    return {race.name: race.to_dict() for race in done}


def _converse(
    ours: servers.Server, theirs: servers.Server, chats: int, turns: int, rng: random.Random
) -> Iterator[tuple[Lap, Lap]]:
    """Both get the same questions, and each its own replies back."""
    openings = [message("system", f"{rng.randrange(10**4)} is this chat's number. Be helpful.") for _ in range(chats)]
    histories = {(server, chat): [openings[chat]] for server in (ours, theirs) for chat in range(chats)}
    for chat in [*range(chats)] * turns:
        asked, laps = message("user", question(rng, len)), {}
        for server in rng.sample((ours, theirs), 2):
            history = histories[server, chat]
            laps[server] = run_lap(server.port, [body([*history, asked], _TURN_TOKENS, rng)])
            history += [asked, message("assistant", laps[server].text)]
        yield laps[ours], laps[theirs]


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} | {min(ratios):.2f}-{max(ratios):.2f}"

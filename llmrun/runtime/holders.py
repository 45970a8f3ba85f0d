"""Finds who holds the memory that a plan wants: this user's servers, and the clients of workers here and elsewhere."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llmrun.cluster.worker.control import running_workers
from llmrun.config.units import by_device, size
from llmrun.errors import Error
from llmrun.planning.search.absent_workers import is_of
from llmrun.runtime.remote.connection import Server
from llmrun.types.workers import Worker

_ANSWER_S = 3
_SHORTFALL = "The model doesn't fit"
_REMEDIES = "Ways out:"
_SAME_SIZE = 0.05


class Holding(NamedTuple):
    """Is the memory of one model that a server has loaded."""

    server: str  # words that can begin a sentence
    names: tuple[str, ...]  # of the presets that share it
    path: str | None
    held_bytes: dict[str, int]  # by device

    @classmethod
    def of_statuses(cls, server: str, statuses: Iterable[Mapping[str, Any]]) -> list["Holding"]:
        """Returns one for each loaded model among the entries of /status."""
        found: dict[int, Holding] = {}
        for status in statuses:
            if status["state"] == "ready":
                earlier = found.get(status["pid"])
                names = (*earlier.names, status["name"]) if earlier else (status["name"],)
                found[status["pid"]] = cls(server, names, status.get("path"), held_bytes_of(status))
        return list(found.values())

    def bytes_on(self, worker: str) -> int:
        return sum(count for device, count in self.held_bytes.items() if is_of(device, [worker]))

    def __str__(self) -> str:
        return f"{self.server} holds {by_device(self.held_bytes)} for {', '.join(self.names)}"


def held_bytes_of(status: Mapping[str, Any]) -> dict[str, int]:
    """Returns what a model holds on each device, given its entry in /status."""
    if status["state"] != "ready":
        return {}
    kinds = ("weights_bytes",) if status["emptied"] else ("weights_bytes", "kv_bytes", "compute_bytes")
    return {device["name"]: sum(device[kind] for kind in kinds) for device in status["plan"]["devices"]}


def holdings_of_servers() -> list[Holding]:
    """Returns what this user's servers hold. One that doesn't answer soon is left out."""
    holdings = []
    for server in Server.own():
        with contextlib.suppress(Error):
            holdings += Holding.of_statuses(f"The server at {server.url}", server.models(_ANSWER_S))
    return holdings


def name_holders(error: Error, workers: Iterable[Worker], counted_free: Iterable[Holding] = ()) -> None:
    """Adds who holds the rest of the memory to the error of a model that doesn't fit. Others stay as they are."""
    if _SHORTFALL not in str(error):
        return
    holdings = holdings_of_servers()
    free_names = {holding.names for holding in counted_free}
    lines = [
        f"{each}. `llmrun unload {each.names[0]}` frees that." for each in holdings if each.names not in free_names
    ]
    for status in running_workers():
        for held in status.get("holdings", ()):
            lines.append(
                f"This machine's worker {status['name']} holds {by_device(held['held_bytes'])} for {held['client']}. "
                "`llmrun worker pause` frees that."
            )
    for worker in workers:
        named_bytes = sum(each.bytes_on(worker.name) for each in holdings)
        for client, held_bytes in worker.paired.holders if worker.paired else ():
            # A worker knows this machine by a name of its own choice, so the size tells which client that is.
            if not math.isclose(held_bytes, named_bytes, rel_tol=_SAME_SIZE):
                lines.append(f"{client} holds {size(held_bytes)} of the worker {worker.name}.")
    if lines:
        problem, heading, remedies = str(error).partition(_REMEDIES)
        listed = "".join(f"\n  - {line}" for line in lines)
        message = f"{problem.rstrip()}\nOthers hold memory now:{listed}\n{heading}{remedies}".rstrip()
        error.args = (message, *error.args[1:])

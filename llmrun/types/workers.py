"""This module defines workers as plain values, for the planner and the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from llmrun.types.installation import Installation


@dataclass(frozen=True)
class Paired:
    """Holds what a paired worker says of itself, beyond what ggml's RPC can tell."""

    endpoint: str  # where it answered
    fingerprint: str  # of its certificate
    machine: str  # an id that all workers and clients on one machine share, as they share its RAM
    descriptions: tuple[str, ...]  # per device
    lendable_bytes: tuple[int, ...]  # per device, what is left inside its --memory
    # Each client that holds its memory now, with the bytes held, largest first. The client that asked is among them,
    # under the name that the worker knows it by. It is only for showing, and empty from a worker too old to say.
    holders: tuple[tuple[str, int], ...] = field(default=(), compare=False)
    sends_top_logits: bool = False  # whether it can send a row's highest logits in place of the whole row
    installation: Installation | None = field(default=None, compare=False)  # None from a worker too old to say
    limit_bytes: int = field(default=0, compare=False)  # the most that its owner lends to all clients together


@dataclass(frozen=True)
class Worker:
    """A plain or paired worker, as it described itself when it was last probed."""

    name: str  # as the user wrote it
    address: str  # numeric, so that llama.cpp reaches the machine that was probed
    memory_bytes: tuple[tuple[int, int], ...]  # free and total, per device
    cpus: tuple[int, ...] = ()  # the indexes of the devices that are its CPU
    paired: Paired | None = None  # If it is set, `address` is empty.
    round_trip_s: float | None = field(default=None, compare=False)  # of one exchange, so too noisy to plan with
    relay_address: str = field(default="", compare=False)  # where this process's llama.cpp reaches it instead

    @property
    def installation(self) -> Installation | None:
        return self.paired.installation if self.paired else None

    @property
    def why_no_installation(self) -> str:
        """Returns why its software is unknown, for a worker whose `installation` is None."""
        return "its llmrun is too old to name its build" if self.paired else "a plain worker can't name its build"


@dataclass(frozen=True)
class RelayConfig:
    """Holds what a child process needs to relay its RPC to the workers."""

    session_id: str  # on each paired worker
    purpose: str  # for those to print
    patience: float  # multiplies the usual deadlines


class WeightsSent(NamedTuple):
    """A report of how many bytes of weights have gone to one of a worker's devices so far."""

    worker: str
    device: int
    size_bytes: int


class WorkerBusy(NamedTuple):
    """A report of the seconds that a worker has spent on this model's work and transfers since the last report."""

    worker: str
    seconds: float

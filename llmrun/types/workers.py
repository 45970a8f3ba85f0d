"""A worker, as it last described itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Paired:
    """What a paired worker says of itself, beyond what RPC has words for."""

    endpoint: str  # where it answered
    fingerprint: str
    machine: str
    descriptions: tuple[str, ...]  # per device
    lendable_bytes: tuple[int, ...]  # per device, what is left inside its --memory
    # Each client that holds its memory now, with the bytes held, largest first. The client that asked is among them,
    # under the name that the worker knows it by. It is only for showing, and empty from a worker too old to say.
    holders: tuple[tuple[str, int], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Worker:
    name: str  # as the user wrote it
    address: str  # numeric, so that llama.cpp reaches the machine that was probed
    memory_bytes: tuple[tuple[int, int], ...]  # free and total, per device
    cpus: tuple[int, ...] = ()  # the indexes of the devices that are its CPU
    paired: Paired | None = None  # if so, `address` is a tunnel's, and empty until there is one
    round_trip_s: float | None = field(default=None, compare=False)  # of one exchange, so only to show

"""Tells whether a paired worker's memory is taken, by whom, and when it is worth trying again."""

from llmrun.config.units import size
from llmrun.errors import FullWorkerError
from llmrun.types.workers import Worker

_NOISE_SHARE = 0.1  # by which a machine's free memory changes on its own


def full_worker_error(worker: Worker, before: Worker | None) -> FullWorkerError | None:
    """Returns an error if clients hold a paired worker's memory, or if it has clearly less room than `before`."""
    if not worker.paired:
        return None
    room_bytes = _room_bytes(worker)
    if worker.paired.holders:
        holders = " and ".join(f"{name} holds {size(held_bytes)}" for name, held_bytes in worker.paired.holders)
        advice = f"{holders} of its memory. Unload a model there."
    elif before and before.paired and worker.paired.limit_bytes < before.paired.limit_bytes:
        advice = "its owner has lowered its limit. `llmrun worker limit` there raises it."
    elif before and room_bytes < (1 - _NOISE_SHARE) * _room_bytes(before):
        advice = f"it had {size(_room_bytes(before))} before. Close other programs there, or raise its --memory."
    else:
        return None
    message = f"Worker {worker.name} has only {size(room_bytes)} to lend: {advice}"
    return FullWorkerError(message, _held_bytes(worker), room_bytes)


def has_more_room(worker: Worker, earlier: FullWorkerError) -> bool:
    """Says whether a client has let go of memory since the error, or the worker has clearly more room."""
    return _held_bytes(worker) < earlier.held_bytes or _room_bytes(worker) > (1 + _NOISE_SHARE) * earlier.room_bytes


def _held_bytes(worker: Worker) -> int:
    assert worker.paired
    return sum(held_bytes for _, held_bytes in worker.paired.holders)


def _room_bytes(worker: Worker) -> int:
    assert worker.paired
    devices = zip(worker.memory_bytes, worker.paired.lendable_bytes, strict=True)
    return sum(min(free_bytes, lendable_bytes) for (free_bytes, _), lendable_bytes in devices)

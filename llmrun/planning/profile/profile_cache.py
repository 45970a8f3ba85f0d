"""Keeps measurements from earlier runs on disk, for 30 days.

Each has a file of its own, so that processes need no lock. Losing one only costs the time to measure it again, so a
file that can't be read or written is no error.
"""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from llmrun.system.paths import cache_folder
from llmrun.system.stored_json import read_json, write_json
from llmrun.types.workers import Worker

FORMAT_VERSION = 1
_MAX_AGE_S = 30 * 24 * 3600

T = TypeVar("T")


def remember(key: Mapping[str, object], value: Any, **notes: object) -> None:
    """Stores a dataclass or a dict under the key. `notes` say how it was measured, for `recall_figures` to check."""
    fields = value if isinstance(value, dict) else asdict(value)
    with contextlib.suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        write_json(_path(key), FORMAT_VERSION, {"key": key, "time": time.time(), "value": fields, **notes})


def recall_figures(key: Mapping[str, object], kind: Callable[..., T], **at_least: float) -> T | None:
    """Returns a stored dataclass of numbers, or None if it is missing, old or damaged, or a note is below its bound."""

    def build(content: dict[str, Any]) -> T | None:
        figures = {name: float(value) for name, value in content["value"].items()}
        is_plausible = all(0 <= value < math.inf for value in figures.values()) and any(figures.values())
        is_good_enough = all(content[name] >= least for name, least in at_least.items())
        return kind(**figures) if is_plausible and is_good_enough else None

    return _recall(key, build)


def remember_worker(worker: Worker) -> None:
    """Stores a plain worker's devices, so that it can be planned for while it is busy."""
    remember({"worker": worker.name}, worker)


def recall_worker(name: str) -> Worker | None:
    """Returns the plain worker as it was last seen, or None."""

    def build(content: dict[str, Any]) -> Worker:
        value = content["value"]
        memory = tuple((int(free), int(total)) for free, total in value["memory_bytes"])
        return Worker(name, str(value["address"]), memory, tuple(value["cpus"]))

    return _recall({"worker": name}, build)


def _recall(key: Mapping[str, object], build: Callable[[dict[str, Any]], T | None]) -> T | None:
    try:
        content = read_json(_path(key), FORMAT_VERSION)
        return build(content) if time.time() - content["time"] < _MAX_AGE_S else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _path(key: Mapping[str, object]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "measurements" / f"{digest[:24]}.json"

"""Measurements from earlier runs. Each has a file of its own, so that processes need no lock. Losing one costs time."""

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
    """`value` is a dataclass."""
    with contextlib.suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        write_json(_path(key), FORMAT_VERSION, {"key": key, "time": time.time(), "value": asdict(value), **notes})


def recall_figures(key: Mapping[str, object], kind: Callable[..., T], **at_least: float) -> T | None:
    """A dataclass of numbers, if the notes that it was stored with are at least as given."""

    def build(content: dict[str, Any]) -> T | None:
        figures = {name: float(value) for name, value in content["value"].items()}
        sound = all(0 <= value < math.inf for value in figures.values()) and any(figures.values())
        return kind(**figures) if sound and all(content[name] >= least for name, least in at_least.items()) else None

    return _recall(key, build)


def remember_worker(worker: Worker) -> None:
    remember({"worker": worker.name}, worker)


def recall_worker(name: str) -> Worker | None:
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

"""Lets a user's programs find the servers that the same user runs, through a private file for each."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from llmrun.system.paths import data_folder
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1

_LOCK_WAIT_S = 0.02  # for another reader, which holds a dead server's lock for a moment

_log = logging.getLogger("llmrun")


class RunningServer(NamedTuple):
    """Says where a server answers. Its `key` is made for this one run, so that no key of the user's is stored."""

    url: str
    key: str | None


@contextlib.contextmanager
def announced(server: RunningServer) -> Iterator[None]:
    """Lists a server for as long as the block and this process last. A folder that can't be written costs a warning."""
    path = _folder() / f"{uuid.uuid4().hex}.json"
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for left in _folder().glob("*.json"):
                if not _is_locked(left):
                    _delete(left)
            stack.callback(_delete, path)
            stack.enter_context(_lock_of(path))
            write_json(path, FORMAT_VERSION, server._asdict(), private=True)
        except OSError as error:
            _log.warning("`llmrun chat` won't find this server by itself: %s can't be written (%s).", path, error)
        yield


def running_servers() -> list[RunningServer]:
    """Returns this user's servers, the oldest first. The file of one that was killed is not locked, and is skipped."""
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            content = read_json(path, FORMAT_VERSION)
            if _is_locked(path):
                found.append((path.stat().st_mtime, RunningServer(str(content["url"]), content["key"])))
    return [server for _, server in sorted(found, key=lambda each: each[0])]


def _folder() -> Path:
    return data_folder() / "servers"


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), mode=0o600)


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(Timeout), _lock_of(path).acquire(_LOCK_WAIT_S, poll_interval=_LOCK_WAIT_S / 4):
        return False
    return True


def _delete(path: Path) -> None:
    for file in (path, path.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            file.unlink()

"""Implements `llmrun status`, which shows what llmrun holds on this machine, and `llmrun clean`, which frees disk."""

import contextlib
import enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.output import say
from llmrun.cli.parameters import AsJson
from llmrun.config.units import size
from llmrun.errors import Error
from llmrun.system.terminal import printable

if TYPE_CHECKING:
    from pathlib import Path

    from llmrun.runtime.remote.connection import Server


class Cache(enum.StrEnum):
    """Names a cache on disk that can be deleted at any time."""

    PREFIXES = "prefixes"
    WEIGHTS = "weights"


def status(as_json: AsJson = False) -> None:
    """Show what this machine's server and worker hold, for whom, and their caches on disk."""
    import json

    from llmrun.cli.status_view import status_lines
    from llmrun.cluster.worker.control import running_workers
    from llmrun.runtime.remote.connection import Server

    report = {
        "servers": [_server_status(each) for each in Server.own()],
        "workers": running_workers(),
        "caches": [{"name": each, "path": str(_folder_of(each)), "size_bytes": _size_of(each)} for each in Cache],
    }
    print(json.dumps(report, indent=2) if as_json else printable("\n".join(status_lines(report))))


def clean(
    cache: Annotated[
        Cache | None, typer.Argument(metavar="[prefixes|weights]", help="By default both.", show_default=False)
    ] = None,
) -> None:
    """Delete the caches on disk that `status` shows. Models stay, and so does all that is running."""
    import shutil

    from llmrun.cluster.worker.control import ask
    from llmrun.cluster.worker.state import WorkerState

    for each in [cache] if cache else Cache:
        before_bytes = _size_of(each)
        if each is Cache.WEIGHTS:
            for state in WorkerState.all():
                if state.is_running:  # it counts its pieces, so it must hear of this
                    ask(state, "clear_cache")
        folder = _folder_of(each)
        for entry in folder.glob("*"):  # the folder itself may be a link to another disk
            shutil.rmtree(entry, ignore_errors=True)
        left_bytes = _size_of(each)
        left = f" {size(left_bytes)} in {folder} is in use, or can't be deleted." if left_bytes else ""
        say(f"Freed {size(max(0, before_bytes - left_bytes))} of {each}.{left}")


def _server_status(server: "Server") -> dict[str, Any]:
    """Returns the server's models that are not unloaded, each with its memory and its clients."""
    from llmrun.runtime.holders import held_bytes_of
    from llmrun.runtime.remote.connection import PREFIX, QUICK_S

    try:
        content = server.call("/status", timeout_s=QUICK_S)
    except Error as error:
        return {"url": server.url, "error": str(error), "presets_error": None, "models": []}
    clients = []
    with contextlib.suppress(Error):  # a server with no key keeps these from all but loopback
        clients = server.call(f"{PREFIX}/clients", timeout_s=QUICK_S)["result"]
    models = [
        each | {"held_bytes": held_bytes_of(each), "clients": [one for one in clients if one["model"] == each["name"]]}
        for each in content["models"]
        if each["state"] != "unloaded"
    ]
    return {"url": server.url, "error": None, "presets_error": content["presets_error"], "models": models}


def _folder_of(cache: Cache) -> "Path":
    from llmrun.system.paths import cache_folder

    return cache_folder() / cache


def _size_of(cache: Cache) -> int:
    total_bytes = 0
    for path in _folder_of(cache).rglob("*"):
        with contextlib.suppress(OSError):  # another process has just deleted it
            total_bytes += path.stat().st_size if path.is_file() else 0
    return total_bytes

"""Puts the report of `llmrun status` into words."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmrun.config.units import by_device, long_duration, size

_CACHE_CONTENTS = {"prefixes": "prefixes of prompts", "weights": "weights that clients have sent to the worker"}


def status_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for server in report["servers"]:
        yield from _server_lines(server)
    if not report["servers"]:
        yield "You run no server on this machine."
    for worker in report["workers"]:
        yield from worker_lines(worker)
    if not report["workers"]:
        yield "You run no paired worker on this machine."
    yield "Caches on disk, which `llmrun clean` frees:"
    for cache in report["caches"]:
        yield f"  {size(cache['size_bytes'])} of {_CACHE_CONTENTS[cache['name']]}, in {cache['path']}"


def worker_lines(worker: Mapping[str, Any]) -> Iterator[str]:
    if "error" in worker:
        yield worker["error"]
        return
    limit = "" if worker["limit_bytes"] is None else f"up to {size(worker['limit_bytes'])} of "
    state = f"lends {limit}{' and '.join(worker['devices'])}"
    if worker["state"] == "paused":
        left_s = worker["pause_left_s"]
        state = f"is paused for another {long_duration(left_s)}" if left_s else "is paused until `llmrun worker resume`"
    yield f"The worker {worker['name']} {state}, and holds{':' if worker['holdings'] else ' nothing.'}"
    for held in worker["holdings"]:
        yield f"  {held['model']} for {held['client']}: {by_device(held['held_bytes'])}"


def _server_lines(server: Mapping[str, Any]) -> Iterator[str]:
    if server["error"]:
        yield server["error"]
        return
    yield f"The server at {server['url']} holds{':' if server['models'] else ' no model.'}"
    for model in server["models"]:
        is_shared = model["loaded_as"] != model["name"]
        held = f"the same memory as {model['loaded_as']}" if is_shared else by_device(model["held_bytes"])
        yield f"  {model['name']}, {'paused' if model['paused'] else model['state']}{f': {held}' if held else ''}"
        reasons = [model["error"], *(worker["error"] for worker in model["workers"])]
        for reason in dict.fromkeys(each.partition("\n")[0] for each in reasons if each):
            yield f"    {reason}"
        for client in model["clients"]:
            count = client["requests"]
            use = f"{count} open request(s)" if count else f"last used {long_duration(client['idle_s'])} ago"
            yield f"    for {client['address']}: {use}"
    if server["presets_error"]:
        yield f"That server keeps its earlier presets. {server['presets_error']}"

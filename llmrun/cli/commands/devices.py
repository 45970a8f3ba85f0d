"""Implements `llmrun devices`, which lists this machine's devices, its workers' and those nearby."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from llmrun.cli.load_flags import Rpc
from llmrun.cli.output import print_table, say, show_log
from llmrun.cli.parameters import AsJson
from llmrun.config.flag_parsers import split_commas
from llmrun.config.units import size
from llmrun.errors import WorkerError

if TYPE_CHECKING:
    from llmrun.types.devices import Device
    from llmrun.types.workers import Worker

_HEADER = ("NAME", "KIND", "STATE", "FREE", "TOTAL", "LINK", "DESCRIPTION")
_MACHINES_HEADER = ("MACHINE", "LLMRUN", "LLAMA.CPP", "BACKEND", "BUILD")


class _Row(NamedTuple):
    """One device in the list. `--json` prints these fields, in this order."""

    name: str
    kind: str
    state: str  # "ready", "away" or "unpaired"
    description: str
    free_bytes: int | None = None
    total_bytes: int | None = None
    address: str | None = None
    round_trip_s: float | None = None


def devices(
    rpc: Rpc = None,
    local: Annotated[bool, typer.Option("--local", help="Leave out paired and nearby workers.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the devices that a model can use, under the names that -dev and --layers take, and workers nearby."""
    import json
    from concurrent.futures import ThreadPoolExecutor

    from llmrun.cluster.client.probe import probe_paired
    from llmrun.cluster.pairing import discovery
    from llmrun.cluster.pairing.peers import paired_workers
    from llmrun.planning.device_list import list_devices
    from llmrun.rpc.probe import probe_each
    from llmrun.toolchain.installation import this_installation
    from llmrun.types.devices import remote_devices
    from llmrun.types.workers import Worker

    show_log(verbose=False)
    peers = [] if local else paired_workers().all()
    endpoints = split_commas(rpc)
    with ThreadPoolExecutor() as threads:
        # Discovery listens for a while, so it runs beside the probes.
        nearby = threads.submit(lambda: [] if local else discovery.nearby())
        plain_answers = probe_each(endpoints)
        answers = dict(zip(endpoints, plain_answers, strict=True))
        answers.update(zip((peer.name for peer in peers), probe_paired(peers), strict=True))
        own_devices, commit = list_devices()

    workers = [each for each in answers.values() if isinstance(each, Worker)]
    ready = [_ready_row(device) for device in (*remote_devices(workers), *own_devices)]
    unavailable = [
        _Row(peer.name, "remote", "away", str(answers[peer.name]))
        for peer in peers
        if not isinstance(answers[peer.name], Worker)
    ]
    for seen in nearby.result():
        if any(peer.fingerprint.startswith(seen.pin) for peer in peers):
            continue
        for index, (description, total_bytes) in enumerate(seen.devices):
            name = f"{seen.name}/{index}" if len(seen.devices) > 1 else seen.name
            unavailable.append(
                _Row(name, "remote", "unpaired", description, total_bytes=total_bytes, address=seen.endpoints[0])
            )

    own = this_installation(commit)
    if as_json:
        machines = [(None, own), *((each.name, each.installation) for each in workers)]
        unknown = dict.fromkeys(own._fields)
        listing = {
            "devices": [row._asdict() for row in ready],
            "unavailable": [row._asdict() for row in unavailable],
            "machines": [{"worker": name, **(each._asdict() if each else unknown)} for name, each in machines],
        }
        print(json.dumps(listing, indent=2))
    else:
        print_table(_HEADER, map(_cells, (*ready, *unavailable)))
        print()
        print_table(_MACHINES_HEADER, [("this one", *own), *map(_machine_cells, workers)])
        if any(row.state == "unpaired" for row in unavailable):
            say("To use an unpaired worker, run `llmrun pair` on its machine, and paste here what that prints.")
    # A paired worker may be away, but one that was named on the command line is expected to answer.
    failures = [str(each) for each in plain_answers if isinstance(each, WorkerError)]
    if failures:
        raise WorkerError("\n".join(failures))


def _ready_row(device: "Device") -> _Row:
    free_bytes = int(min(device.free_bytes, device.cap_bytes))
    row = _Row(device.name, device.kind, "ready", device.description, free_bytes, device.total_bytes)
    worker = device.worker
    if worker is None:
        return row
    address = worker.paired.endpoint if worker.paired else worker.address
    return row._replace(address=address, round_trip_s=worker.round_trip_s)


def _machine_cells(worker: "Worker") -> tuple[str, ...]:
    return worker.name, *(worker.installation or ("?", "?", "?", worker.why_no_installation))


def _cells(row: _Row) -> tuple[str, ...]:
    free = "" if row.free_bytes is None else size(row.free_bytes)
    total = "" if row.total_bytes is None else size(row.total_bytes)
    link = []
    if row.address:
        link.append(row.address)
    if row.round_trip_s:
        link.append(f"{1000 * row.round_trip_s:.1f} ms")
    return row.name, row.kind, row.state, free, total, ", ".join(link), row.description

"""`llmrun devices`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.load_flags import Rpc
from llmrun.cli.output import print_table, say, show_log
from llmrun.cli.parameters import AsJson
from llmrun.config.flag_parsers import split_commas
from llmrun.config.units import size
from llmrun.errors import WorkerError

if TYPE_CHECKING:
    from llmrun.types.devices import Device

Row = dict[str, Any]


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
    from llmrun.planning.device_list import local_devices
    from llmrun.rpc.probe import probe_each
    from llmrun.types.devices import remote_devices
    from llmrun.types.workers import Worker

    show_log(verbose=False)
    peers, names = [] if local else paired_workers().all(), split_commas(rpc)
    with ThreadPoolExecutor() as threads:
        nearby = threads.submit(lambda: [] if local else discovery.nearby())
        plain = probe_each(names)
        answers = dict(zip((*names, *(peer.name for peer in peers)), (*plain, *probe_paired(peers)), strict=True))
        own = local_devices()
    rows = [*map(_present, (*remote_devices(each for each in answers.values() if isinstance(each, Worker)), *own))]
    others = [
        _row(peer.name, "away", str(answers[peer.name])) for peer in peers if not isinstance(answers[peer.name], Worker)
    ]
    for seen in nearby.result():
        if not any(peer.fingerprint.startswith(seen.pin) for peer in peers):
            others += (
                _row(
                    seen.name + f"/{index}" * (len(seen.devices) > 1), "unpaired", what, None, total, seen.endpoints[0]
                )
                for index, (what, total) in enumerate(seen.devices)
            )
    if as_json:
        print(json.dumps({"devices": rows, "unavailable": others}, indent=2))
    else:
        print_table(("NAME", "KIND", "STATE", "FREE", "TOTAL", "LINK", "DESCRIPTION"), map(_cells, (*rows, *others)))
        if any(row["state"] == "unpaired" for row in others):
            say("To use an unpaired worker, run `llmrun pair` on its machine, and paste here what that prints.")
    if failures := [str(each) for each in plain if isinstance(each, WorkerError)]:
        raise WorkerError("\n".join(failures))


def _present(device: "Device") -> Row:
    free_bytes = int(min(device.free_bytes, device.cap_bytes))
    row = _row(device.name, "ready", device.description, free_bytes, device.total_bytes) | {"kind": device.kind}
    if worker := device.worker:
        row |= {
            "address": worker.paired.endpoint if worker.paired else worker.address,
            "round_trip_s": worker.round_trip_s,
        }
    return row


def _row(
    name: str,
    state: str,
    description: str,
    free: int | None = None,
    total: int | None = None,
    address: str | None = None,
) -> Row:
    memory, link = {"free_bytes": free, "total_bytes": total}, {"address": address, "round_trip_s": None}
    return {"name": name, "kind": "remote", "state": state, "description": description, **memory, **link}


def _cells(row: Row) -> tuple[str, ...]:
    memory = ("" if row[key] is None else size(row[key]) for key in ("free_bytes", "total_bytes"))
    link = filter(None, (row["address"], row["round_trip_s"] and f"{1000 * row['round_trip_s']:.1f} ms"))
    return row["name"], row["kind"], row["state"], *memory, ", ".join(link), row["description"]

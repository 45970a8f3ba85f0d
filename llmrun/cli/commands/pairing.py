"""`llmrun pair` and `llmrun unpair`."""

from typing import TYPE_CHECKING, Annotated

import typer

from llmrun.cli.output import say, show_log
from llmrun.cli.parameters import value_flag
from llmrun.errors import ArgumentError, WorkerError, did_you_mean

if TYPE_CHECKING:
    from llmrun.cluster.worker.state import WorkerState


def pair(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CODE]", help="From `llmrun worker`. Without one, this machine's worker gets a new code."
        ),
    ] = None,
    address: Annotated[
        str | None,
        value_flag("--address", metavar="HOST:PORT", help="Where the worker is, if not where the code says."),
    ] = None,
) -> None:
    """Use another machine's worker from now on."""
    from llmrun.cluster.client import pair
    from llmrun.cluster.client.probe import probe_paired
    from llmrun.cluster.worker.state import WorkerState
    from llmrun.config.units import size
    from llmrun.types.devices import remote_devices

    show_log(verbose=False)
    if not words:
        running = [(each, bound) for each in WorkerState.all() if each.is_running and (bound := each.bound)]
        if address is not None or not running:
            raise ArgumentError("Give the code that `llmrun worker` printed on the other machine: llmrun pair CODE.")
        for station, bound in running:
            show_code(station, bound)
        return
    peer = pair.pair(" ".join(words).rpartition("llmrun pair")[2], address)  # the whole line will do too
    (answer,) = probe_paired([peer])
    if isinstance(answer, WorkerError):
        raise WorkerError(f"Paired with {peer.name}, but it can't be used yet. {answer}")
    lent = (f"{size(min(each.free_bytes, each.cap_bytes))} of {each.description}" for each in remote_devices([answer]))
    say(f"Paired with {peer.name}, which lends {' and '.join(lent)}. chat, serve and plan will consider it.")


def unpair(name: Annotated[str, typer.Argument(help="A worker, or a client of this machine's worker.")]) -> None:
    """Withdraw a pairing, from either side."""
    from llmrun.cluster.client import pair
    from llmrun.cluster.pairing.peers import paired_workers
    from llmrun.cluster.worker.state import WorkerState

    show_log(verbose=False)
    workers = paired_workers().all()
    clients = [(station, client) for station in WorkerState.all() for client in station.clients.all()]
    withdrawn = [(station, client) for station, client in clients if client.name.casefold() == name.casefold()]
    if worker := next((each for each in workers if each.name.casefold() == name.casefold()), None):
        heard = pair.unpair(worker)
        unheard = " It didn't answer, so it still admits this machine until `llmrun unpair` is run there."
        say(f"The worker {worker.name} is no longer used.{unheard * (not heard)}")
        if any(client in station.clients.all() for station, client in withdrawn):
            say(f"{name} is also a client of this machine's worker. Run this again to withdraw that too.")
        return
    if not withdrawn:
        names = sorted({each.name for each in (*workers, *(client for _, client in clients))})
        known = f"This machine is paired with: {', '.join(names)}." if names else "This machine has no pairings."
        raise ArgumentError(f"Nothing is paired as {name!r}.{did_you_mean(name, names)} {known}")
    for station, client in withdrawn:
        station.clients.remove(client)
        say(f"{client.name} may no longer use the worker {station.name}.")


def show_code(station: "WorkerState", bound: tuple[str, int]) -> None:
    from llmrun.cluster.worker.state import CODE_LIFE_S

    code = station.invite(bound)
    say(
        f"To use {station.name} from another machine, run this there within {CODE_LIFE_S // 60} minutes. It works once."
    )
    print(f"llmrun pair {code}", flush=True)

"""Implements `llmrun pair` and `llmrun unpair`, on the client's machine and on the worker's."""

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
        for state, bound in running:
            show_code(state, bound)
        return
    code = " ".join(words).rpartition("llmrun pair")[2]  # a user may paste the whole line that the worker printed
    peer = pair.pair(code, address)
    (answer,) = probe_paired([peer])
    if isinstance(answer, WorkerError):
        raise WorkerError(f"Paired with {peer.name}, but it can't be used yet. {answer}")
    offered = (
        f"{size(min(each.free_bytes, each.cap_bytes))} of {each.description}" for each in remote_devices([answer])
    )
    say(f"Paired with {peer.name}, which lends {' and '.join(offered)}. chat, serve and plan will consider it.")


def unpair(name: Annotated[str, typer.Argument(help="A worker, or a client of this machine's worker.")]) -> None:
    """Withdraw a pairing, from either side."""
    from llmrun.cluster.client import pair
    from llmrun.cluster.pairing.peers import paired_workers
    from llmrun.cluster.worker.state import WorkerState

    show_log(verbose=False)
    workers = paired_workers().all()
    clients = [(state, client) for state in WorkerState.all() for client in state.clients.all()]
    withdrawn = [(state, client) for state, client in clients if client.name.casefold() == name.casefold()]
    worker = next((each for each in workers if each.name.casefold() == name.casefold()), None)
    if worker:
        message = f"The worker {worker.name} is no longer used."
        worker_answered = pair.unpair(worker)
        if not worker_answered:
            message += " It didn't answer, so it still admits this machine until `llmrun unpair` is run there."
        say(message)
        # Two machines may lend to each other under the same names. One call withdraws one direction.
        if any(client in state.clients.all() for state, client in withdrawn):
            say(f"{name} is also a client of this machine's worker. Run this again to withdraw that too.")
        return
    if not withdrawn:
        names = sorted({each.name for each in (*workers, *(client for _, client in clients))})
        known = f"This machine is paired with: {', '.join(names)}." if names else "This machine has no pairings."
        raise ArgumentError(f"Nothing is paired as {name!r}.{did_you_mean(name, names)} {known}")
    for state, client in withdrawn:
        state.clients.remove(client)
        say(f"{client.name} may no longer use the worker {state.name}.")


def show_code(state: "WorkerState", bound: tuple[str, int]) -> None:
    """Gives a worker that listens at `bound` a new pairing code, and prints the command that uses it."""
    from llmrun.cluster.worker.state import CODE_LIFE_S

    code = state.invite(bound)
    say(f"To use {state.name} from another machine, run this there within {CODE_LIFE_S // 60} minutes. It works once.")
    print(f"llmrun pair {code}", flush=True)

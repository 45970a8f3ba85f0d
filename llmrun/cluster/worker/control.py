"""This module lets a command reach this machine's running workers.

It connects to a worker's own port, and proves that it is the owner by using the worker's own key.
"""

import contextlib
import socket
import ssl

from llmrun.cluster.pairing.identity import peer_fingerprint
from llmrun.cluster.wire import messages
from llmrun.cluster.worker.state import WorkerState
from llmrun.errors import Error, WorkerError

_ANSWER_S = 30  # a pause answers once the memory is free
_STATUS_S = 3


def ask(state: WorkerState, op: str, **arguments: object) -> messages.Message:
    """Returns the status of a running worker, once it has carried out one of `OwnerControls`' requests."""
    try:
        if not state.bound:
            raise ConnectionError("it is still starting")
        host, port = state.bound
        address = ("127.0.0.1" if host == "0.0.0.0" else host, port)
        with (
            socket.create_connection(address, _STATUS_S if op == "status" else _ANSWER_S) as tcp,
            state.identity.as_client().wrap_socket(tcp) as connection,
        ):
            if peer_fingerprint(connection) != state.owner.fingerprint:
                raise ConnectionError("another program has its port")
            messages.receive(connection)  # This names its build.
            messages.send(connection, op=op, **arguments)
            return {"name": state.name, "address": f"{host}:{port}", **messages.receive(connection)}
    except OSError as error:
        cause = "it runs an older llmrun" if isinstance(error, ssl.SSLError) else error.strerror or error
        raise WorkerError(f"The worker {state.name} doesn't answer: {cause}. Start it again.") from None


def running_workers() -> list[messages.Message]:
    """Returns the status of each paired worker that this user runs here. One that doesn't answer has an `error`."""
    statuses = []
    with contextlib.suppress(Error, OSError):
        for state in WorkerState.all():
            if state.is_running:
                try:
                    statuses.append(ask(state, "status"))
                except WorkerError as error:
                    statuses.append({"name": state.name, "state": "silent", "error": str(error)})
    return statuses

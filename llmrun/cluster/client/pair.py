"""A client's side of making and withdrawing pairings."""

import contextlib
import ssl

from llmrun.cluster.client import connect
from llmrun.cluster.pairing.code import Code
from llmrun.cluster.pairing.identity import anonymous_client, identity_in
from llmrun.cluster.pairing.peers import Peer, checked_name, client_folder, machine_name, paired_workers
from llmrun.cluster.wire import messages
from llmrun.errors import ArgumentError, WorkerError
from llmrun.system.sockets import split_endpoint

_DEADLINE_S = 5.0


def pair(text: str, address: str | None = None) -> Peer:
    code = Code.parse(text)
    if address is not None:
        split_endpoint(address)
    endpoints = code.endpoints if address is None else (address,)
    certificate = identity_in(client_folder()).certificate
    try:
        connection, endpoint = connect.find(endpoints, code.pin, anonymous_client(), _DEADLINE_S)
    except WorkerError as error:
        raise WorkerError(f"The worker {error}. If it is elsewhere, add --address HOST:PORT.") from None
    with connection:
        try:
            theirs = ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True) or b"")
            messages.send(connection, op="pair", secret=code.secret, name=machine_name(), certificate=certificate)
            name = checked_name(messages.receive(connection).get("name"))
        except (OSError, ArgumentError) as error:
            raise WorkerError(f"Pairing failed: {connect.cause_of(error)}. Try again, with a new code.") from None
    return paired_workers().add(Peer(name, theirs, tuple(dict.fromkeys((endpoint, *endpoints)))))


def unpair(worker: Peer) -> bool:
    """Says whether the worker heard of it."""
    paired_workers().remove(worker)
    with contextlib.suppress(OSError, WorkerError):
        connection, _ = connect.find(worker.endpoints, worker.fingerprint, identity_in(client_folder()).as_client())
        with connection:
            messages.send(connection, op="unpair")
            messages.receive(connection)
            return True
    return False

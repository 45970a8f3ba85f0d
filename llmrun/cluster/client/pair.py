"""This module makes and withdraws pairings, from the client's side."""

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
    """Pairs with the worker whose pairing code is `text`, and returns it as it is stored.

    `address` takes the place of the addresses in the code. Raises ArgumentError for a malformed code or address, and
    WorkerError if the worker can't be reached or refuses.
    """
    code = Code.parse(text)
    if address is not None:
        split_endpoint(address)  # This raises for a malformed one.
    endpoints = code.endpoints if address is None else (address,)
    own_certificate = identity_in(client_folder()).certificate
    try:
        connection, endpoint = connect.find(endpoints, code.pin, anonymous_client(), _DEADLINE_S)
    except WorkerError as error:
        raise WorkerError(f"The worker {error}. If it is elsewhere, add --address HOST:PORT.") from None
    with connection:  # The certificate has matched the code, so a machine in the middle can't get the secret.
        try:
            worker_certificate = ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True) or b"")
            messages.send(connection, op="pair", secret=code.secret, name=machine_name(), certificate=own_certificate)
            name = checked_name(messages.receive(connection).get("name"))
        except (OSError, ArgumentError) as error:
            raise WorkerError(f"Pairing failed: {connect.cause_of(error)}. Try again, with a new code.") from None
    known_endpoints = tuple(dict.fromkeys((endpoint, *endpoints)))  # The one that answered goes first, once.
    return paired_workers().add(Peer(name, worker_certificate, known_endpoints))


def unpair(worker: Peer) -> bool:
    """Forgets the worker, and asks it to forget this client. Returns whether the worker answered."""
    paired_workers().remove(worker)
    with contextlib.suppress(OSError, WorkerError):
        context = identity_in(client_folder()).as_client()
        connection, _ = connect.find(worker.endpoints, worker.fingerprint, context)
        with connection:
            messages.send(connection, op="unpair")
            messages.receive(connection)
            return True
    return False

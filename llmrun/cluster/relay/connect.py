"""This module opens the connections to one worker, and answers a paired worker's heartbeats."""

import socket
import ssl
from typing import NamedTuple, NoReturn

from llmrun.cluster.client import connect
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import client_folder
from llmrun.cluster.wire import messages
from llmrun.system.sockets import split_endpoint
from llmrun.types.workers import Paired, RelayConfig, Worker

SILENCE_S = 8.0  # for a worker to accept a connection, and for a paired one between heartbeats


class Opened(NamedTuple):
    """The connections to a worker. Only a paired one has features and heartbeats."""

    rpc: socket.socket
    features: list[str] | None = None
    heartbeats: "Heartbeats | None" = None


class Heartbeats:
    """Owns the connection that keeps a session alive. The worker's heartbeats don't wait for what it computes."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self._connection = connection
        self.count = 0

    def answer_for_ever(self) -> NoReturn:
        """Raises WorkerError when the worker ends the session."""
        self._connection.settimeout(None)
        while True:
            messages.receive(self._connection)
            self.count += 1
            messages.send(self._connection)


def open_connections(worker: Worker, config: RelayConfig) -> Opened:
    """Connects to a plain worker, or opens a session on a paired one."""
    if not worker.paired:
        connection = socket.create_connection(split_endpoint(worker.address), SILENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Opened(connection)
    context = identity_in(client_folder()).as_client()
    heartbeats, _ = _open(worker.paired, context, op="hold", session=config.session_id, purpose=config.purpose)
    rpc, accepted = _open(worker.paired, context, op="rpc", session=config.session_id)
    return Opened(rpc, messages.features_in(accepted), Heartbeats(heartbeats))


def _open(paired: Paired, context: ssl.SSLContext, **request: object) -> tuple[ssl.SSLSocket, messages.Message]:
    """Returns a new connection, and the message with which the worker has accepted the request."""
    connection = connect.connect(paired.endpoint, paired.fingerprint, context, SILENCE_S)
    messages.receive(connection)  # This names the worker's build, which the probe has checked.
    messages.send(connection, **request)
    return connection, messages.receive(connection)  # This raises if the worker refuses.

"""Asks paired workers what they can lend now."""

import contextlib
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from llmrun.cluster.client import connect
from llmrun.cluster.client.tunnel import ended_sessions
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import Peer, client_folder, paired_workers
from llmrun.cluster.wire import messages
from llmrun.errors import Error, WorkerError
from llmrun.rpc.protocol import MAX_WORKER_DEVICES
from llmrun.types.workers import Paired, Worker

_ANSWER_DEADLINE_S = 20.0  # once it has shown life. Asking a GPU for its free memory starts a process.
_KEPT_ENDPOINTS = 4


def probe_paired(peers: Sequence[Peer], briefly: bool = False) -> list[Worker | WorkerError]:
    """All at once. `briefly` spares a worker asking its GPUs, so its figures may be old."""
    if not peers:
        return []
    context = identity_in(client_folder()).as_client()
    with ThreadPoolExecutor(len(peers), "llmrun_roll_call") as threads:
        return list(threads.map(lambda peer: _call(peer, context, briefly), peers))


def _call(peer: Peer, context: ssl.SSLContext, briefly: bool) -> Worker | WorkerError:
    try:
        connection, endpoint = connect.find(peer.endpoints, peer.fingerprint, context)
        with connection:
            _note_endpoint(peer, endpoint)
            return _interview(peer, connection, endpoint, briefly)
    except WorkerError as error:
        return WorkerError(f"Worker {peer.name} {error}.")
    except OSError as error:
        if isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
            return WorkerError(
                f"Worker {peer.name} has withdrawn the pairing. Pair again, or run `llmrun unpair {peer.name}`."
            )
        return WorkerError(f"Worker {peer.name} gave no answer: {connect.cause_of(error)}.")
    except (KeyError, TypeError, ValueError, OverflowError):
        return WorkerError(f"Worker {peer.name} gave an answer that can't be read. Run the same llmrun on both.")


def _interview(peer: Peer, connection: ssl.SSLSocket, endpoint: str, briefly: bool) -> Worker:
    # It speaks first, so that its refusal of our certificate isn't lost to a reset.
    if (theirs := messages.receive(connection)["build"]) != messages.build():
        raise WorkerError(
            f"runs {messages.text(theirs)}, and this machine {messages.build()}. Update llmrun to the same version on "
            "both, and start the worker again"
        )
    started = time.perf_counter()
    messages.send(connection, op="describe", ended=ended_sessions(), briefly=briefly)
    messages.receive(connection)
    round_trip_s = time.perf_counter() - started
    connection.settimeout(_ANSWER_DEADLINE_S)
    answer = messages.receive(connection)
    if not 1 <= len(devices := answer["devices"]) <= MAX_WORKER_DEVICES:
        raise ValueError
    paired = Paired(
        endpoint,
        peer.fingerprint,
        messages.text(answer["machine"]),
        tuple(messages.text(each["description"]) for each in devices),
        tuple(_bytes(each["lendable_bytes"]) for each in devices),
        _holders(answer),
    )
    memory = tuple((_bytes(each["free_bytes"]), _bytes(each["total_bytes"])) for each in devices)
    cpus = tuple(index for index, each in enumerate(devices) if each["is_cpu"])
    return Worker(peer.name, "", memory, cpus, paired, round_trip_s)


def _holders(answer: messages.Message) -> tuple[tuple[str, int], ...]:
    """Returns who holds the worker's memory, largest first. An older worker leaves the field out."""
    holders = [(messages.text(each["name"]), _bytes(each["held_bytes"])) for each in answer.get("holders", ())]
    return tuple(sorted(holders, key=lambda holder: holder[1], reverse=True))


def _bytes(value: int) -> int:
    return min(max(0, int(value)), 2**60)


def _note_endpoint(peer: Peer, endpoint: str) -> None:
    if endpoint not in peer.endpoints:
        with contextlib.suppress(Error):  # mDNS will find it again
            paired_workers().update(replace(peer, endpoints=(endpoint, *peer.endpoints)[:_KEPT_ENDPOINTS]))

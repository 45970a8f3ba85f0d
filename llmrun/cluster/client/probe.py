"""This module asks paired workers which devices and how much memory they can offer now."""

import contextlib
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from llmrun.cluster.client import connect
from llmrun.cluster.client.sessions import ended_sessions
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import Peer, client_folder, paired_workers
from llmrun.cluster.wire import messages
from llmrun.errors import Error, WorkerError
from llmrun.rpc.protocol import MAX_WORKER_DEVICES
from llmrun.types.installation import Installation
from llmrun.types.workers import Paired, Worker

# A worker has this long to describe itself once it has acknowledged, since asking its GPUs starts a process.
_ANSWER_DEADLINE_S = 20.0
_KEPT_ENDPOINTS = 4
_MAX_BYTES = 2**60


def probe_paired(peers: Sequence[Peer], briefly: bool = False) -> list[Worker | WorkerError]:
    """Asks all the workers at once, and returns for each its description or the error that says why it gave none.

    With `briefly`, a worker doesn't ask its GPUs, so their figures may be old.
    """
    if not peers:
        return []
    context = identity_in(client_folder()).as_client()
    with ThreadPoolExecutor(len(peers), "llmrun_probe") as threads:
        return list(threads.map(lambda peer: _probe_one(peer, context, briefly), peers))


def _probe_one(peer: Peer, context: ssl.SSLContext, briefly: bool) -> Worker | WorkerError:
    """Probes one worker. Whatever goes wrong is returned as an error that names it."""
    try:
        connection, endpoint = connect.find(peer.endpoints, peer.fingerprint, context)
        with connection:
            _remember_endpoint(peer, endpoint)
            return _describe(peer, connection, endpoint, briefly)
    except WorkerError as error:
        return type(error)(f"Worker {peer.name} {error}.")
    except OSError as error:
        if isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):  # It refused our certificate.
            return WorkerError(
                f"Worker {peer.name} has withdrawn the pairing. Pair again, or run `llmrun unpair {peer.name}`."
            )
        return WorkerError(f"Worker {peer.name} gave no answer: {connect.cause_of(error)}.")
    except (KeyError, TypeError, ValueError, OverflowError):
        return WorkerError(f"Worker {peer.name} gave an answer that can't be read. Run the same llmrun on both.")


def _describe(peer: Peer, connection: ssl.SSLSocket, endpoint: str, briefly: bool) -> Worker:
    """Checks the worker's build, and reads its description. Every field is another machine's data, and is cleaned."""
    # The worker speaks first, so that its refusal of our certificate isn't lost to a reset.
    worker_build = messages.receive(connection)["build"]
    if worker_build != messages.build():
        raise WorkerError(
            f"runs {messages.text(worker_build)}, and this machine {messages.build()}. Update llmrun to the same "
            "version on both, and start the worker again"
        )
    started = time.perf_counter()
    messages.send(connection, op="describe", ended=ended_sessions(), briefly=briefly)
    messages.receive(connection)  # The worker acknowledges at once, before it measures its devices.
    round_trip_s = time.perf_counter() - started
    connection.settimeout(_ANSWER_DEADLINE_S)
    answer = messages.receive(connection)
    devices = answer["devices"]
    if not 1 <= len(devices) <= MAX_WORKER_DEVICES:
        raise ValueError(f"it has {len(devices)} devices")
    paired = Paired(
        endpoint=endpoint,
        fingerprint=peer.fingerprint,
        machine=messages.text(answer["machine"]),
        descriptions=tuple(messages.text(each["description"]) for each in devices),
        lendable_bytes=tuple(_clamped_bytes(each["lendable_bytes"]) for each in devices),
        holders=_holders(answer),
        sends_top_logits=messages.TOP_LOGITS in messages.features_in(answer),
        installation=_installation(answer),
        limit_bytes=_MAX_BYTES if answer.get("limit_bytes") is None else _clamped_bytes(answer["limit_bytes"]),
    )
    memory = tuple((_clamped_bytes(each["free_bytes"]), _clamped_bytes(each["total_bytes"])) for each in devices)
    cpus = tuple(index for index, each in enumerate(devices) if each["is_cpu"])
    return Worker(peer.name, address="", memory_bytes=memory, cpus=cpus, paired=paired, round_trip_s=round_trip_s)


def _holders(answer: messages.Message) -> tuple[tuple[str, int], ...]:
    """Returns who holds the worker's memory, largest first. An older worker leaves the field out."""
    holders = [(messages.text(each["name"]), _clamped_bytes(each["held_bytes"])) for each in answer.get("holders", ())]
    return tuple(sorted(holders, key=lambda holder: holder[1], reverse=True))


def _installation(answer: messages.Message) -> Installation | None:
    """Returns the software that the worker runs. An older worker leaves the field out."""
    fields = answer.get("installation")
    return Installation(*(messages.text(fields[name]) for name in Installation._fields)) if fields else None


def _clamped_bytes(value: int) -> int:
    return min(max(0, int(value)), _MAX_BYTES)


def _remember_endpoint(peer: Peer, endpoint: str) -> None:
    """Stores an endpoint that mDNS has found, so that the next probe needs no query."""
    if endpoint in peer.endpoints:
        return
    endpoints = (endpoint, *peer.endpoints)[:_KEPT_ENDPOINTS]
    with contextlib.suppress(Error):  # mDNS will find it again.
        paired_workers().update(replace(peer, endpoints=endpoints))

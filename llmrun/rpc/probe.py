"""Asks plain workers for their version and devices, with a deadline.

llama.cpp's own client has no timeout, and aborts on a bad answer, so it only ever gets a worker that was probed.
"""

import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from llmrun.errors import ArgumentError, SilentWorkerError, WorkerError
from llmrun.rpc import frames
from llmrun.rpc.protocol import CAPABILITY_BYTES, CPU_ALIGNMENT, MAX_WORKER_DEVICES, NO_SIZE_LIMIT, PROTOCOL, Command
from llmrun.system.sockets import split_endpoint
from llmrun.types.workers import Worker

DEADLINE_S = 5.0  # a worker whose client has just left first finishes its step and frees its memory

_JOIN_GRACE_S = 0.2  # for a probe that met its deadline to record why
_HELLO_SIZES = range(3, 256)  # other versions answer with other lengths, but all begin with the version's three bytes


class _DeviceAnswer(NamedTuple):
    """Holds what a worker says of one of its devices."""

    free_bytes: int
    total_bytes: int
    alignment_bytes: int
    max_buffer_bytes: int

    @property
    def is_cpu(self) -> bool:
        return self.alignment_bytes == CPU_ALIGNMENT and self.max_buffer_bytes == NO_SIZE_LIMIT


def probe(endpoints: Sequence[str], deadline_s: float = DEADLINE_S) -> list[Worker]:
    """Returns all the workers, or raises a WorkerError that names each one that failed."""
    results = probe_each(endpoints, deadline_s)
    if failures := [str(result) for result in results if isinstance(result, WorkerError)]:
        raise WorkerError("\n".join(failures))
    return [result for result in results if isinstance(result, Worker)]


def probe_each(endpoints: Sequence[str], deadline_s: float = DEADLINE_S) -> list[Worker | WorkerError]:
    """Returns a worker or an error for each endpoint. Raises ArgumentError if two resolve to the same address.

    It probes all at once, and holds every connection until the last has answered. A worker serves one client at a
    time, so one that is listed under two different addresses shows up here as busy, where llama.cpp would wait for
    itself for ever.
    """
    deadline = time.monotonic() + deadline_s
    probes = [_Probe(endpoint, deadline) for endpoint in endpoints]
    try:
        for each in probes:
            each.join(max(0.0, deadline - time.monotonic()) + _JOIN_GRACE_S)
    finally:
        for each in probes:
            each.connection.close()
    endpoint_at: dict[str, str] = {}  # by numeric address
    for each in probes:
        if each.address in endpoint_at:
            raise ArgumentError(f"{endpoint_at[each.address]} and {each.endpoint} are the same worker. List it once.")
        if each.address:
            endpoint_at[each.address] = each.endpoint
    return [each.result for each in probes]


class _Probe(threading.Thread):
    """One worker's probe, which starts at once. It is a thread because looking up a name has no timeout.

    `result` is valid at any time, so the caller may give up on the thread. The caller closes `connection`.
    """

    def __init__(self, endpoint: str, deadline: float) -> None:
        super().__init__(daemon=True)
        self.endpoint = endpoint
        self.address = ""  # numeric, once the name has been looked up
        self.result: Worker | WorkerError = self._error("can't be found: looking up its name timed out. Use its IP")
        self._host, self._port = split_endpoint(endpoint)
        self._deadline = deadline
        self.connection = socket.socket()
        self.start()

    def run(self) -> None:
        try:
            self._connect()
            self.result = self._handshake()
        except WorkerError as error:
            self.result = error

    def _error(self, what: str, kind: type[WorkerError] = WorkerError) -> WorkerError:
        return kind(f"Worker {self.endpoint} {what}.")

    def _connect(self) -> None:
        try:
            ip = socket.gethostbyname(self._host)
        except (OSError, UnicodeError):
            raise self._error(f"can't be found: {self._host} has no IPv4 address. Check the spelling") from None
        self.address = f"{ip}:{self._port}"
        try:
            self._set_timeout()
            self.connection.connect((ip, self._port))
        except ConnectionRefusedError:
            raise self._error(
                "refused the connection. Start `llmrun worker --plain` there, and check its --listen address"
            ) from None
        except TimeoutError:
            raise self._error(
                "timed out: it is off, behind a firewall, or busy with other clients. Check it, or leave it out",
                SilentWorkerError,
            ) from None
        except OSError as error:
            raise self._error(f"can't be reached: {error.strerror}. Check the address and the network") from None

    def _handshake(self) -> Worker:
        """Returns the worker as it describes itself, or raises WorkerError."""
        try:
            hello = self._request(Command.HELLO, bytes(CAPABILITY_BYTES), _HELLO_SIZES)
            version = tuple(hello[:3])
            # llama.cpp ignores the patch number, although it is all that changes with the table of operations.
            if version != PROTOCOL:
                theirs = ".".join(map(str, version))
                ours = ".".join(map(str, PROTOCOL))
                raise self._error(
                    f"speaks RPC version {theirs}, and this build {ours}. Run the same llmrun on both machines"
                )
            started = time.perf_counter()
            (count,) = struct.unpack("<I", self._request(Command.DEVICE_COUNT, b"", answer_sizes=[4]))
            round_trip_s = time.perf_counter() - started
            if not 1 <= count <= MAX_WORKER_DEVICES:
                raise self._error(f"reports {count} devices. Restart it with a device to lend")
            devices = [self._describe(index) for index in range(count)]
        except TimeoutError:
            raise self._error(
                "accepted the connection but did not answer in time. It is busy (a plain worker serves one client "
                "at a time), frozen, or not a worker. Stop its other client, or check the address",
                SilentWorkerError,
            ) from None
        except (OSError, EOFError):
            raise self._error(
                "closed the connection in the handshake. It runs another version of llama.cpp, or is not a worker. "
                "Run the same llmrun on both machines"
            ) from None
        return Worker(
            name=self.endpoint,
            address=self.address,
            memory_bytes=tuple((each.free_bytes, each.total_bytes) for each in devices),
            cpus=tuple(index for index, each in enumerate(devices) if each.is_cpu),
            round_trip_s=round_trip_s,
        )

    def _describe(self, index: int) -> _DeviceAnswer:
        """Asks three things about a device in one round trip."""
        payload = struct.pack("<I", index)
        commands = (Command.GET_DEVICE_MEMORY, Command.GET_ALIGNMENT, Command.GET_MAX_SIZE)
        self.connection.sendall(b"".join(frames.request(command, payload) for command in commands))
        free_bytes, total_bytes = struct.unpack("<QQ", self._read_answer(sizes=[16]))
        (alignment_bytes,) = struct.unpack("<Q", self._read_answer(sizes=[8]))
        (max_buffer_bytes,) = struct.unpack("<Q", self._read_answer(sizes=[8]))
        return _DeviceAnswer(free_bytes, total_bytes, alignment_bytes, max_buffer_bytes)

    def _request(self, command: Command, payload: bytes, answer_sizes: Sequence[int]) -> bytes:
        self.connection.sendall(frames.request(command, payload))
        return self._read_answer(answer_sizes)

    def _read_answer(self, sizes: Sequence[int]) -> bytes:
        """Returns the next answer's payload. Raises WorkerError if its length is not among `sizes`."""
        size = frames.read_length(self)
        if size not in sizes:
            raise self._error("answers with something other than ggml's RPC. Check the port")
        return self.read(size)

    def read(self, size: int) -> bytes:
        """Returns exactly that many bytes. Raises EOFError or OSError if they don't come in time."""
        data = b""
        while len(data) < size:
            self._set_timeout()
            more = self.connection.recv(size - len(data))
            if not more:
                raise EOFError
            data += more
        return data

    def _set_timeout(self) -> None:
        """Gives the next socket call the time that is left. It is never 0, which would mean non-blocking."""
        self.connection.settimeout(max(0.001, self._deadline - time.monotonic()))

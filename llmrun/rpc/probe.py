"""Asks plain workers who they are, with a deadline. llama.cpp's own client has none, and aborts on a bad answer."""

import socket
import struct
import threading
import time
from collections.abc import Sequence

from llmrun.errors import ArgumentError, SilentWorkerError, WorkerError
from llmrun.rpc.protocol import CAPABILITY_BYTES, CPU_ALIGNMENT, MAX_WORKER_DEVICES, NO_SIZE_LIMIT, PROTOCOL, Command
from llmrun.system.sockets import split_endpoint
from llmrun.types.workers import Worker

DEADLINE_S = 5.0  # a worker whose client has just left first finishes its step and frees its memory


def probe(endpoints: Sequence[str], deadline_s: float = DEADLINE_S) -> list[Worker]:
    """All the workers, or an error that names each one that failed."""
    results = probe_each(endpoints, deadline_s)
    if failures := [str(result) for result in results if isinstance(result, WorkerError)]:
        raise WorkerError("\n".join(failures))
    return [result for result in results if isinstance(result, Worker)]


def probe_each(endpoints: Sequence[str], deadline_s: float = DEADLINE_S) -> list[Worker | WorkerError]:
    """Probes all at once, and holds every connection until the last has answered.

    A worker serves one client at a time, so one that is listed under two addresses shows up here as busy,
    where llama.cpp would wait for itself for ever.
    """
    deadline = time.monotonic() + deadline_s
    probes = [_Probe(endpoint, deadline) for endpoint in endpoints]
    try:
        for each in probes:
            each.join(max(0.0, deadline - time.monotonic()) + 0.2)
    finally:
        for each in probes:
            each.connection.close()
    names: dict[str, str] = {}
    for each in probes:
        if each.address in names:
            raise ArgumentError(f"{names[each.address]} and {each.endpoint} are the same worker. List it once.")
        if each.address:
            names[each.address] = each.endpoint
    return [each.result for each in probes]


class _Probe(threading.Thread):
    """A thread, because looking up a name has no timeout."""

    def __init__(self, endpoint: str, deadline: float) -> None:
        super().__init__(daemon=True)
        self.endpoint = endpoint
        self.address = ""
        self.result: Worker | WorkerError = self._error("can't be found: looking up its name timed out. Use its IP")
        self._host, self._port = split_endpoint(endpoint)
        self._deadline = deadline
        self.connection = socket.socket()
        self.start()

    def run(self) -> None:
        try:
            self._connect()
            self.result = self._interview()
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
            self._arm()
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

    def _interview(self) -> Worker:
        try:
            version = tuple(self._ask(Command.HELLO, bytes(CAPABILITY_BYTES), range(3, 256))[:3])
            # llama.cpp ignores the patch number, although it is all that changes with the table of operations.
            if version != PROTOCOL:
                theirs, ours = (".".join(map(str, each)) for each in (version, PROTOCOL))
                raise self._error(
                    f"speaks RPC version {theirs}, and this build {ours}. Run the same llmrun on both machines"
                )
            started = time.perf_counter()
            (count,) = struct.unpack("<I", self._ask(Command.DEVICE_COUNT, b"", [4]))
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
        cpus = tuple(index for index, each in enumerate(devices) if each[2:] == (CPU_ALIGNMENT, NO_SIZE_LIMIT))
        return Worker(
            self.endpoint, self.address, tuple((each[0], each[1]) for each in devices), cpus, None, round_trip_s
        )

    def _describe(self, index: int) -> tuple[int, ...]:
        """Free and total memory, alignment and largest buffer, in one round trip."""
        questions = (Command.GET_DEVICE_MEMORY, Command.GET_ALIGNMENT, Command.GET_MAX_SIZE)
        self.connection.sendall(b"".join(struct.pack("<BQI", command, 4, index) for command in questions))
        return struct.unpack("<4Q", b"".join(self._answer([size]) for size in (16, 8, 8)))

    def _ask(self, command: int, payload: bytes, sizes: Sequence[int]) -> bytes:
        self.connection.sendall(struct.pack("<BQ", command, len(payload)) + payload)
        return self._answer(sizes)

    def _answer(self, sizes: Sequence[int]) -> bytes:
        (size,) = struct.unpack("<Q", self._receive(8))
        if size not in sizes:
            raise self._error("answers with something other than ggml's RPC. Check the port")
        return self._receive(size)

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            self._arm()
            if not (more := self.connection.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def _arm(self) -> None:
        self.connection.settimeout(max(0.001, self._deadline - time.monotonic()))

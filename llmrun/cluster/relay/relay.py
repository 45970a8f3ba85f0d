"""This module gives each worker a loopback address for llama.cpp, and notices when one is lost or silent.

llama.cpp has no timeouts, and would wait for ever. So the relay reports a failure, and its owner ends the process.
"""

import collections
import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import psutil

from llmrun.cluster.client.connect import cause_of
from llmrun.cluster.relay.connect import SILENCE_S, Heartbeats, open_connections
from llmrun.cluster.relay.connection import Connection
from llmrun.cluster.relay.ggml_port import GgmlPort
from llmrun.cluster.relay.link import Answer, Link, Request
from llmrun.cluster.relay.model_files import ModelFiles
from llmrun.cluster.relay.relayed_step import RelayedStep
from llmrun.cluster.relay.step_deadline import Work
from llmrun.cluster.relay.tickets import Call, Tickets
from llmrun.errors import Error, HandOverError, LostWorkerError, StalledError, WorkerError
from llmrun.rpc import frames
from llmrun.rpc.protocol import BARE_HELLO, CAPABILITY_BYTES
from llmrun.types.batch import OutputShape, StepHandle, StepOutput
from llmrun.types.workers import RelayConfig, WeightsSent, Worker, WorkerBusy

_TICK_S = 0.5
_PAIRED_PATIENCE = 8  # times the usual deadlines: heartbeats watch a paired worker, and other clients may slow it
_PROGRESS_INTERVAL_S = 0.1


class Relay:
    """Carries all RPC of one process, for as long as that lasts, and is the `StepRelay` of its context.

    `workers` are those given, each with its loopback address. A worker is connected to at its first use. The relay's
    threads call `on_failure`, after which llama.cpp may wait for ever, and `on_report` as the `files` are sent and
    as the workers compute.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        config: RelayConfig,
        on_failure: Callable[[Error], object],
        files: ModelFiles | None = None,
        on_report: Callable[[WeightsSent | WorkerBusy], object] = lambda _: None,
    ) -> None:
        self._tickets = Tickets()
        relays = [_WorkerRelay(worker, config, self._tickets, files, on_failure, on_report) for worker in workers]
        self.workers = tuple(relay.worker for relay in relays)

    @property
    def freed_buffers(self) -> int:
        return self._tickets.freed_buffers

    def begin_call(self, shape: OutputShape, wants_top_logits: bool) -> None:
        self._tickets.call = Call(shape, wants_top_logits)

    def end_call(self, output: StepOutput) -> StepHandle:
        call, rows, hidden = self._tickets.end_call(output)
        return RelayedStep(call, output, rows, hidden)


class _WorkerRelay:
    """Owns the loopback port of one worker, and the threads that serve and watch it."""

    def __init__(
        self,
        worker: Worker,
        config: RelayConfig,
        tickets: Tickets,
        files: ModelFiles | None,
        on_failure: Callable[[Error], object],
        on_report: Callable[[WeightsSent | WorkerBusy], object],
    ) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.worker = replace(worker, relay_address=f"127.0.0.1:{self._listener.getsockname()[1]}")
        self._config = config
        self._tickets = tickets
        self._files = files
        self._on_failure = on_failure
        self._on_report = on_report
        self._sent_bytes = collections.Counter[int]()  # of weights, by the device's index
        self._reported_at = 0.0
        self._start_thread(self._serve)

    def _start_thread(self, function: Callable[[], NoReturn]) -> None:
        threading.Thread(target=self._report_failure, args=(function,), name="llmrun_relay", daemon=True).start()

    def _report_failure(self, function: Callable[[], NoReturn]) -> None:
        """Runs the function until it raises, and then says why the worker is lost."""
        try:
            function()
        except HandOverError as error:
            name = self.worker.name
            self._on_failure(HandOverError(f"Worker {name} hands its part back: {error}.", name))
        except WorkerError as error:
            self._on_failure(self._lost(str(error).rstrip(".")))
        except Error as error:
            self._on_failure(error)
        except Exception as error:
            if self.worker.paired:
                time.sleep(0.1)  # The heartbeat connection may yet bring the worker's own, better reason.
            self._on_failure(self._lost(cause_of(error)))

    def _lost(self, cause: str) -> LostWorkerError:
        return LostWorkerError(f"Worker {self.worker.name} was lost: {cause}.", self.worker.name)

    def _serve(self) -> NoReturn:
        """Connects to the worker when ggml first connects, and relays each of ggml's connections in turn."""
        # It is not closed if the relay fails, since llama.cpp would then abort before the cause is reported.
        self._ggml = _accept_own(self._listener)
        port = self._open()
        while True:
            with contextlib.suppress(ConnectionError), self._ggml.makefile("rb", frames.READ_BUFFER_BYTES) as requests:
                port.serve(requests, self._ggml.sendall)
            self._ggml.close()
            self._ggml = _accept_own(self._listener)

    def _open(self) -> GgmlPort:
        rpc, features, heartbeats = open_connections(self.worker, self._config)
        link = Link(Connection(rpc), features, self._count_weights)
        self._start_thread(link.send_for_ever)
        self._start_thread(link.receive_for_ever)
        self._start_thread(lambda: self._watch(link, heartbeats))
        self._start_thread(lambda: self._report_busy(link))
        if heartbeats:
            self._start_thread(heartbeats.answer_for_ever)
            return GgmlPort(self.worker.name, link, BARE_HELLO, self._tickets, self._files)
        hello = Answer(len(BARE_HELLO), Work())
        link.put([Request(frames.hello(), hello)])
        without_rdma = hello.result()[:-CAPABILITY_BYTES] + bytes(CAPABILITY_BYTES)
        return GgmlPort(self.worker.name, link, without_rdma, self._tickets, self._files)

    def _watch(self, link: Link, heartbeats: Heartbeats | None) -> NoReturn:
        """Raises once the worker has been silent for too long.

        Time is counted in ticks, so that a time in which this machine slept is not held against the worker.
        """
        patience = self._config.patience * (_PAIRED_PATIENCE if heartbeats else 1)
        moved_bytes = 0
        beats = 0
        owing_s = 0.0
        unheard_s = 0.0
        while True:
            time.sleep(_TICK_S)
            deadline_s = link.deadline_s()
            has_moved = link.connection.moved_bytes != moved_bytes
            moved_bytes = link.connection.moved_bytes
            owing_s = 0 if has_moved or deadline_s == math.inf else owing_s + _TICK_S
            if owing_s > deadline_s * patience:
                raise StalledError(f"Worker {self.worker.name} gave no answer for {owing_s:.0f} seconds.")
            if heartbeats:
                # Traffic counts as a sign of life, since heartbeats are delayed on a link that a load fills.
                unheard_s = 0 if has_moved or heartbeats.count != beats else unheard_s + _TICK_S
                beats = heartbeats.count
                if unheard_s >= SILENCE_S:
                    raise WorkerError(
                        f"it has been silent for {SILENCE_S:g} seconds, so it is asleep, frozen or cut off"
                    )

    def _report_busy(self, link: Link) -> NoReturn:
        reported_s = 0.0
        while True:
            time.sleep(_TICK_S)
            busy_s = link.busy_s
            if busy_s > reported_s:
                self._on_report(WorkerBusy(self.worker.name, busy_s - reported_s))
                reported_s = busy_s

    def _count_weights(self, device: int, size_bytes: int) -> None:
        self._sent_bytes[device] += size_bytes
        now = time.monotonic()
        if now - self._reported_at > _PROGRESS_INTERVAL_S:
            self._reported_at = now
            self._on_report(WeightsSent(self.worker.name, device, self._sent_bytes[device]))


def _accept_own(listener: socket.socket) -> socket.socket:
    """Returns the next connection from this process. Any user of the machine can connect to a loopback port."""
    while True:
        connection, address = listener.accept()
        ends = (address, listener.getsockname())
        if any((each.laddr, each.raddr) == ends for each in psutil.Process().net_connections("tcp4")):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        connection.close()

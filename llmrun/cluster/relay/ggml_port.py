"""This module reads ggml's requests for one worker, queues them on its link, and answers them as early as it can."""

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from llmrun.cluster.relay.known_answers import KnownAnswers
from llmrun.cluster.relay.link import Answer, Flush, Graph, Link, Part, Request, Weights
from llmrun.cluster.relay.model_files import ModelFiles
from llmrun.cluster.relay.read_ahead import ReadAhead
from llmrun.cluster.relay.step_deadline import Work
from llmrun.cluster.relay.tickets import Awaited, Call, Ticket, Tickets
from llmrun.cluster.wire import messages, top_logits
from llmrun.errors import EngineError
from llmrun.rpc import frames
from llmrun.rpc.protocol import Command
from llmrun.types.logits import TOP_LOGITS, Logits

_MIN_CACHED_BYTES = 256  # A smaller piece of weights is sent as it is.
_MAX_HELD_BYTES = 2**18
_FENCE_BYTES = 4
_COMMANDS = frozenset(Command)
_COPIED = b"\x01"


class GgmlPort:
    """Turns the requests of ggml's connections, one after another, into one stream to the worker.

    One thread calls `serve`. `files` are those of the model whose weights come first, or None if none do.
    """

    def __init__(self, worker: str, link: Link, hello: bytes, tickets: Tickets, files: ModelFiles | None) -> None:
        self._worker = worker
        self._link = link
        self._hello = hello
        self._tickets = tickets
        self._files = files
        self._known = KnownAnswers()
        self._read_ahead = ReadAhead()
        self._lock = threading.Lock()  # is held while a request is queued, so that none comes in its middle
        self._held: list[Part] = []  # requests that may wait for the next of another kind
        self._held_bytes = 0
        self._device_of_buffer: dict[int, int] = {}  # the device's index, by the buffer's address
        self._last_input = b""  # the tensor of the latest input to a step, while its buffer is sure to be there
        self._kept_rows = weakref.WeakValueDictionary[int, Callable[[int], Logits]]()  # by the ticket's number

    def serve(self, requests: frames.Readable, send: Callable[[bytes | bytearray], object]) -> NoReturn:
        """Relays one connection, until reading from it raises."""
        while True:
            command, size_bytes = frames.read_head(requests)
            with self._lock:
                if command in (Command.SET_TENSOR, Command.SET_TENSOR_2D):
                    self._write(command, size_bytes, requests)
                elif frame := self._handle(command, frames.read(requests, size_bytes)):
                    send(frame)

    def _handle(self, command: int, body: bytes) -> bytes | bytearray | None:
        """Takes a request other than a write, and returns the frame of its answer, if it has one."""
        if command not in _COMMANDS:
            raise EngineError(f"RPC command {command} would link workers directly. Set GGML_RPC_NO_COMM=1.")
        if command == Command.HELLO:  # ggml opens each connection with one, and the worker takes no second
            return frames.answer(self._hello)
        if command not in frames.ANSWERED:
            self._pass_on(command, body)
            return None
        call = self._tickets.call
        if call and (frame := self._answer_early(call, command, body)):
            return frame
        return frames.answer(self._wait_for(call, command, body))

    def _pass_on(self, command: int, body: bytes) -> None:
        self._hold(frames.HEAD.pack(command, len(body)))
        if command == Command.GRAPH_COMPUTE:
            self._held += (Graph(body[at : at + frames.PIECE_BYTES]) for at in range(0, len(body), frames.PIECE_BYTES))
            self._held_bytes += len(body)
        else:
            self._hold(body)
        self._read_ahead.forget()
        if command in frames.COMPUTING:
            self._read_ahead.note_graph(command, body, self._tickets.hidden_names(self._worker))
            work = self._link.unanswered_work
            self._link.unanswered_work = work._replace(graphs=work.graphs + 1)
            self._files = None  # From here on, tensors follow from what people write, and must not reach a disk.
        if command == Command.FREE_BUFFER:
            self._last_input = b""
            self._tickets.freed_buffers += 1
        if command not in frames.DEFERRABLE:
            self._release(Flush())

    def _write(self, command: int, size_bytes: int, requests: frames.Readable) -> None:
        """Queues a SET_TENSOR or a SET_TENSOR_2D, whose data may be far too large to hold."""
        self._read_ahead.forget()
        head = frames.read(requests, frames.TENSOR_HEAD_BYTES)
        self._hold(frames.HEAD.pack(command, size_bytes) + head)
        data_bytes = size_bytes - len(head)
        pieces = frames.pieces(requests, data_bytes)
        first = next(pieces, b"")
        if real_bytes := self._tickets.redeem(head, data_bytes, first):
            self._count_write(head, data_bytes)
            self._held.append(real_bytes)
            for _ in pieces:  # the ticket's padding
                pass
        elif self._files and command == Command.SET_TENSOR:
            self._write_weights(self._files, head, itertools.chain([first], pieces))
        else:
            self._count_write(head, data_bytes)
            for piece in itertools.chain([first], pieces):
                self._hold(piece)

    def _count_write(self, head: bytes, data_bytes: int) -> None:
        work = self._link.unanswered_work
        if b"#" not in frames.tensor_at(head).name:  # it is no copy that ggml's scheduler made, so it is a saved state
            self._link.unanswered_work = work._replace(fresh_bytes=work.fresh_bytes + data_bytes)
            return
        self._link.unanswered_work = work._replace(input_bytes=work.input_bytes + data_bytes)
        if data_bytes >= _FENCE_BYTES:
            self._last_input = head[: frames.TENSOR_BYTES]

    def _write_weights(self, files: ModelFiles, head: bytes, pieces: Iterable[bytes]) -> None:
        tensor = frames.tensor_at(head)
        device = self._device_of_buffer.get(tensor.buffer, 0)
        (offset,) = frames.WRITE_OFFSET.unpack_from(head, frames.TENSOR_BYTES)
        for piece in pieces:
            if len(piece) < _MIN_CACHED_BYTES:
                self._hold(piece)
            elif in_file := files.find(tensor.name, offset, piece):
                self._release(Weights(device, in_file))
            else:
                self._held_bytes += len(piece)
                self._release(Weights(device, piece))
            offset += len(piece)

    def _answer_early(self, call: Call, command: int, body: bytes) -> bytes | bytearray | None:
        """Returns the frame of an answer that needn't wait for the worker, or None if this one must."""
        if command == Command.GET_TENSOR:
            ticket = self._issue_ticket(call, body)
            return self._tickets.frame_of(ticket) if ticket else None
        if command == Command.GET_DEVICE_MEMORY:
            self._end_call(call)
            return frames.answer(frames.DEVICE_MEMORY.pack(0, 0))
        known = self._known.recall(command, body)
        if known == _COPIED and command == Command.COPY_TENSOR:
            self._ask(frames.request(command, body), len(known), call, must_be=known)
        return frames.answer(known) if known else None

    def _issue_ticket(self, call: Call, body: bytes) -> Ticket | None:
        tensor = frames.tensor_at(body)
        _, size_bytes = frames.RANGE.unpack_from(body, frames.TENSOR_BYTES)
        if call.is_logits(tensor, size_bytes):
            ticket = self._logits_ticket(call, body, size_bytes)
            call.logits_tickets[ticket.number] = ticket
            return ticket
        rows = self._tickets.rows_to_issue(call, self._worker, tensor, size_bytes)
        if not rows:
            return None
        answer = self._read_ahead.take(body) or self._ask(frames.request(Command.GET_TENSOR, body), size_bytes, call)
        ticket = Ticket(self._tickets.next_number(), answer, size_bytes, rows)
        call.open_tickets[ticket.number] = ticket
        return ticket

    def _logits_ticket(self, call: Call, body: bytes, size_bytes: int) -> Ticket:
        number = self._tickets.next_number()
        row_bytes = 4 * call.shape.vocabulary_size
        rows = size_bytes // row_bytes
        can_cut = messages.TOP_LOGITS in self._link.features and call.shape.vocabulary_size > 2 * TOP_LOGITS
        if not (call.wants_top_logits and can_cut):
            answer = self._ask(frames.request(Command.GET_TENSOR, body), size_bytes, call)
            return Ticket(number, answer, size_bytes, rows)
        # The worker keeps a read's whole rows for as long as anything here could still ask for them.
        whole_row = functools.partial(self._fetch_row, number, row_bytes)
        self._kept_rows[number] = whole_row
        request = top_logits.read_request(number, min(self._kept_rows), body)
        ticket = Ticket(number, self._ask(request, rows * top_logits.TOP_ROW_BYTES, call), size_bytes, rows)
        ticket.whole_row = whole_row
        return ticket

    def _fetch_row(self, number: int, row_bytes: int, row: int) -> Logits:
        """Runs on the decode thread, between calls."""
        with self._lock:
            answer = self._ask(top_logits.row_request(number, row), row_bytes, None)
        return np.frombuffer(answer.result(), np.float32).copy()

    def _end_call(self, call: Call) -> None:
        """Reads a few bytes after a graph whose results nobody reads, which shows when the device has finished it."""
        if self._link.unanswered_work.graphs and self._last_input:
            body = self._last_input + frames.RANGE.pack(0, _FENCE_BYTES)
            self._ask(frames.request(Command.GET_TENSOR, body), _FENCE_BYTES, call)

    def _wait_for(self, call: Call | None, command: int, body: bytes) -> bytes:
        started = time.perf_counter()
        answer = self._ask(frames.request(command, body), _answer_bytes(command, body), call, blocks=True)
        if call and command == Command.GET_TENSOR:
            for later in self._read_ahead.take_expected():
                self._read_ahead.add(
                    later, self._ask(frames.request(command, later), _answer_bytes(command, later), call)
                )
        data = answer.result()
        self._known.learn(command, body, data)
        if command == Command.ALLOC_BUFFER:
            device, size_bytes = frames.ALLOCATION.unpack(body)
            address, _ = frames.BUFFER.unpack(data)
            self._device_of_buffer[address] = device
            work = self._link.unanswered_work
            self._link.unanswered_work = work._replace(fresh_bytes=work.fresh_bytes + size_bytes)
        if call:
            call.blocked_s += time.perf_counter() - started
            if command == Command.GET_TENSOR:
                self._tickets.note_read(call, self._worker, frames.tensor_at(body), data)
            elif command == Command.GET_ALLOC_SIZE:
                return self._known.size_at_any_depth(body)
        return data

    def _ask(
        self, frame: bytes, answer_bytes: int | None, call: Call | None, blocks: bool = False, must_be: bytes = b""
    ) -> Answer:
        """Queues a request that is answered, after all that is held."""
        work = self._link.unanswered_work
        self._link.unanswered_work = Work() if work.graphs else work
        answer = Answer(answer_bytes, work)
        answer.must_be = must_be
        if call:
            call.awaited.append(Awaited(self._worker, answer, blocks))
        self._release(Request(frame, answer))
        return answer

    def _hold(self, data: bytes) -> None:
        self._held.append(data)
        self._held_bytes += len(data)
        if self._held_bytes > _MAX_HELD_BYTES:
            self._release()

    def _release(self, *last: Part) -> None:
        self._link.put([*self._held, *last], self._held_bytes)
        self._held = []
        self._held_bytes = 0


def _answer_bytes(command: int, body: bytes) -> int | None:
    """Returns the length of the answer to a request, or None if it is just a few bytes."""
    if command == Command.GET_TENSOR:
        _, size_bytes = frames.RANGE.unpack_from(body, frames.TENSOR_BYTES)
        return int(size_bytes)
    if command == Command.GET_TENSOR_2D:
        _, size_bytes, count = frames.RANGES.unpack_from(body, frames.TENSOR_BYTES)
        return int(size_bytes * count)
    if command == Command.ALLOC_BUFFER:
        return frames.BUFFER.size
    return None

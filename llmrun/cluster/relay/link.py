"""This module sends requests to one worker in order, without waiting for answers, and hands each answer out.

Because the order holds, a step never overwrites a buffer that the step before it still needs.
"""

import collections
import io
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import NamedTuple, NoReturn

from llmrun.cluster.relay.connection import Connection
from llmrun.cluster.relay.model_files import FilePiece
from llmrun.cluster.relay.step_deadline import StepDeadline, Work
from llmrun.cluster.wire import messages, weight_dedup
from llmrun.rpc import frames

_MAX_QUEUED_BYTES = 2**26  # beyond which ggml has to wait, as it would for the network
_MAX_UNSENT_BYTES = 2**18
_MAX_SMALL_ANSWER_BYTES = 256


class Answer(Future[bytes]):
    """The body of an answer to come. Its times are valid once it has arrived."""

    def __init__(self, size_bytes: int | None, work: Work, is_framed: bool = True) -> None:
        super().__init__()
        self.size_bytes = size_bytes  # None for a few bytes of unknown length
        self.work = work  # that the worker must do first
        self.is_framed = is_framed
        self.must_be = b""  # what ggml has been told already that it is, if anything
        self.started_at = 0.0  # when the link had all that this work needs
        self.sent_at = 0.0
        self.busy_s = 0.0  # for which the work and its transfers kept the worker from other work
        self.round_trip_s = 0.0


class Request(NamedTuple):
    """A whole frame that is answered."""

    frame: bytes
    answer: Answer


class Weights(NamedTuple):
    """A piece of weights for the worker's device of that index."""

    device: int
    piece: bytes | FilePiece


class Graph(NamedTuple):
    """A piece of the body of a GRAPH_COMPUTE."""

    data: bytes


class Flush(NamedTuple):
    """Has all that was queued before it leave at once."""


Part = bytes | Request | Weights | Graph | Flush | Answer
"""What a link can send. An `Answer` stands for its bytes, and all that follows it waits until they have arrived."""


class _PlainStream:
    """Takes the place of `weight_dedup.Sender` for a plain worker, and only gathers small writes."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0

    def write(self, data: bytes) -> None:
        if len(data) > _MAX_UNSENT_BYTES:
            self.flush()
            self._send(data)
            return
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes > _MAX_UNSENT_BYTES:
            self.flush()

    def write_graph(self, data: bytes) -> None:
        self.write(data)

    def write_weights(self, data: bytes, place: weight_dedup.Place) -> None:
        self.write(data)

    def settle(self) -> None:
        """Does nothing, since this stream asks the worker nothing of its own."""

    def flush(self) -> None:
        if self._unsent:
            self._send(b"".join(self._unsent))
            self._unsent = []
            self._unsent_bytes = 0


class Link:
    """Owns the RPC connection to one worker. One thread runs `send_for_ever`, and another `receive_for_ever`.

    `features` are a paired worker's, and None for a plain one. `on_weights` hears of each piece that has been sent,
    with its device's index and its size.
    """

    def __init__(
        self, connection: Connection, features: Collection[str] | None, on_weights: Callable[[int, int], None]
    ) -> None:
        self.connection = connection
        self.features = features or ()
        self._on_weights = on_weights
        self._stream: _PlainStream | weight_dedup.Sender = _PlainStream(connection.sendall)
        if features is not None:
            self._stream = weight_dedup.Sender(connection.sendall, self._exchange, messages.FILES_AND_ZLIB in features)
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[Sequence[Part], int]] = collections.deque()  # with the bytes held
        self._queued_bytes = 0
        self._awaited: collections.deque[Answer] = collections.deque()
        self._step_deadline = StepDeadline()
        self._resumed_at = 0.0  # when the sending thread last stopped waiting for something to send
        self.busy_s = 0.0  # over all answers so far
        self.unanswered_work = Work()  # that has been queued since the last request that is answered

    def put(self, parts: Sequence[Part], held_bytes: int = 0) -> None:
        """Queues parts that hold that much memory. It waits while the queue is full."""
        with self._changed:
            while self._queued_bytes > _MAX_QUEUED_BYTES:
                self._changed.wait()
            self._queue.append((parts, held_bytes))
            self._queued_bytes += held_bytes
            self._changed.notify_all()

    def deadline_s(self) -> float:
        """Returns for how long no byte may move, which is for ever unless the worker owes an answer or reads none."""
        try:
            return self._step_deadline.deadline_s(self._awaited[0].work)
        except IndexError:
            is_blocked = self.connection.is_sending
            return self._step_deadline.deadline_s(self.unanswered_work) if is_blocked else math.inf

    def send_for_ever(self) -> NoReturn:
        while True:
            with self._changed:
                while not self._queue:
                    self._changed.wait()
                    self._resumed_at = time.perf_counter()
                parts, held_bytes = self._queue.popleft()
                self._queued_bytes -= held_bytes
                self._changed.notify_all()
            for part in parts:
                self._send(part)

    def receive_for_ever(self) -> NoReturn:
        """Raises ConnectionError when the worker closes the connection, or sends what wasn't asked for."""
        incoming = io.BufferedReader(self.connection, frames.READ_BUFFER_BYTES)
        round_trip_s = math.inf
        answered_at = 0.0
        while incoming.peek(1):
            if not self._awaited:
                raise ConnectionError("it sent something that wasn't asked for")
            answer = self._awaited[0]
            body = frames.read(incoming, _length_of(answer, incoming))
            if answer.must_be and body != answer.must_be:
                raise ConnectionError("it refused a copy between two buffers that it had copied between before")
            now = time.perf_counter()
            round_trip_s = min(round_trip_s, now - answer.sent_at)
            answer.round_trip_s = round_trip_s
            answer.busy_s = now - max(answered_at, answer.started_at + round_trip_s)
            answered_at = now
            self.busy_s += max(0, answer.busy_s)
            self._step_deadline.observe(answer.work, answer.busy_s)
            self._awaited.popleft()
            answer.set_result(body)
        raise ConnectionError("it closed the connection")

    def _send(self, part: Part) -> None:
        if isinstance(part, bytes):
            self._stream.write(part)
        elif isinstance(part, Flush):
            self._stream.flush()
        elif isinstance(part, Graph):
            self._stream.write_graph(part.data)
        elif isinstance(part, Request):
            self._stream.settle()
            self._expect(part.answer)
            self._stream.write(part.frame)
            self._stream.flush()
        elif isinstance(part, Weights):
            self._send_weights(part)
        else:
            self._send_when_arrived(part)

    def _send_weights(self, weights: Weights) -> None:
        if isinstance(weights.piece, FilePiece):
            data = weights.piece.read()
            self._stream.write_weights(data, weights.piece.place)
        else:
            data = weights.piece
            self._stream.write_weights(data, weight_dedup.NOWHERE)
        self._on_weights(weights.device, len(data))

    def _send_when_arrived(self, answer: Answer) -> None:
        if not answer.done():
            self._stream.flush()
            answer.result()
            self._resumed_at = time.perf_counter()
        data = answer.result()
        for start in range(0, len(data), frames.PIECE_BYTES):
            self._stream.write(data[start : start + frames.PIECE_BYTES])

    def _expect(self, answer: Answer) -> None:
        answer.started_at = self._resumed_at
        answer.sent_at = time.perf_counter()
        self._awaited.append(answer)

    def _exchange(self, offer: bytes, answer_bytes: int) -> bytes:
        answer = Answer(answer_bytes, Work(fresh_bytes=self.unanswered_work.fresh_bytes), is_framed=False)
        self._expect(answer)
        self.connection.sendall(offer)
        return answer.result()


def _length_of(answer: Answer, incoming: frames.Readable) -> int:
    """Returns the length of the answer that comes next, and raises ConnectionError if that can't be right."""
    if not answer.is_framed:
        return answer.size_bytes or 0
    size_bytes = frames.read_length(incoming)
    is_small = answer.size_bytes is None and size_bytes <= _MAX_SMALL_ANSWER_BYTES
    if not (is_small or size_bytes == answer.size_bytes):
        raise ConnectionError("it answers with something other than ggml's RPC")
    return size_bytes

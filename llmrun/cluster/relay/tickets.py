"""This module decides which of ggml's reads are answered with a ticket, and makes sure that no ticket goes astray.

A ticket stands for bytes that a worker has yet to send. It is a random marker and a number, padded to their size.
llama.cpp must only pass it on, to another worker or to its buffer of logits. Three rules see to that:

1. Tickets are issued only during a call to `llama_decode`. So a saved state never holds one.
2. A read waits for its bytes until a call has shown that every read of that tensor goes unchanged to the input that
   ggml's scheduler has made of it on a worker. A tensor that has once been read for anything else always waits.
3. ggml reads a tensor anew for each device that needs it. So a call gives no output unless each of its tickets has
   come back whole, which leaves none that this machine could have computed on.
"""

import collections
import itertools
import secrets
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from llmrun.cluster.relay.link import Answer
from llmrun.errors import StrayTicketError
from llmrun.rpc import frames
from llmrun.types.batch import Rows
from llmrun.types.logits import Logits

_TICKET = struct.Struct("<16sQI")  # the marker, the number, and the row
_COMPARED_BYTES = 64  # of a read and a write, to tell that they are the same
_LOGITS_NAME = b"result_output"

_Source = tuple[str, bytes]  # a worker's name and a tensor's


class Ticket:
    """Stands for one read, of a tensor that goes on to another worker or of some rows of logits."""

    def __init__(self, number: int, answer: Answer, size_bytes: int, rows: int = 1) -> None:
        self.number = number
        self.answer = answer
        self.size_bytes = size_bytes
        self.rows = rows
        self.whole_row: Callable[[int], Logits] | None = None  # is set if the answer has only the highest logits


class Awaited(NamedTuple):
    """An answer that a call depends on."""

    worker: str
    answer: Answer
    has_blocked: bool  # whether llama.cpp waited for it


@dataclass
class Call:
    """Holds what the relay has seen of one call to `llama_decode`."""

    vocabulary_size: int
    wants_top_logits: bool
    started_at: float = field(default_factory=time.perf_counter)
    blocked_s: float = 0  # for which llama.cpp waited for workers
    awaited: list[Awaited] = field(default_factory=list)  # in the order of the requests
    open_tickets: dict[int, Ticket] = field(default_factory=dict)  # those that have not come back
    logits_tickets: dict[int, Ticket] = field(default_factory=dict)
    read: set[_Source] = field(default_factory=set)  # without a ticket
    kept: dict[tuple[int, bytes], list[_Source]] = field(default_factory=lambda: collections.defaultdict(list))

    def is_logits(self, tensor: frames.Tensor, size_bytes: int) -> bool:
        """Tells whether a read is of whole rows of logits."""
        row_bytes = 4 * self.vocabulary_size
        is_named = tensor.name == _LOGITS_NAME and tensor.row_length == self.vocabulary_size
        return is_named and size_bytes % row_bytes == 0 and row_bytes >= _TICKET.size


class Tickets:
    """Keeps the books for all workers. The decode thread begins and ends calls, and the ports' threads do the rest."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self._marker = secrets.token_bytes(16)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._passed_on: set[_Source] = set()
        self._used_here: set[_Source] = set()

    def next_number(self) -> int:
        return next(self._numbers)

    def may_issue(self, worker: str, tensor: frames.Tensor, size_bytes: int) -> bool:
        """Tells whether a read of a tensor other than the logits is known to go only to another worker."""
        return (worker, tensor.name) in self._passed_on and size_bytes >= _TICKET.size

    def frame_of(self, ticket: Ticket) -> bytearray:
        """Returns the answer for ggml. Each row has a ticket of its own, since llama.cpp may reorder them."""
        frame = bytearray(frames.LENGTH.size + ticket.size_bytes)
        frames.LENGTH.pack_into(frame, 0, ticket.size_bytes)
        for row in range(ticket.rows):
            offset = frames.LENGTH.size + row * ticket.size_bytes // ticket.rows
            _TICKET.pack_into(frame, offset, self._marker, ticket.number, row)
        return frame

    def note_read(self, call: Call, worker: str, tensor: frames.Tensor, data: bytes) -> None:
        """Enters a read that was answered with its real bytes."""
        with self._lock:
            call.read.add((worker, tensor.name))
            call.kept[len(data), data[:_COMPARED_BYTES]].append((worker, tensor.name))

    def redeem(self, head: bytes, size_bytes: int, start: bytes) -> Answer | None:
        """Takes a SET_TENSOR's head and the start of its data. For a ticket, it returns the real bytes to come."""
        call = self.call
        if start.startswith(self._marker):
            _, number, _ = _TICKET.unpack_from(start)
            ticket = call.open_tickets.pop(number, None) if call else None
            if not ticket or ticket.size_bytes != size_bytes:
                raise _stray("was sent to a worker in another form")
            return ticket.answer
        if call and call.kept:
            with self._lock:
                sources = call.kept.get((size_bytes, start[:_COMPARED_BYTES]), [])
                # ggml's scheduler calls its copy of a tensor BACKEND#NAME#NUMBER.
                copied = [each for each in sources if b"#%s#" % each[1] in frames.tensor_at(head).name]
                if copied:
                    sources.remove(copied[0])
        return None

    def end_call(self, logits: Rows) -> tuple[Call, list[tuple[Ticket, int] | None]]:
        """Returns the call, and for each row of llama.cpp's logits the ticket and row that it stands for, if any.

        The ports must have read all that the call sent. Raises StrayTicketError unless every ticket has come back.
        """
        call = self.call
        assert call
        self.call = None
        rows = [self._ticket_in(call, row[: _TICKET.size // 4].tobytes()) for row in logits]
        expected_rows = sum(ticket.rows for ticket in call.logits_tickets.values())
        if call.open_tickets or len(set(rows) - {None}) != expected_rows:
            raise _stray("stayed on this machine")
        self._used_here.update(*call.kept.values())
        self._passed_on = (self._passed_on | call.read) - self._used_here
        return call, rows

    def _ticket_in(self, call: Call, start: bytes) -> tuple[Ticket, int] | None:
        if not start.startswith(self._marker):
            return None
        _, number, row = _TICKET.unpack(start)
        if number not in call.logits_tickets:
            raise _stray("was taken for logits")
        return call.logits_tickets[number], row


def _stray(what: str) -> StrayTicketError:
    return StrayTicketError(f"The placeholder for a worker's result {what}, so the step was discarded.")

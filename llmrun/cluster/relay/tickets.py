"""This module decides which of ggml's reads are answered with a ticket, and makes sure that no ticket goes astray.

A ticket stands for bytes that a worker has yet to send. It is a random marker and a number, padded to their size.
llama.cpp must only pass it on, to another worker or to its buffers of outputs. Three rules see to that:

1. Tickets are issued only during a call to `llama_decode`. So a saved state never holds one.
2. A read waits for its bytes until a call has shown that every read of that tensor goes unchanged to the input that
   ggml's scheduler has made of it on a worker, or to a draft head's hidden rows. A tensor that has once been read for
   anything else always waits.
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
from llmrun.types.batch import OutputShape, StepOutput
from llmrun.types.logits import Logits

_TICKET = struct.Struct("<16sQI")  # the marker, the number, and the row
_COMPARED_BYTES = 64  # of a read and a write, to tell that they are the same
_LOGITS_NAME = b"result_output"


class _Source(NamedTuple):
    """A tensor that llama.cpp reads from a worker."""

    worker: str
    name: bytes
    is_head: bool
    is_output: bool


class Ticket:
    """Stands for one read, of a tensor that goes on to another worker or of some rows of an output."""

    def __init__(self, number: int, answer: Answer, size_bytes: int, rows: int = 1) -> None:
        self.number = number
        self.answer = answer
        self.size_bytes = size_bytes
        self.rows = rows
        self.whole_row: Callable[[int], Logits] | None = None  # is set if the answer has only the highest logits


class Placeholder(NamedTuple):
    """A row of an output that holds a ticket, and which of the ticket's rows belongs there."""

    row: Logits
    ticket: Ticket
    ticket_row: int


class Awaited(NamedTuple):
    """An answer that a call depends on."""

    worker: str
    answer: Answer
    has_blocked: bool  # whether llama.cpp waited for it


@dataclass
class Call:
    """Holds what the relay has seen of one call to `llama_decode`."""

    shape: OutputShape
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
        row_bytes = 4 * self.shape.vocabulary_size
        is_named = tensor.name == _LOGITS_NAME and tensor.row_length == self.shape.vocabulary_size
        return is_named and size_bytes % row_bytes == 0 and row_bytes >= _TICKET.size

    def source_of(self, worker: str, tensor: frames.Tensor) -> _Source:
        return _Source(worker, tensor.name, self.shape.is_head, tensor.is_output)


class Tickets:
    """Keeps the books for all workers. The decode thread begins and ends calls, and the ports' threads do the rest."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.freed_buffers = 0
        self._marker = secrets.token_bytes(16)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._passed_on: set[_Source] = set()
        self._used_here: set[_Source] = set()
        self._hidden: set[_Source] = set()  # those that have been read for hidden rows

    def next_number(self) -> int:
        return next(self._numbers)

    def rows_to_issue(self, call: Call, worker: str, tensor: frames.Tensor, size_bytes: int) -> int:
        """Returns the rows of a ticket for a read other than of logits, or 0 unless it is known to be passed on."""
        source = call.source_of(worker, tensor)
        if source not in self._passed_on or size_bytes < _TICKET.size:
            return 0
        return size_bytes // (4 * call.shape.hidden_width) if source in self._hidden else 1

    def hidden_names(self, worker: str) -> set[bytes]:
        """Returns the names of the worker's tensors that the present call may read for hidden rows, with tickets."""
        is_head = self.call.shape.is_head if self.call else None
        return {
            each.name for each in self._hidden & self._passed_on if (each.worker, each.is_head) == (worker, is_head)
        }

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
        source = call.source_of(worker, tensor)
        with self._lock:
            call.read.add(source)
            call.kept[len(data), data[:_COMPARED_BYTES]].append(source)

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
                copied = [each for each in sources if b"#%s#" % each.name in frames.tensor_at(head).name]
                if copied:
                    sources.remove(copied[0])
        return None

    def end_call(self, output: StepOutput) -> tuple[Call, list[tuple[Ticket, int] | None], list[Placeholder]]:
        """Returns the call, the ticket and row that each row of logits stands for, and the hidden rows with tickets.

        The ports must have read all that the call sent. Raises StrayTicketError unless every ticket has come back.
        """
        call = self.call
        assert call
        self.call = None
        rows = [self._ticket_in(row, call.logits_tickets) for row in output.logits]
        pieces = [piece for each in output.hidden.values() for piece in each.reshape(-1, call.shape.hidden_width)]
        hidden = [Placeholder(each, *found) for each in pieces if (found := self._ticket_in(each, call.open_tickets))]
        expected_rows = sum(ticket.rows for ticket in (*call.logits_tickets.values(), *call.open_tickets.values()))
        if len(set(rows) - {None}) + len({(each.ticket, each.ticket_row) for each in hidden}) != expected_rows:
            raise _stray("stayed on this machine")
        self._note_hidden_reads(call, pieces)
        self._used_here.update(*call.kept.values())
        self._passed_on = (self._passed_on | call.read) - self._used_here
        return call, rows, hidden

    def _note_hidden_reads(self, call: Call, pieces: list[Logits]) -> None:
        """Accounts for one read of each tensor whose bytes are hidden rows.

        The tensor must be an output of the graph, or this machine may have computed equal rows from it. Of several
        with the same bytes it is the last, since llama.cpp reads the hidden rows after it has computed all else.
        """
        if not (call.kept and pieces):
            return
        starts = {piece[: _COMPARED_BYTES // 4].tobytes() for piece in pieces}
        for (size_bytes, start), sources in call.kept.items():
            outputs = [source for source in sources if source.is_output]
            if outputs and start in starts and size_bytes % pieces[0].nbytes == 0:
                sources.remove(outputs[-1])
                self._hidden.add(outputs[-1])

    def _ticket_in(self, row: Logits, issued: dict[int, Ticket]) -> tuple[Ticket, int] | None:
        start = row[: _TICKET.size // 4].tobytes()
        if not start.startswith(self._marker):
            return None
        _, number, index = _TICKET.unpack(start)
        if number not in issued:
            raise _stray("was taken for an output")
        return issued[number], index


def _stray(what: str) -> StrayTicketError:
    return StrayTicketError(f"The placeholder for a worker's result {what}, so the step was discarded.")

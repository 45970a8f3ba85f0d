"""Keeps a draft head's KV cache in step with its model's, whatever the prefix cache does to that.

The head has a sequence for each of the model's, and is forked, rewound, saved and loaded with it. So a cached prefix
needs no hidden rows again. The head reads new cells only when it must, since it reads many in the time of one.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.spec_decode.head_steps import DraftOrder, HeadSteps, LastCell, Unread
from llmrun.types.batch import IMAGE_TOKEN, Batch, Span, StepHandle, StepOutput
from llmrun.types.logits import Logits
from llmrun.types.sequence_state import NO_BYTES, SequenceState


@dataclass
class _Sequence:
    """Holds what the head has of one sequence. Its fields are those of an `Unread`."""

    rows: list[Logits]
    start: int = 0
    tokens: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class _Change(NamedTuple):
    """A change to some of the head's sequences, which waits for the rows of their steps in flight."""

    sequences: set[int]
    apply: Callable[[], None]


class _Step:
    """A `StepHandle` that passes the output on when it is first taken."""

    def __init__(self, batch: Batch, handle: StepHandle, on_output: Callable[["_Step", StepOutput], None]) -> None:
        self.batch = batch
        self.sequences = {span.sequence for span in batch}
        self._handle = handle
        self._on_output: Callable[[_Step, StepOutput], None] | None = on_output

    @property
    def is_ready(self) -> bool:
        return self._handle.is_ready

    def when_ready(self, callback: Callable[[], None]) -> None:
        self._handle.when_ready(callback)

    def result(self) -> StepOutput:
        return self._passed_on(self._handle.result())

    def borrow(self) -> StepOutput:
        return self._passed_on(self._handle.borrow())

    def _passed_on(self, output: StepOutput) -> StepOutput:
        if on_output := self._on_output:
            self._on_output = None
            on_output(self, output)
        return output


class HeadCache:
    """A `ModelRunner` that stands in for the model's. Outputs must be taken in the order of their steps.

    After a rewind to cells that the head has read, the last row is no longer known, and the next cell gets zeros.
    That can only cost a draft.
    """

    def __init__(self, model: ModelRunner, steps: HeadSteps, sequences: int, budget: int, row_width: int) -> None:
        self._model = model
        self._steps = steps
        self._head = steps.runner
        self._budget = budget  # the most cells in a step of the head
        self._no_row: Logits = np.zeros(row_width, np.float32)
        self._sequences = [_Sequence([self._no_row]) for _ in range(sequences)]
        self._unread_cells = 0  # at most, of all sequences
        self._queue: collections.deque[_Step | _Change] = collections.deque()
        self.has_partial_states = model.has_partial_states
        self.snapshots = model.snapshots
        self.can_rewind = model.can_rewind
        self.is_quick_to_fork = model.is_quick_to_fork

    def is_current(self, sequence: int, length: int) -> bool:
        """Tells whether the head could draft after that many cells of the sequence."""
        is_settled = not any(sequence in each.sequences for each in self._queue)
        return is_settled and length > 0 and self._sequences[sequence].end == length

    def draft(self, orders: Sequence[DraftOrder]) -> list[list[int]]:
        """Returns a draft for each order. Their sequences must be current."""
        sequences = [order.sequence for order in orders]
        self._read(sequences)
        held = [self._sequences[sequence] for sequence in sequences]
        drafts = self._steps.draft(orders, [LastCell(each.start, each.rows[0]) for each in held])
        for sequence, each in zip(sequences, held, strict=True):
            self._cut_head(sequence, each.start)
        return drafts

    def warm_up(self) -> None:
        """Drafts once in the empty pool, so that the first request's drafts take their usual time."""
        self.submit([Span(0, 0, [0], outputs=1)]).borrow()
        self.draft([DraftOrder(sequence=0, last_token=0, length=1, guess=lambda logits, ahead: 0)])
        self.clear()

    def steps_for(self, count: int) -> int:
        """Returns how many of the head's steps a draft of that length takes."""
        return self._steps.steps_for(count)

    def submit(self, batch: Batch) -> StepHandle:
        if self._unread_cells >= self._budget:
            self._read(range(len(self._sequences)))
            self._unread_cells = 0
        step = _Step(batch, self._model.submit(batch), self._on_output)
        self._queue.append(step)
        return step

    def rewind(self, sequence: int, to: int) -> bool:
        if has_worked := self._model.rewind(sequence, to):
            self._in_order({sequence}, lambda: self._rewind(sequence, to))
        return has_worked

    def undo(self, sequence: int, to: int) -> bool:
        if has_worked := self._model.undo(sequence, to):
            self._in_order({sequence}, lambda: self._rewind(sequence, to))
        return has_worked

    def fork(self, source: int, target: int) -> None:
        self._model.fork(source, target)
        self._in_order({source, target}, lambda: self._fork(source, target))

    def state_bytes(self, sequence: int, *, partial: bool) -> int:
        """Leaves out the few cells that the head has yet to read."""
        has_cells = self._steps.keeps_cells and not partial
        head_bytes = self._head.state_bytes(sequence, partial=False) if has_cells else 0
        return self._model.state_bytes(sequence, partial=partial) + self._no_row.nbytes + head_bytes

    def save(self, sequence: int, length: int, *, partial: bool) -> SequenceState:
        """The head's part of a state is the last hidden row, and for a whole one the head's cells after that."""
        self._wait_for_steps()
        cells = NO_BYTES
        if self._steps.keeps_cells and not partial:
            self._read([sequence])
            cells = self._head.save(sequence, length, partial=False).data
        head_data = np.concatenate([self._sequences[sequence].rows[-1].view(np.uint8), cells])
        return self._model.save(sequence, length, partial=partial)._replace(head_data=head_data)

    def load(self, sequence: int, state: SequenceState) -> bool:
        self._wait_for_steps()
        if not self._model.load(sequence, state):
            self._rewind(sequence, 0)
            return False
        row, cells = np.split(state.head_data, [self._no_row.nbytes])
        if state.is_partial:
            self._rewind(sequence, state.length)
        else:
            self._restart(sequence, state.length)
            if cells.size:  # if this fails, the head goes on without them
                self._head.load(sequence, SequenceState(cells, state.length, is_partial=False))
        if row.size:  # a state from the disk may have been made without this head
            self._sequences[sequence].rows[-1] = row.copy().view(np.float32)
        return True

    def clear(self) -> None:
        self._wait_for_steps()
        self._model.clear()
        if self._steps.keeps_cells:
            self._head.clear()
        self._sequences = [_Sequence([self._no_row]) for _ in self._sequences]

    def _on_output(self, step: _Step, output: StepOutput) -> None:
        if self._queue.popleft() is not step:
            raise RuntimeError("An output was taken before that of an earlier step.")
        for span in step.batch:
            rows = output.hidden.get(span.sequence, ())
            inputs = [IMAGE_TOKEN] * len(span.inputs) if isinstance(span.inputs, np.ndarray) else span.inputs
            tokens = inputs[len(inputs) - len(rows) :]  # some heads get rows only for cells with logits
            start = span.start + len(span.inputs) - len(rows)
            if self._sequences[span.sequence].end != start:
                self._restart(span.sequence, start)
            self._sequences[span.sequence].tokens.extend(tokens)
            self._sequences[span.sequence].rows.extend(rows)
            self._unread_cells += len(rows)
        while self._queue and isinstance(change := self._queue[0], _Change):
            self._queue.popleft()
            change.apply()

    def _in_order(self, sequences: set[int], apply: Callable[[], None]) -> None:
        """Makes a change now, or after the steps in flight if it concerns any of them."""
        if any(sequences & each.sequences for each in self._queue):
            self._queue.append(_Change(sequences, apply))
        else:
            apply()

    def _wait_for_steps(self) -> None:
        while self._queue and isinstance(step := self._queue[0], _Step):
            step.result()

    def _rewind(self, sequence: int, to: int) -> None:
        held = self._sequences[sequence]
        if to < held.start or not to:
            self._cut_head(sequence, to)
            self._sequences[sequence] = _Sequence([self._no_row], to)
        else:
            del held.tokens[to - held.start :]
            del held.rows[to - held.start + 1 :]

    def _restart(self, sequence: int, start: int) -> None:
        """Has the head go on from that cell, without those before it."""
        self._cut_head(sequence, 0)
        self._sequences[sequence] = _Sequence([self._no_row], start)

    def _cut_head(self, sequence: int, to: int) -> None:
        if self._steps.keeps_cells and not self._head.rewind(sequence, to):
            self._head.rewind(sequence, 0)

    def _fork(self, source: int, target: int) -> None:
        """The source's cells are read first, or the two would each need their own."""
        self._read([source])
        if self._steps.keeps_cells:
            self._head.fork(source, target)
        held = self._sequences[source]
        self._sequences[target] = _Sequence(held.rows.copy(), held.start)

    def _read(self, sequences: Sequence[int]) -> None:
        """Has the head read all that it hasn't of these sequences, in as few steps as hold it."""
        step: list[Unread] = []
        room = self._budget
        for sequence in sequences:
            while self._sequences[sequence].tokens:
                step.append(self._take(sequence, room))
                room -= len(step[-1].tokens)
                if not room:
                    self._steps.read(step)
                    step = []
                    room = self._budget
        if step:
            self._steps.read(step)

    def _take(self, sequence: int, most: int) -> Unread:
        """Returns the first of a sequence's unread cells, which from now on count as read."""
        held = self._sequences[sequence]
        tokens = held.tokens[:most]
        count = len(tokens)
        rest = [held.rows[count].copy(), *held.rows[count + 1 :]]  # a view would keep its whole step's rows in memory
        self._sequences[sequence] = _Sequence(rest, held.start + count, held.tokens[count:])
        self._unread_cells = max(0, self._unread_cells - count)
        return Unread(sequence, held.start, tokens, held.rows[: count + 1])

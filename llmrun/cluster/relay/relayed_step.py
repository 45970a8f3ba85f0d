"""This module gives the engine a step whose rows are still on their way from the workers."""

import collections
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from llmrun.cluster.relay.link import Answer
from llmrun.cluster.relay.tickets import Call, Placeholder, Ticket
from llmrun.cluster.wire import top_logits
from llmrun.types.batch import StepOutput, StepTiming
from llmrun.types.logits import RowCut


class RelayedStep:
    """A `StepHandle`. `rows` has, for each row of the output's logits, the ticket that it stands for, if any."""

    def __init__(
        self, call: Call, output: StepOutput, rows: Sequence[tuple[Ticket, int] | None], hidden: Sequence[Placeholder]
    ) -> None:
        self._hidden = hidden  # they are views of the output's hidden rows
        self._awaited = call.awaited
        self._host_s = time.perf_counter() - call.started_at - call.blocked_s
        self._rows = rows
        self._output = output._replace(logits=np.empty_like(output.logits))
        for index, row in enumerate(rows):
            if not row:  # llama.cpp's next call overwrites its buffer
                self._output.logits[index] = output.logits[index]

    @property
    def is_ready(self) -> bool:
        return all(each.answer.done() for each in reversed(self._awaited))

    def when_ready(self, callback: Callable[[], None]) -> None:
        _call_after([each.answer for each in self._awaited], callback)

    def result(self) -> StepOutput:
        if not self._output.timing:
            for each in self._awaited:
                each.answer.result()
            for piece, ticket, at in self._hidden:
                piece[:] = np.frombuffer(ticket.answer.result(), np.float32, len(piece), at * piece.nbytes)
            cuts = [self._fill(index, *row) if row else None for index, row in enumerate(self._rows)]
            self._output = self._output._replace(cuts=cuts if any(cuts) else (), timing=self._timing())
        return self._output

    def borrow(self) -> StepOutput:
        return self.result()

    def _fill(self, index: int, ticket: Ticket, row: int) -> RowCut | None:
        logits = self._output.logits[index]
        if not ticket.whole_row:
            logits[:] = np.frombuffer(ticket.answer.result(), np.float32, len(logits), row * logits.nbytes)
            return None
        floor = top_logits.fill_row(ticket.answer.result(), row, logits)
        return RowCut(floor, functools.partial(ticket.whole_row, row))

    def _timing(self) -> StepTiming:
        """Each worker is a stage. This machine is another, along with all that llama.cpp had to wait for."""
        latency_s = self._host_s
        host_stage_s = self._host_s
        worker_stage_s = collections.defaultdict[str, float](float)
        for worker, answer, has_blocked in self._awaited:
            worker_stage_s[worker] += answer.busy_s
            latency_s += answer.busy_s
            if answer.work.graphs or has_blocked:
                latency_s += answer.round_trip_s
            if has_blocked:
                host_stage_s = latency_s
        return StepTiming(latency_s, max([host_stage_s, *worker_stage_s.values()]))


def _call_after(answers: list[Answer], callback: Callable[[], None]) -> None:
    """Calls back once all these answers have arrived. The last is usually the last to arrive."""
    missing = [answer for answer in answers if not answer.done()]
    if missing:
        missing[-1].add_done_callback(lambda _: _call_after(missing[:-1], callback))
    else:
        callback()

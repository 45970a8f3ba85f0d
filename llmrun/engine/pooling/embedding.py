"""The loop of an embedding or reranking model. Its texts can't be cut into steps, and nothing is cached."""

import collections
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from llmrun.engine.cache_controls import Gauge
from llmrun.engine.input_processor import translate
from llmrun.engine.kv.offload import DeviceCache
from llmrun.engine.output_buffer import Emit
from llmrun.engine.pooling.inputs import PoolingInputs
from llmrun.engine.protocol import (
    WRITES_NO_TEXT,
    Answer,
    Cancel,
    Command,
    Detokenize,
    Embed,
    EmptyDeviceCache,
    Failed,
    Generate,
    Pause,
    ReportMemory,
    Resume,
    Tokenize,
)
from llmrun.engine.step_deadline import StepDeadline
from llmrun.errors import ArgumentError, EngineError, Error
from llmrun.native.pooler import Pooler
from llmrun.types.batch import Span


@dataclass
class _Job:
    texts: collections.deque[list[int]]  # that are left
    normalize: bool
    tokens: int
    rows: list[bytes] = field(default_factory=list)


class EmbeddingLoop:
    """`hurry` and `handle` are for the thread that takes commands."""

    def __init__(
        self,
        pooler: Pooler,
        passages: PoolingInputs,
        memory: DeviceCache,
        gauge: Gauge,
        step_tokens: int,
        emit: Emit,
        step_deadline: StepDeadline,
    ) -> None:
        self._pooler, self._passages, self._memory, self._gauge = pooler, passages, memory, gauge
        self._step_tokens, self._emit, self._step_deadline = step_tokens, emit, step_deadline
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._jobs: dict[int, _Job] = {}
        self._is_paused = self._is_released = False

    def hurry(self, id: int, command: Command) -> None:
        if isinstance(command, Cancel):
            self._inbox.put(lambda: self._jobs.pop(id, None))

    def handle(self, id: int, command: Command) -> None:
        try:
            match command:
                case Embed():
                    texts = self._passages.tokens_of(command)
                    job = _Job(collections.deque(texts), command.normalize, sum(map(len, texts)))
                    self._inbox.put(lambda: self._jobs.update({id: job}))
                case Generate():
                    raise ArgumentError(WRITES_NO_TEXT)
                case Tokenize() | Detokenize():
                    self._emit([(id, translate(self._passages.vocabulary, command))])
                case Cancel():
                    self.hurry(id, command)
                case _:
                    self._inbox.put(lambda: self._emit([(id, Answer(self._control(command)))]))
        except Error as error:
            self._emit([(id, Failed(error))])

    def run(self) -> NoReturn:
        while True:
            if self._is_paused or not self._jobs or not self._inbox.empty():
                self._step_deadline.rest()
                message = self._inbox.get()
                self._step_deadline.work()
                message()
            else:
                self._step()

    def _control(self, command: Command) -> object:
        if isinstance(command, Pause | Resume):
            self._is_paused = isinstance(command, Pause)
        elif isinstance(command, EmptyDeviceCache):
            held_bytes = self._gauge.cache_bytes(self._is_released)
            self._memory.release()
            self._is_released = True
            return held_bytes
        return self._gauge.read(self._is_released) if isinstance(command, ReportMemory) else None

    def _step(self) -> None:
        """Short jobs go first, so that a search doesn't wait for an index to be built."""
        try:
            if self._is_released:
                self._memory.take()
                self._is_released = False
        except Error as error:
            self._end([(id, Failed(error)) for id in self._jobs])
            return
        spans, owners, room = list[Span](), list[int](), self._step_tokens
        for id, job in sorted(self._jobs.items(), key=lambda item: len(item[1].texts)):
            while job.texts and len(spans) < self._pooler.params.sequences and (len(job.texts[0]) <= room or not spans):
                room -= len(tokens := job.texts.popleft())
                spans.append(Span(len(spans), 0, tokens, len(tokens)))
                owners.append(id)
        self._step_deadline.begin_step(spans)
        started = time.perf_counter()
        rows = self._pooler.submit(spans).result().pooled
        self._step_deadline.end_step(time.perf_counter() - started)
        damaged = {id for id, row in zip(owners, rows, strict=True) if not np.isfinite(row).all()}
        for id, row in zip(owners, rows, strict=True):
            job = self._jobs[id]
            job.rows.append((row / (np.linalg.norm(row) or 1) if job.normalize else row).tobytes())
        self._end([(id, Failed(EngineError("The result is not finite. Fetch the model again."))) for id in damaged])
        self._end([(id, Answer((job.tokens, job.rows))) for id, job in self._jobs.items() if not job.texts])

    def _end(self, events: Sequence[tuple[int, Answer | Failed]]) -> None:
        for id, _ in events:
            del self._jobs[id]
        if events:
            self._emit(list(events))

"""This is the loop of an embedding or reranking model. Its texts can't be cut into steps, and nothing is cached."""

import collections
import time
from collections.abc import Sequence

import numpy as np

from llmrun.engine.kv.offload import DeviceCache
from llmrun.engine.loop import EngineLoop
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.protocol import Answer, Event, Failed, Pooled, SlotReport
from llmrun.errors import EngineError
from llmrun.types.batch import Rows, Span


class PoolingRequest:
    """One `Embed` command: the tokens of its texts that are left, and the results of the others, in order."""

    def __init__(self, id: int, texts: Sequence[list[int]], normalize: bool) -> None:
        self.id = id
        self.texts = collections.deque(texts)
        self.normalize = normalize
        self.prompt_tokens = sum(map(len, texts))
        self.results: list[bytes] = []
        self.started_at = 0.0  # when its first text was scheduled


class EmbeddingLoop(EngineLoop[PoolingRequest]):
    """The loop that pools. Texts of all open requests share its steps, and each request gets one answer at its end."""

    def __init__(
        self,
        runner: ModelRunner,
        memory: DeviceCache,
        step_texts: int,
        step_tokens: int,
        output_buffer: OutputBuffer,
    ) -> None:
        super().__init__(output_buffer)
        self._runner = runner
        self._memory = memory
        self._step_texts = step_texts  # the most in a step
        self._step_tokens = step_tokens  # the most in a step, unless one text alone has more
        self._requests: dict[int, PoolingRequest] = {}
        self._is_memory_released = False

    def _step(self) -> None:
        batch, owners = self._schedule()
        output = self._runner.submit(batch).borrow()
        self._output_buffer.add(self._update_from_output(owners, output.pooled))
        self._output_buffer.flush()

    def _schedule(self) -> tuple[list[Span], list[PoolingRequest]]:
        """Returns a span for each text of the next step, and the request of each.

        Requests with few texts go first, so that a search doesn't wait for an index to be built.
        """
        batch: list[Span] = []
        owners = []
        room = self._step_tokens
        for request in sorted(self._requests.values(), key=lambda each: len(each.texts)):
            while request.texts and len(batch) < self._step_texts:
                if batch and len(request.texts[0]) > room:
                    break
                request.started_at = request.started_at or time.perf_counter()
                tokens = request.texts.popleft()
                room -= len(tokens)
                batch.append(Span(sequence=len(batch), start=0, inputs=tokens, outputs=len(tokens)))
                owners.append(request)
        return batch, owners

    def _update_from_output(self, owners: Sequence[PoolingRequest], pooled: Rows) -> list[tuple[int, Event]]:
        """Stores the rows, and returns an event for each request that has ended."""
        ended: dict[int, Event] = {}
        for request, row in zip(owners, pooled, strict=True):
            if not np.isfinite(row).all():
                ended[request.id] = Failed(EngineError("The result is not finite. Fetch the model again."))
                continue
            if request.normalize:
                row /= np.linalg.norm(row) or 1
            request.results.append(row.tobytes())
        for id, request in self._requests.items():
            if not request.texts and id not in ended:
                seconds = time.perf_counter() - request.started_at
                ended[id] = Answer(Pooled(request.prompt_tokens, request.results, seconds))
        for id in ended:
            del self._requests[id]
        return list(ended.items())

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def is_memory_released(self) -> bool:
        return self._is_memory_released

    def release_memory(self) -> None:
        self._memory.release()
        self._is_memory_released = True

    def take_memory(self) -> None:
        if self._is_memory_released:
            self._memory.take()
            self._is_memory_released = False

    def flush_cache(self) -> None:
        """Does nothing, since nothing is cached."""

    def retract(self) -> None:
        """Does nothing, since a request holds no cells between steps."""

    def report_slots(self) -> list[SlotReport]:
        """Returns none, for the same reason."""
        return []

    def _add(self, work: PoolingRequest) -> None:
        self._requests[work.id] = work

    def _abort(self, id: int) -> None:
        self._requests.pop(id, None)

    def _open_ids(self) -> set[int]:
        return set(self._requests)

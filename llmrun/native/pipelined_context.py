"""Wraps a context whose steps return before the workers have computed them, so that several can be in flight."""

from typing import Any, Protocol

from llmrun.config.context_params import ContextParams
from llmrun.native.context import Context
from llmrun.native.devices import free_bytes
from llmrun.native.library import ggml
from llmrun.native.model import NativeModel
from llmrun.types.batch import Batch, OutputShape, StepHandle, StepOutput


class StepRelay(Protocol):
    """Answers llama.cpp's reads of the workers' results with tickets. `cluster.relay.relay.Relay` is the real one."""

    @property
    def freed_buffers(self) -> int:
        """Counts the buffers that this process has freed on workers."""

    def begin_call(self, shape: OutputShape, wants_top_logits: bool) -> None:
        """Allows tickets until `end_call`."""

    def end_call(self, output: StepOutput) -> StepHandle:
        """Takes what llama.cpp holds for the call's output, and returns a handle for the real one.

        The relay must have answered a request of the call's that came after all its others, for each worker.
        """


class PipelinedContext(Context):
    """A context whose outputs all come through the relay. What llama.cpp takes for logits goes only to the relay."""

    def __init__(
        self, model: NativeModel, params: ContextParams, relay: StepRelay, target: Context | None = None
    ) -> None:
        super().__init__(model, params, target)
        self._relay = relay
        hidden_width = model.hidden_rows.width if model.hidden_rows else 0
        self._shape = OutputShape(model.vocabulary_size, hidden_width, is_head=bool(target))
        self._freed_buffers = relay.freed_buffers  # by the end of this context's last call
        devices = (*model.layout.devices, *(target.layout.devices if target else ()))  # a head may use its model's
        self._device_of_worker = {device.worker.name: device for device in devices if device.worker}

    def _compute(self, struct: Any, spans: Batch, encodes: bool = False) -> StepHandle:
        if self._relay.freed_buffers != self._freed_buffers:
            self._forget_graph()
        wants_top_logits = all(span.top_logits_suffice for span in spans if span.outputs)
        self._relay.begin_call(self._shape, wants_top_logits)
        output = super()._compute(struct, spans, encodes).borrow()
        for device in self._device_of_worker.values():  # a last ubatch without outputs ends with no read
            free_bytes(device)
        self._freed_buffers = self._relay.freed_buffers
        return self._relay.end_call(output)

    def _forget_graph(self) -> None:
        """Makes llama.cpp send its next graph whole, by reserving the largest one again.

        A worker forgets all graphs when any buffer is freed, as when another context grows one. llama.cpp doesn't
        notice, and would abort on asking it to repeat this context's last.
        """
        tokens = min(self.cells, self.params.ubatch_size)
        ggml.llama_graph_reserve(self.pointer, tokens, self.params.sequences, min(tokens, self.params.outputs))

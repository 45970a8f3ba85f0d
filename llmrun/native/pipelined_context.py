"""Wraps a context whose steps return before the workers have computed them, so that several can be in flight."""

from typing import Any, Protocol

from llmrun.config.context_params import ContextParams
from llmrun.native.context import Context
from llmrun.native.devices import free_bytes
from llmrun.native.model import NativeModel
from llmrun.types.batch import Batch, StepHandle, StepOutput


class StepRelay(Protocol):
    """Answers llama.cpp's reads of the workers' results with tickets. `cluster.relay.relay.Relay` is the real one."""

    def begin_call(self, vocabulary_size: int, wants_top_logits: bool) -> None:
        """Allows tickets until `end_call`."""

    def end_call(self, output: StepOutput) -> StepHandle:
        """Takes what llama.cpp holds for the call's output, and returns a handle for the real one.

        The relay must have answered a request of the call's that came after all its others, for each worker.
        """


class PipelinedContext(Context):
    """A context whose outputs all come through the relay. What llama.cpp takes for logits goes only to the relay."""

    def __init__(self, model: NativeModel, params: ContextParams, relay: StepRelay) -> None:
        super().__init__(model, params)
        self._relay = relay
        self._device_of_worker = {device.worker.name: device for device in model.layout.devices if device.worker}

    def _compute(self, struct: Any, spans: Batch) -> StepHandle:
        wants_top_logits = all(span.top_logits_suffice for span in spans if span.outputs)
        self._relay.begin_call(self._model.vocabulary_size, wants_top_logits)
        output = super()._compute(struct, spans).borrow()
        for device in self._device_of_worker.values():  # a last ubatch without outputs ends with no read
            free_bytes(device)
        return self._relay.end_call(output)

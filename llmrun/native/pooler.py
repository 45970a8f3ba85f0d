"""Wraps the context of an embedding or reranking model, which reads whole texts and gives a vector for each."""

import numpy as np

from llmrun.config.context_params import RANK
from llmrun.native.context import Context
from llmrun.native.library import llama
from llmrun.types.batch import NO_ROWS, Batch, StepHandle, StepOutput


class Pooler(Context):
    """A context that keeps nothing between steps, and whose outputs have `pooled` rows in place of logits."""

    def submit(self, batch: Batch) -> StepHandle:
        """Starts a step in which each span is a whole text, and all of its tokens are outputs."""
        self.clear()
        return super().submit(batch)

    def _split_into_calls(self, batch: Batch) -> list[Batch]:
        return [batch]

    def _read_output(self, spans: Batch) -> StepOutput:
        width = 1 if self._model.pooling == RANK else self._model.output_width
        vectors = [llama.llama_get_embeddings_seq(self.pointer, span.sequence)[:width] for span in spans]
        return StepOutput(NO_ROWS, pooled=np.array(vectors, np.float32))

"""The context of an embedding or reranking model, which reads whole texts and gives a vector for each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llmrun.config.context_params import RANK
from llmrun.native.context import Context
from llmrun.native.library import llama
from llmrun.types.batch import Span


class Pooler(Context):
    def decode(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """A row for each span, all of whose tokens must be outputs."""
        self.clear()
        self._run(spans)
        width = 1 if self._model.pooling == RANK else llama.llama_model_n_embd_out(self._model.pointer)
        return np.array(
            [llama.llama_get_embeddings_seq(self.pointer, each.sequence)[:width] for each in spans], np.float32
        )

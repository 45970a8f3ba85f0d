"""Has a context give out hidden states beside its logits, and reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llmrun.native.library import llama
from llmrun.types.batch import Batch, Rows


class HiddenRows(NamedTuple):
    """Says what a row consists of: one piece of `width` numbers from each source."""

    sources: Sequence[int | None]  # a block for its input, or None for the state that the output layer reads
    width: int
    only_outputs: bool = False  # whether only the cells that have logits get a row

    def enable(self, context: int) -> None:
        """Makes every later step of the context keep these rows."""
        for block in self.sources:
            if block is None:
                llama.llama_set_embeddings_nextn(context, True, self.only_outputs)
            else:
                llama.llama_set_embeddings_layer_inp(context, block, True)

    def read(self, context: int, spans: Batch) -> dict[int, Rows]:
        """Waits for the last call, and returns a copy of the rows of each span that has any, by its sequence."""
        counts = [span.outputs if self.only_outputs else len(span.inputs) for span in spans]
        total = sum(counts)
        if not total:
            return {}
        pieces = [np.ctypeslib.as_array(_address(context, block), (total, self.width)) for block in self.sources]
        rows = np.concatenate(pieces, axis=1)
        hidden = {}
        begin = 0
        for span, count in zip(spans, counts, strict=True):
            if count:
                hidden[span.sequence] = rows[begin : begin + count]
            begin += count
        return hidden


def _address(context: int, block: int | None) -> object:
    if block is None:
        return llama.llama_get_embeddings_nextn(context)
    return llama.llama_get_embeddings_layer_inp(context, block)

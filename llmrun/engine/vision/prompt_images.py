"""Says which of a prompt's cells hold images, and makes the spans that compute them."""

import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from llmrun.engine.kv.keys import Keys, image_keys
from llmrun.engine.vision.encoder_cache import EncoderCache
from llmrun.types.batch import Positions, Span
from llmrun.types.images import Image


class ImageChunk(NamedTuple):
    """The consecutive cells that one pass of the encoder fills: a whole image, or one of its tiles."""

    part: int  # the image's index among the prompt's parts
    start: int
    end: int
    content: str  # names all that its rows depend on
    cache_key: Hashable  # of its rows in the encoder cache
    next_position: int  # of the cell after it. Under M-RoPE that is less than `end`.
    positions: Positions | None = None  # of its cells, under M-RoPE


class PromptImages:
    """Holds the chunks of one prompt, for all choices of its request. It never changes."""

    def __init__(
        self, parts: Sequence[str | Image], chunks: Sequence[ImageChunk], is_causal: bool, cache: EncoderCache
    ) -> None:
        self.parts = parts
        self.chunks = chunks
        self._is_causal = is_causal
        self._cache = cache
        self._ends = [chunk.end for chunk in chunks]

    def mark(self, keys: Keys) -> None:
        """Replaces the keys of the images' cells with ones that follow from their content."""
        for chunk in self.chunks:
            keys[chunk.start : chunk.end] = image_keys(chunk.content, chunk.end - chunk.start)

    def without_images(self, tokens: Sequence[int]) -> list[int]:
        """Returns the prompt's tokens of text."""
        starts = [0, *self._ends]
        ends = [*(chunk.start for chunk in self.chunks), len(tokens)]
        return [token for start, end in zip(starts, ends, strict=True) for token in tokens[start:end]]

    def next_image(self, cell: int) -> list[ImageChunk]:
        """Returns the chunks of the first image that has cells from that one on, but for those before the cell."""
        later = self.chunks[bisect.bisect(self._ends, cell) :]
        return [chunk for chunk in later if chunk.part == later[0].part]

    def chunk_at(self, cell: int) -> ImageChunk | None:
        chunk = self._first_after(cell)
        return chunk if chunk and chunk.start <= cell else None

    def edge_after(self, length: int) -> int:
        """Returns the length, or the end of the chunk that it would cut in two."""
        chunk = self.chunk_at(length)
        return chunk.end if chunk and chunk.start < length else length

    def span_end(self, start: int, end: int) -> int:
        """Returns how far towards `end` one span can go. That is `start` itself until the rows there are encoded."""
        chunk = self._first_after(start)
        if not chunk:
            return end
        if start < chunk.start:
            return min(end, chunk.start)
        return min(end, chunk.end) if chunk.cache_key in self._cache else start

    def needs_whole_span(self, start: int) -> bool:
        """Tells whether the cells from there to their chunk's end attend to each other, and so can't be divided."""
        return not self._is_causal and self.chunk_at(start) is not None

    def span(self, sequence: int, start: int, end: int) -> Span | None:
        """Returns the span of these cells if they are an image's."""
        chunk = self.chunk_at(start)
        if not chunk:
            return None
        cells = slice(start - chunk.start, end - chunk.start)
        positions = None if chunk.positions is None else chunk.positions[:, cells]
        return Span(sequence, start, self._cache.get(chunk.cache_key)[cells], 0, positions, is_causal=self._is_causal)

    def text_positions(self, start: int, count: int) -> Positions | None:
        """Returns the positions of tokens from that cell on, or None if they are the cells' indexes."""
        earlier = bisect.bisect(self._ends, start)
        chunk = self.chunks[earlier - 1] if earlier else None
        if not chunk or chunk.next_position == chunk.end:
            return None
        first = chunk.next_position + start - chunk.end
        return np.arange(first, first + count, dtype=np.int32)

    def _first_after(self, cell: int) -> ImageChunk | None:
        index = bisect.bisect(self._ends, cell)
        return self.chunks[index] if index < len(self.chunks) else None

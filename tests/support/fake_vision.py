"""Provides a projector without weights, and puts the engine's real parts for images around it."""

import zlib
from types import SimpleNamespace

import numpy as np

from llmrun.engine.protocol import Pixels
from llmrun.engine.vision.encoder import ImageEncoder
from llmrun.engine.vision.encoder_cache import EncoderCache
from llmrun.engine.vision.inputs import ImageInputs
from llmrun.native.projector import EncodingError
from llmrun.types.images import Image, ImagePrompt

SLICES = 3


def image(name, cells, tiles=1):
    return Image(name, cells, tiles)


def rows_of(image, tile):
    """A row is one number, which the fake runner takes for a token."""
    return np.random.default_rng(zlib.crc32(repr((image, tile)).encode())).integers(1, 99, (image.width, 1))


class FakeVision:
    """Is its own projector and loader. An image has a tile for each row of its pixels, of a cell for each column."""

    name = identity = "fake"
    ubatch_size = 2**20
    has_mrope = False

    def __init__(self, is_causal=True, cache_bytes=2**20):
        self.is_causal = is_causal
        self.is_on_gpu = False
        self.failures = 0  # of the next passes
        self.encoded = []  # the images' names, one for each tile
        self.between_slices = None  # is called before the engine's turn
        self.needs = []  # that are yet to be answered
        self._parts = {}
        cache = EncoderCache(cache_bytes)
        self.encoder = ImageEncoder(self, cache, self.needs.append)
        self._inputs = ImageInputs(self, SimpleNamespace(bos=[]), cache)

    def tokenize(self, id, parts, owner=None):
        """Returns the tokens, the images, and what the runner should find in each cell."""
        self._parts[id] = parts
        tokens, images = self._inputs.tokenize(ImagePrompt(tuple(parts)), owner)
        runs = self.split(parts, dict.fromkeys(range(len(parts))))
        return tokens, images, [x for run in runs for x in (run if isinstance(run, list) else run.rows[:, 0].tolist())]

    def send_pixels(self):
        while self.needs:
            id, part = self.needs.pop(0)
            _, width, height = self._parts[id][part]
            self.encoder.add_pixels(id, Pixels(part, bytes(3 * width * height)))

    def get(self):
        return self

    def unload(self):
        pass

    def leave_gpu(self):
        self.is_on_gpu = False

    def split(self, parts, pixels):
        runs = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                runs.append(list(part.encode()))
                continue
            for tile in range(part.height):
                rows = rows_of(part, tile) if index in pixels else None
                cells = part.width
                runs += [SimpleNamespace(part=index, cells=cells, position_count=cells, rows=rows, name=part[0]), [10]]
        return runs

    def encode(self, chunk, between_slices):
        for _ in range(SLICES):
            if self.between_slices:
                self.between_slices()
            if not between_slices():
                return None
        if self.failures:
            self.failures -= 1
            raise EncodingError
        self.encoded.append(chunk.name)
        return chunk.rows

"""Encodes the images that running requests are about to read, one chunk at a time and the oldest request's first.

It runs on the decode thread, and hands that back between slices of its work. On a thread of its own, it and the model
would each start a thread for every core, and both would wait for their descheduled ones.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from llmrun.engine.kv.slot import Slot
from llmrun.engine.protocol import NeedPixels, Pixels
from llmrun.engine.request import Request
from llmrun.engine.vision.encoder_cache import EncoderCache
from llmrun.engine.vision.projector_loader import ProjectorLoader
from llmrun.engine.vision.prompt_images import ImageChunk, PromptImages
from llmrun.errors import EngineError, Error, ModelError
from llmrun.native.projector import EncodingError, NativeChunk
from llmrun.types.images import Image


class ImageError(Exception):
    """Says that one request's image can't be encoded, which is no fault of the engine's."""

    def __init__(self, cause: Error) -> None:
        self.cause = cause


class _Resized(NamedTuple):
    """One image of a prompt as the encoder takes it, once its pixels have come."""

    part: int
    chunks: Future[dict[int, NativeChunk]]  # by their first cells


class EncodeJob(NamedTuple):
    """A chunk that can be encoded now."""

    request_id: int
    images: PromptImages
    chunk: ImageChunk
    resized: _Resized
    needed: set[Hashable]  # the cache keys of all chunks that running requests are about to read


class ImageEncoder:
    """Owns the pixels of the images that are being encoded, which is at most one for each running request.

    Any thread may call `add_pixels`. All other methods are for the decode thread.
    """

    def __init__(self, loader: ProjectorLoader, cache: EncoderCache, ask: Callable[[NeedPixels], None]) -> None:
        self._loader = loader
        self._cache = cache
        self._ask = ask
        # Both forget a request when it ends.
        self._prompts = weakref.WeakValueDictionary[int, PromptImages]()
        self._resized = weakref.WeakKeyDictionary[PromptImages, _Resized]()

    def next_job(self, running: Mapping[Request, Slot]) -> EncodeJob | None:
        """Returns a chunk whose pixels are here, if one is wanted, and asks the parent for those of the others.

        Of several requests that want one chunk, the oldest sees to it.
        """
        ready = []
        needed: set[Hashable] = set()
        served: set[PromptImages] = set()  # the choices of a request have one image's pixels between them
        for request, slot in running.items():
            if not request.images:
                continue
            chunks = request.images.next_image(len(slot.keys))
            lacking = next((each for each in chunks if each.cache_key not in self._cache), None)
            if lacking and lacking.cache_key not in needed and request.images not in served:
                served.add(request.images)
                resized = self._resized_for(request.id, request.images, lacking.part)
                if resized.chunks.done():
                    ready.append(EncodeJob(request.id, request.images, lacking, resized, needed))
            needed.update(each.cache_key for each in chunks)
        return next(iter(ready), None)

    def add_pixels(self, id: int, pixels: Pixels) -> None:
        """Resizes an image that was asked for, unless its request has ended or gone on to another."""
        images = self._prompts.get(id)
        resized = self._resized.get(images) if images else None
        if not (images and resized and resized.part == pixels.part):
            return
        with contextlib.suppress(InvalidStateError):  # it was asked for twice
            try:
                resized.chunks.set_result(self._resize(images, pixels))
            except Exception as error:  # the decode thread raises it. Its traceback would keep the prompt alive.
                resized.chunks.set_exception(error.with_traceback(None))

    def encode(self, job: EncodeJob, between_slices: Callable[[], bool]) -> bool:
        """Puts a chunk's rows into the cache, and tells whether it has. Raises ImageError if it never will.

        `between_slices` stops it by returning False. A GPU that fails leaves the chunk for the CPU's turn.
        """
        try:
            tiles = job.resized.chunks.result()
            projector = self._loader.get()
        except Error as error:
            del self._resized[job.images]
            raise ImageError(error) from None
        try:
            rows = projector.encode(tiles[job.chunk.start], between_slices)
        except EncodingError:
            if projector.is_on_gpu:
                self._loader.leave_gpu()
                return False
            self._loader.unload()
            message = f"The projector {self._loader.name} failed on an image. Free some memory, or send a smaller one."
            raise ImageError(ModelError(message)) from None
        if rows is None:
            return False
        self._cache.put(job.chunk.cache_key, rows, job.needed)
        if job.chunk.start == max(tiles):
            del self._resized[job.images]
        return True

    def flush(self) -> None:
        """Forgets the encoded images."""
        self._cache.clear()

    def release_memory(self) -> None:
        """Frees the projector and the encoded images, until the next image."""
        self._cache.clear()
        self._loader.unload()

    def _resized_for(self, id: int, images: PromptImages, part: int) -> _Resized:
        resized = self._resized.get(images)
        if not resized or resized.part != part:
            resized = self._resized[images] = _Resized(part, Future())
            self._prompts[id] = images
            self._ask(NeedPixels(id, part))
        return resized

    def _resize(self, images: PromptImages, pixels: Pixels) -> dict[int, NativeChunk]:
        """The whole prompt is split again, since some projectors pad an image by its place in that."""
        if isinstance(pixels.data, Error):
            raise pixels.data
        image = images.parts[pixels.part]
        if not isinstance(image, Image) or len(pixels.data) != 3 * image.width * image.height:
            raise EngineError("An image's pixels don't match its size. This is a bug in llmrun.")
        runs = self._loader.get().split(images.parts, {pixels.part: pixels.data})
        tiles = [run for run in runs if not isinstance(run, list) and run.part == pixels.part]
        chunks = [chunk for chunk in images.chunks if chunk.part == pixels.part]
        if [tile.cells for tile in tiles] != [chunk.end - chunk.start for chunk in chunks]:
            raise EngineError(f"The projector {self._loader.name} cuts an image otherwise than its size says.")
        return {chunk.start: tile for chunk, tile in zip(chunks, tiles, strict=True)}

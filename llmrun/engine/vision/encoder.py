"""Encodes the images that running requests are about to read, one chunk at a time and the oldest request's first.

It runs on the decode thread, and hands that back between slices of its work. On a thread of its own, it and the model
would each start a thread for every core, and both would wait for their descheduled ones.
"""

import contextlib
import time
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
from llmrun.native.projector import NativeChunk, NativeProjector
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

    request: Request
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
                    ready.append(EncodeJob(request, lacking, resized, needed))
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
            except Exception as error:  # the decode thread raises it
                resized.chunks.set_exception(error)

    def encode(self, job: EncodeJob, between_slices: Callable[[], bool]) -> float:
        """Puts a chunk's rows into the cache, and returns the seconds that this took, without those between slices.

        It returns 0 if `between_slices` has stopped it by returning False, or if the chunk is to be tried again.
        """
        try:
            tiles = job.resized.chunks.result()
            projector = self._loader.get()
        except Error as error:
            raise ImageError(error) from None
        goes_on = True
        lent_s = 0.0

        def lend() -> bool:
            nonlocal goes_on, lent_s
            lent_at = time.perf_counter()
            goes_on = between_slices()
            lent_s += time.perf_counter() - lent_at
            return goes_on

        started_at = time.perf_counter()
        rows = projector.encode(tiles[job.chunk.start], lend)
        if rows is None:
            if goes_on:
                self._on_failure(projector)
            return 0
        self._cache.put(job.chunk.cache_key, rows, job.needed)
        if job.chunk.start == max(tiles) and job.request.images:
            del self._resized[job.request.images]
        return time.perf_counter() - started_at - lent_s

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

    def _on_failure(self, projector: NativeProjector) -> None:
        """A GPU whose memory has been taken since the plan was made leaves the work to the CPU."""
        if not projector.is_on_gpu:
            message = f"The projector {self._loader.name} failed on an image. Free some memory, or send a smaller one."
            raise ImageError(ModelError(message))
        self._loader.leave_gpu()

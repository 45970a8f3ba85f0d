"""Wraps libmtmd, which cuts a prompt with images into chunks, and encodes an image's chunk as rows of embeddings."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from llmrun.config.projector import Projector
from llmrun.errors import ModelError, SetupError
from llmrun.native.devices import handle
from llmrun.native.library import llama
from llmrun.native.log import callback_without_debug, recording
from llmrun.native.model import NativeModel
from llmrun.toolchain.builds import LIBRARY_VARIABLE
from llmrun.types.batch import Positions, Rows
from llmrun.types.devices import Device
from llmrun.types.images import Image

_NODES_PER_SLICE = 16  # about half of one of the encoder's blocks
# libmtmd scales a small image up to 70 tokens and then rounds up, which a ubatch below this size may not hold.
_ROOMY_UBATCH = 128


class EncodingError(Exception):
    """Says that the encoder has failed, as for lack of memory. Its projector must not encode again."""


class NativeChunk:
    """Owns a copy of an `mtmd_input_chunk` of an image: all of it, or one of its tiles."""

    def __init__(self, pointer: int) -> None:
        mtmd = mtmd_bindings()
        self.pointer: int = mtmd.mtmd_input_chunk_copy(pointer)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self.pointer)
        self.part = int(mtmd.mtmd_input_chunk_get_id(pointer))  # the image's index among the prompt's parts
        self.cells: int = mtmd.mtmd_input_chunk_get_n_tokens(pointer)
        self.position_count: int = mtmd.mtmd_input_chunk_get_n_pos(pointer)  # by which the next position advances

    def mrope_positions(self, first: int) -> Positions:
        """Returns the rows t, y, x and z of its cells' positions, for a chunk that starts at that position."""
        mtmd = mtmd_bindings()
        positions = (mtmd.mtmd_decoder_pos * self.cells)()
        mtmd.mtmd_helper_image_get_decoder_pos(mtmd.mtmd_input_chunk_get_tokens_image(self.pointer), first, positions)
        t, x, y, z = np.frombuffer(positions, np.int32).reshape(-1, 4).T
        return np.stack([t, y, x, z])


class NativeProjector:
    """Owns an `mtmd_context`, which is freed with it. Any thread may `split`, and only the decode thread `encode`."""

    def __init__(self, model: NativeModel, projector: Projector, gpu: Device | None, threads: int, ubatch: int) -> None:
        mtmd = mtmd_bindings()
        self._name = projector.path.name
        self._width = model.input_width
        self._vocabulary = model.vocabulary
        self._slices = _Slices()
        self._callback = llama.ggml_backend_sched_eval_callback(self._slices.on_node)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = gpu is not None
        params.device = handle(gpu) if gpu else None
        params.n_threads = threads
        params.print_timings = False
        params.cb_eval = self._callback
        if projector.is_resizable and not projector.is_causal and projector.most_tokens > ubatch:
            params.image_max_tokens = ubatch
            params.image_min_tokens = max(1, ubatch // 2) if ubatch < _ROOMY_UBATCH else -1
        with recording() as log:
            self._pointer: int = mtmd.mtmd_init_from_file(os.fsencode(projector.path), model.pointer, params)
        if not self._pointer:
            raise ModelError(
                f"The projector {self._name} can't be loaded: {log.reason}. Give the one that was published with the "
                "model as --mmproj."
            )
        weakref.finalize(self, mtmd.mtmd_free, self._pointer)
        if any("failed to allocate" in line for line in log.errors):  # libmtmd goes on, and crashes on the first image
            raise ModelError(f"The projector {self._name} has no room for its buffers. Free some memory.")
        self.is_on_gpu = gpu is not None
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._pointer, None)
        self.has_mrope: bool = mtmd.mtmd_decode_use_mrope(self._pointer)

    def split(self, parts: Sequence[str | Image], pixels: Mapping[int, bytes]) -> list[list[int] | NativeChunk]:
        """Returns a prompt's runs of tokens, and its images' chunks, with the model's own markers around those.

        Only the parts that have `pixels` are resized, and can be encoded. The chunks of the others follow from their
        sizes.
        """
        mtmd = mtmd_bindings()
        with contextlib.ExitStack() as stack:
            structs = []
            for index, part in enumerate(parts):
                if isinstance(part, str):
                    texts = (each.encode() for each in self._vocabulary.quick_parts(part))
                    given = (mtmd.mtmd_input_text(data, len(data), False, True) for data in texts)
                    structs += [mtmd.mtmd_input_part(text=ctypes.pointer(text)) for text in given]
                    continue
                rgb = ctypes.cast(ctypes.c_char_p(pixels.get(index)), ctypes.POINTER(ctypes.c_uint8))
                bitmap = mtmd.mtmd_bitmap_init(part.width, part.height, rgb)
                stack.callback(mtmd.mtmd_bitmap_free, bitmap)
                mtmd.mtmd_bitmap_set_id(bitmap, str(index).encode())
                structs.append(mtmd.mtmd_input_part(bitmap=bitmap))
            chunks = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            array = (ctypes.POINTER(mtmd.mtmd_input_part) * len(structs))(*map(ctypes.pointer, structs))
            with recording() as log:
                if mtmd.mtmd_tokenize_from_parts(self._pointer, chunks, array, len(structs), False):
                    raise ModelError(f"The projector {self._name} can't take an image: {log.reason}. Try another size.")
            count = mtmd.mtmd_input_chunks_size(chunks)
            return [_copy_of(mtmd.mtmd_input_chunks_get(chunks, index)) for index in range(count)]

    def encode(self, chunk: NativeChunk, between_slices: Callable[[], bool]) -> Rows | None:
        """Returns a row for each of the chunk's cells, or None if `between_slices` has returned False.

        That is called on this thread after each slice of the work, and may compute with other contexts.
        """
        mtmd = mtmd_bindings()
        self._slices.start(between_slices)
        status = mtmd.mtmd_encode_chunk(self._pointer, chunk.pointer)
        if not self._slices.finish():
            return None
        if status:
            raise EncodingError
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._pointer), (chunk.cells, self._width)).copy()


class _Slices:
    """Cuts the encoder's graph into slices, as ggml's callback for its nodes."""

    def __init__(self) -> None:
        self.start(None)

    def start(self, between: Callable[[], bool] | None) -> None:
        self._between = between
        self._nodes = 0
        self._goes_on = True
        self._error: BaseException | None = None

    def finish(self) -> bool:
        """Tells whether every slice was computed. It raises what the function between them has raised."""
        self._between = None
        if self._error:
            raise self._error
        return self._goes_on

    def on_node(self, tensor: object, is_asking: bool, _: object) -> bool:
        """Answers whether a slice ends with this node, and then, once that is computed, whether to go on."""
        if is_asking:
            self._nodes += 1
            return self._nodes % _NODES_PER_SLICE == 0
        if self._goes_on and self._between:
            try:
                self._goes_on = self._between()
            except BaseException as error:  # it can't pass through C
                self._error = error
                self._goes_on = False
        return self._goes_on


def _copy_of(chunk: int) -> list[int] | NativeChunk:
    mtmd = mtmd_bindings()
    if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return NativeChunk(chunk)
    count = ctypes.c_size_t()
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value])


@functools.cache
def mtmd_bindings() -> Any:
    """Returns the bindings, which load the library. A model that gets no image never needs it."""
    if libraries := os.environ.get(LIBRARY_VARIABLE):
        os.environ.setdefault("MTMD_CPP_LIB", libraries)
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"Images need llama.cpp's libmtmd, which this build lacks ({error}). Run `llmrun setup`, and load the "
            "model again."
        ) from None
    mtmd_cpp.mtmd_log_set(callback_without_debug, None)
    return mtmd_cpp

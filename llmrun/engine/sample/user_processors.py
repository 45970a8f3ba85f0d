"""Runs the functions that a user gave as `logits_processors`, and turns their failures into their request's error."""

import contextlib
import linecache
import pickle
import sys
import traceback
from collections.abc import Iterator, Sequence

import numpy as np

from llmrun.engine.protocol import PickledProcessors
from llmrun.engine.sample.token_history import TokenHistory
from llmrun.errors import ArgumentError
from llmrun.types.logits import Logits


class UserProcessors:
    """Holds one choice's own copy of the functions. They see only the model's logits, and never a drafter's."""

    def __init__(self, pickled: PickledProcessors, prompt: Sequence[int]) -> None:
        self._sources = pickled.sources
        self._history = TokenHistory(prompt)
        own_folders = sys.path
        sys.path = [*pickled.module_folders, *own_folders]
        try:
            with self._failures_of("logits_processors could not be loaded in the engine's process"):
                self._functions = pickle.loads(pickled.data)
        finally:
            # A function may import more when it runs, but no file of the user's may replace a module of the engine's.
            sys.path = list(dict.fromkeys([*own_folders, *pickled.module_folders]))

    def apply(self, logits: Logits) -> None:
        """Replaces the row with what the functions make of it. Raises ArgumentError if one of them fails."""
        for index, function in enumerate(self._functions):
            name = f"logits_processors[{index}]"
            with self._failures_of(f"{name} raised an exception"):
                # Copies, since a function may keep its arguments, and the row is llama.cpp's memory.
                result = function(self._history.tokens.astype(np.intc), logits.copy())
                row = np.asarray(result, np.float32)
            if row.shape != logits.shape:
                returned = "None" if result is None else f"an array of shape {row.shape}"
                raise ArgumentError(f"{name} returned {returned}. Return the {len(logits)} logits.")
            if not np.isfinite(row.max()) and np.isfinite(logits.max()):
                raise ArgumentError(f"{name} returned NaN or +inf, or banned every token. Leave one that can be drawn.")
            logits[:] = row

    def accept(self, token: int) -> None:
        self._history.append(token)

    @contextlib.contextmanager
    def _failures_of(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # even sys.exit() must fail only this request
            for file, lines in self._sources.items():
                if lines:
                    linecache.cache[file] = (0, None, lines, file)
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            raise ArgumentError(f"{what}:\n{text.rstrip()}") from None

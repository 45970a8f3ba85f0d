"""Checks a request's `logits_processors`, and pickles them for the engine's process."""

import io
import linecache
import marshal
import os
import sys
from types import CodeType
from typing import Any

import cloudpickle

from llmrun.config import checks
from llmrun.engine.protocol import PickledProcessors
from llmrun.errors import ArgumentError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name of a function's file, which cloudpickle would drop, and collects those files' lines."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        return marshal.loads, (marshal.dumps(value),)  # the engine runs this same interpreter


def pickled_processors(given: object) -> PickledProcessors | None:
    """Returns the functions with all that they refer to, as it is now, or None if there are none."""
    functions = () if given is None else checks.items("logits_processors", given)
    if not functions:
        return None
    for index, function in enumerate(functions):
        if not callable(function):
            raise ArgumentError(
                f"logits_processors[{index}] must be a function of the tokens and the logits, not "
                f"{checks.brief(function)}."
            )
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(functions)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise ArgumentError(
            f"logits_processors can't be sent to the engine's process: {error}. Let them refer only to plain data, and "
            "not to a Model, an open file or a lock."
        ) from None
    folders = tuple(os.path.abspath(each) for each in sys.path)  # noqa: PTH100
    return PickledProcessors(file.getvalue(), folders, pickler.sources)

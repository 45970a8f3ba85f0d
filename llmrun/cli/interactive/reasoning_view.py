"""Shows a model's reasoning apart from its answer."""

import itertools
from collections.abc import Callable, Iterator

from llmrun import Stream
from llmrun.system.terminal import printable


def answer_after_reasoning(stream: Stream, show: Callable[[str], None]) -> Iterator[str]:
    """Returns when the answer begins."""
    chunks, has_reasoned = stream.chunks(), False
    first = ""
    for chunk in chunks:
        if chunk.reasoning:
            show(printable(chunk.reasoning))
            has_reasoned = True
        if first := chunk.text:
            break
    if has_reasoned:
        show("\n\n")
    return filter(None, itertools.chain([first], (each.text for each in chunks)))

"""Shows a model's reasoning apart from its answer."""

import itertools
from collections.abc import Callable, Iterator

from llmrun import Stream
from llmrun.system.terminal import printable


def answer_after_reasoning(stream: Stream, show: Callable[[str], None]) -> Iterator[str]:
    """Passes the reasoning to `show`, blocking until the answer begins. Returns an iterator of the answer's text."""
    chunks = stream.chunks()
    has_reasoned = False
    first_text = ""
    for chunk in chunks:
        if chunk.reasoning:
            show(printable(chunk.reasoning))
            has_reasoned = True
        if chunk.text:
            first_text = chunk.text
            break
    if has_reasoned:
        show("\n\n")
    return filter(None, itertools.chain([first_text], (each.text for each in chunks)))

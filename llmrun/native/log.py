"""llama.cpp's log. It is the only place where a failed call says why, and where a load says what went where."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from llmrun.native.library import llama
from llmrun.system.child_process import VERBOSE_VARIABLE

_WARNING, _ERROR, _CONTINUED = 3, 4, 5


@dataclass
class Transcript:
    parts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def reason(self) -> str:
        """The first errors; later ones only repeat that the call failed."""
        return "; ".join(line.strip() for line in self.errors[:2]) or "it gave no reason"


_transcripts: list[Transcript] = []
_listeners: list[Callable[[str], None]] = []
_verbose = VERBOSE_VARIABLE in os.environ
_level = 0


def _receive(level: int, raw: bytes, _: object) -> None:
    global _level
    _level = _level if level == _CONTINUED else level
    text = raw.decode(errors="replace")
    for listener in _listeners:
        listener(text)
    for transcript in _transcripts:
        transcript.parts.append(text)
        if _level == _ERROR:
            transcript.errors.append(text)
    if _verbose or _level in (_WARNING, _ERROR):
        print(text, end="", file=sys.stderr, flush=True)


_callback = llama.llama_log_callback(_receive)


@contextlib.contextmanager
def recording() -> Iterator[Transcript]:
    """Also replaces the bindings' callback for good, since that one takes errors for debug lines."""
    llama.llama_log_set(_callback, None)
    transcript = Transcript()
    _transcripts.append(transcript)
    try:
        yield transcript
    finally:
        _transcripts.pop()


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Unlike `recording` it keeps nothing, so it suits a call that lasts for months."""
    llama.llama_log_set(_callback, None)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()

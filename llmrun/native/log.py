"""Captures llama.cpp's log, the only place where a failed call says why, and where a load says what went where."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from llmrun.native.library import llama
from llmrun.system.child_process import VERBOSE_VARIABLE

# These are values of ggml_log_level.
_DEBUG = 1
_WARNING = 3
_ERROR = 4
_CONTINUED = 5  # more of the message before


@dataclass(eq=False)
class Transcript:
    """Holds what llama.cpp logged during a `recording`."""

    parts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_quiet: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def reason(self) -> str:
        """Returns the first errors, since later ones only repeat that the call failed."""
        return "; ".join(line.strip() for line in self.errors[:2]) or "it gave no reason"


_transcripts: list[Transcript] = []
_listeners: list[Callable[[str], None]] = []
_verbose = VERBOSE_VARIABLE in os.environ
_level = 0


def _receive(level: int, raw: bytes, _: object) -> None:
    global _level
    if level != _CONTINUED:
        _level = level
    text = raw.decode(errors="replace")
    for listener in _listeners:
        listener(text)
    for transcript in _transcripts:
        transcript.parts.append(text)
        if _level == _ERROR:
            transcript.errors.append(text)
    is_quiet = any(transcript.is_quiet for transcript in _transcripts)
    if not is_quiet and (_verbose or _level in (_WARNING, _ERROR)):
        print(text, end="", file=sys.stderr, flush=True)


def _receive_unless_debug(level: int, raw: bytes, data: object) -> None:
    if level != _DEBUG:
        _receive(level, raw, data)


_callback = llama.llama_log_callback(_receive)
callback_without_debug = llama.llama_log_callback(_receive_unless_debug)  # for libmtmd, whose debug lines have prompts


@contextlib.contextmanager
def recording(quiet: bool = False) -> Iterator[Transcript]:
    """Collects what any thread logs during the block. With `quiet`, errors are expected, and are not printed.

    It replaces the bindings' callback for good, since that one takes errors for debug lines.
    """
    llama.llama_log_set(_callback, None)
    transcript = Transcript(is_quiet=quiet)
    _transcripts.append(transcript)
    try:
        yield transcript
    finally:
        _transcripts.remove(transcript)  # another thread may have begun a later one


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Passes on what is logged during the block. It keeps nothing, so it suits a call that lasts for months."""
    llama.llama_log_set(_callback, None)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()

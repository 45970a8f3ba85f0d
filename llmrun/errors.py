"""Defines every error that llmrun raises. A message says what happened and what to do next.

Errors are pickled from child processes to the user's. Unpickling calls the class with `args`, so a constructor must
accept whatever it passes on to `Exception.__init__`.
"""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_MAX_COMPARED_CHARACTERS = 200  # difflib is slow on a long word


class Error(Exception):
    """Every error of llmrun derives from this one."""

    replies: Sequence[Any] = ()  # from `chat_many`: each prompt's Reply, or None where it has none


class ArgumentError(Error, ValueError):
    """An argument or option has a value that can't be honoured."""


class ContextOverflowError(ArgumentError):
    """A prompt leaves no room for a reply, or a text to embed is longer than the context.

    `text` is the index of that text, and None for a prompt. `is_exact` is false if `prompt_tokens` is an estimate, as
    it is for a huge input that was not tokenized to its end.
    """

    def __init__(self, prompt_tokens: int, context: int, text: int | None = None, is_exact: bool = True) -> None:
        super().__init__(prompt_tokens, context, text, is_exact)
        self._count = str(prompt_tokens) if is_exact else f"about {prompt_tokens}"
        self._text_index = text
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __str__(self) -> str:
        if self._text_index is not None:
            return (
                f"This model's maximum context length is {self.context} tokens. However, text {self._text_index} has "
                f"{self._count} tokens. Split it, or ask to truncate it."
            )
        return (
            f"This model's maximum context length is {self.context} tokens. However, the prompt has "
            f"{self._count} tokens, which leaves no room for a reply. Shorten it, or raise the context "
            "(-c), which helps up to the length that the model was trained for."
        )


class IncompleteError(Error):
    """A value or a tool call was cut off."""


class UnknownModelError(ArgumentError):
    """A pool offers no model of that name."""


class TemplateError(ArgumentError):
    """The chat template is missing or broken, or it rejects the conversation."""


class RunawayError(TemplateError):
    """The template takes too much time or memory. It is not tried again with a simpler form of the conversation."""


class ModelError(Error):
    """A model can't be found, fetched, read or converted."""


class OutOfMemoryError(ModelError):
    """A device had less free memory than the plan counted on.

    `device` is its name. It is empty if llama.cpp doesn't name the device, which is then one of this machine's.
    `share` is the fraction of the device's planned bytes that the next plan may use.
    """

    # llama.cpp has no error code for this, so it is recognised by these words in the log.
    SIGNS = re.compile(r"out of memory|memory ran out|(unable|failed) to allocate|insufficient memory", re.IGNORECASE)

    def __init__(self, message: str, device: str, share: float = 0.75) -> None:
        super().__init__(message, device, share)
        self.device = device
        self.share = share

    def __str__(self) -> str:
        return str(self.args[0])


class WorkerError(Error):
    """An RPC worker can't be reached, is busy, or runs another build."""


class SilentWorkerError(WorkerError):
    """A worker didn't answer in time, as happens while it serves another client."""


class AbsentWorkerError(WorkerError):
    """The model fits only with a worker that is away. `absent` gives the reason for each, by its name."""

    def __init__(self, message: str, absent: Mapping[str, WorkerError] | None = None) -> None:
        super().__init__(message)
        self.absent = absent or {}


class RequiredWorkerError(WorkerError):
    """A plain worker that the user named can't be used, and trying again at once would not help."""


class FullWorkerError(WorkerError):
    """A paired worker answers, but others hold the memory that the model needs there."""

    def __init__(self, message: str, held_bytes: int = 0, room_bytes: int = 0) -> None:
        super().__init__(message)
        self.held_bytes = held_bytes  # by its clients
        self.room_bytes = room_bytes  # that it could still lend


class LostWorkerError(WorkerError):
    """The relay lost its connection to the worker named `worker`, which may be back already."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker


class HandOverError(LostWorkerError):
    """A worker's owner has paused or limited it. Neither the worker nor any request is at fault."""


class EngineError(Error):
    """The process that runs llama.cpp failed, died or was closed."""


class KilledError(EngineError):
    """The process was killed from outside. It didn't crash, so another try may well succeed."""


class StalledError(EngineError):
    """A worker took too long over an answer. It may be frozen, or only slow."""


class StrayTicketError(EngineError):
    """llama.cpp did something with one of the relay's tickets other than pass it on, so the step gave no output."""


class BusyError(Error):
    """A control, such as a reload, can't run now, because requests are open or the model is still loading."""


class SetupError(Error):
    """llama.cpp can't be built, or the installed build lacks something."""


class NoRpcError(SetupError):
    """The build was made without -DGGML_RPC=ON."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the nearest choice, to append to a message, or "" if no choice is near."""
    names = list(choices)
    word = word[:_MAX_COMPARED_CHARACTERS]
    near = difflib.get_close_matches(word, names, n=1)
    if word and not near:
        near = [name for name in names if name.startswith(word)]
    return f" Did you mean {near[0]!r}?" if near else ""

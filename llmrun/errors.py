"""Every error that llmrun raises. A message says what happened and what to do next."""

import difflib
import re
from collections.abc import Iterable, Mapping


class Error(Exception):
    """Base of all llmrun errors."""


class ArgumentError(Error, ValueError):
    """An argument or option has a value that can't be honoured."""


class ContextOverflowError(ArgumentError):
    """A prompt leaves no room for a reply."""

    def __init__(self, prompt_tokens: int, context: int, text: int | None = None, is_exact: bool = True) -> None:
        super().__init__(prompt_tokens, context, text, is_exact)
        self._count = f"{'' if is_exact else 'about '}{prompt_tokens}"  # a huge text is not read to its end
        self._text = text  # of those to embed
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __str__(self) -> str:
        if self._text is not None:
            return (
                f"This model's maximum context length is {self.context} tokens. However, text {self._text} has "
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
    """The template takes too much time or memory, so no other form of the conversation is worth a try."""


class ModelError(Error):
    """A model can't be found, fetched, read or converted."""


class OutOfMemoryError(ModelError):
    """A device had less room than planned. `share` is the part of its planned bytes that is worth trying next.

    The device is empty where llama.cpp doesn't name it, and is then one of this machine's.
    """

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
    """The model fits only with a worker that is away. `absent` says why each is."""

    def __init__(self, message: str, absent: Mapping[str, WorkerError] | None = None) -> None:
        super().__init__(message)
        self.absent = absent or {}


class LostWorkerError(WorkerError):
    """The tunnel lost this worker, which may be back already."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker


class EngineError(Error):
    """The process that runs llama.cpp failed, died or was closed."""


class KilledError(EngineError):
    """From outside, so nothing suggests that another try would fail too."""


class StalledError(EngineError):
    """The engine waited too long for a worker, and can't tell which."""


class BusyError(Error):
    """A control can't run while requests do."""


class SetupError(Error):
    """llama.cpp can't be built, or the installed build lacks something."""


class NoRpcError(SetupError):
    """The build was made without -DGGML_RPC=ON."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest choice; empty if none is near."""
    names, word = list(choices), word[:200]  # comparing is slow for a long one
    near = difflib.get_close_matches(word, names, n=1) or [name for name in names if word and name.startswith(word)]
    return f" Did you mean {near[0]!r}?" if near else ""

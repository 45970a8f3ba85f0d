"""The messages between a supervisor and its engine. The parent imports this, so it loads no native code."""

from dataclasses import dataclass
from typing import NamedTuple

from llmrun.config.sampling_params import SamplingParams
from llmrun.errors import Error
from llmrun.outputs import Logprob
from llmrun.store.gguf_header import Header
from llmrun.types.constraints import Constraint
from llmrun.types.plans import Plan
from llmrun.types.workers import Worker

WRITES_NO_TEXT = "This model makes vectors or scores, and writes no text. Load a chat model."


@dataclass(frozen=True)
class Load:
    """The first message, answered by Ready or by an Error."""

    header: Header
    plan: Plan
    draft: Header | None = None
    patience: float = 1  # times the usual deadlines for workers
    paired: tuple[Worker, ...] = ()  # the plan's, each at its end of the tunnel


@dataclass(frozen=True)
class Ready:
    plan: Plan
    max_length: int  # of one request's prompt and output together


Drawn = tuple[int, Logprob | None]


@dataclass(frozen=True)
class Generate:
    """Answered by Accepted and then Steps until every choice has finished, or at any point by Failed."""

    prompt: str | tuple[int, ...]
    sampling: SamplingParams
    seed: int
    # By choice, what an earlier engine drew, to go on from. None is a choice that has finished.
    made: tuple[tuple[Drawn, ...] | None, ...] = ()
    constraint: Constraint | None = None
    markers: tuple[str, ...] = ()  # the control tokens in these count as text


@dataclass(frozen=True)
class Embed:
    """Answered by the number of tokens read, and each text's floats as bytes. With a query, those are scores."""

    texts: tuple[str | tuple[int, ...], ...]
    query: str | None
    truncate: bool
    normalize: bool = False


@dataclass(frozen=True)
class Tokenize:
    text: str
    add_special: bool = False
    parse_special: bool = True
    as_prompt: bool = False  # and then the answer is their number, which for a text beyond any context is an estimate


@dataclass(frozen=True)
class Detokenize:
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class FlushCache:
    pass


@dataclass(frozen=True)
class EmptyDeviceCache:
    """Answered by the bytes freed."""


@dataclass(frozen=True)
class Pause:
    retract: bool  # the running requests go back to the queue


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class ReportMemory:
    """Answered by a DeviceMemory for each device's name."""


Control = FlushCache | EmptyDeviceCache | Pause | Resume | ReportMemory
# Commands travel as (request id, command), and events as lists of (request id, event).
Command = Generate | Embed | Tokenize | Detokenize | Cancel | Control


class Accepted(NamedTuple):
    prompt_tokens: int


class Finish(NamedTuple):
    reason: str
    cached_tokens: int
    prefill_s: float
    decode_s: float
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    stop: str | None = None
    prompt_logprobs: tuple[Logprob, ...] = ()


class Step(NamedTuple):
    """One token of one choice. `text` and `logprobs` lag while a character or a stop string is incomplete."""

    choice: int
    token: int | None  # None where max_tokens is 0
    text: str
    logprobs: tuple[Logprob, ...]
    finish: Finish | None
    logprob: Logprob | None = None  # this token's own


class Answer(NamedTuple):
    value: object


class Failed(NamedTuple):
    error: Error


Event = Accepted | Step | Answer | Failed

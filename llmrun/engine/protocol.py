"""Defines the messages between the parent and its engine. The parent imports this, so it loads no native code.

After `Load` and `Ready`, commands travel as (id, command), and events as lists of (id, event). The parent picks the
ids, which may be any integers. A command is answered by one `Answer` or `Failed`, unless its class says otherwise.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llmrun.config.sampling_params import SamplingParams
from llmrun.errors import Error
from llmrun.outputs import Logprob
from llmrun.store.gguf_header import Header
from llmrun.text.reply_parts import ReplyOutline
from llmrun.types.constraints import Constraint
from llmrun.types.images import ImagePrompt
from llmrun.types.plans import Plan
from llmrun.types.workers import RelayConfig

WRITES_NO_TEXT = "This model makes vectors or scores, and writes no text. Load a chat model."
SEES_NO_IMAGES = "This model has no vision, since it has no projector. Send text instead."


@dataclass(frozen=True)
class Load:
    """The parent's first message. It is answered by Ready or by an Error, after any number of WeightsSent.

    From then on, a WorkerBusy may come between any two messages.
    """

    header: Header
    plan: Plan
    relay: RelayConfig
    draft: Header | None = None
    uses_tickets: bool = True  # whether several steps may be in flight over workers


@dataclass(frozen=True)
class Ready:
    """Says that the model is loaded and has computed a step."""

    plan: Plan  # with the sizes that the load really took
    max_length: int  # of one request's prompt and output together


Drawn = tuple[int, Logprob | None]  # a token of a reply


@dataclass(frozen=True)
class Infill:
    """Holds the rest of a fill-in-the-middle request, whose prompt is the code before the cursor."""

    suffix: str  # the code after the cursor
    line: str = ""  # the start of the cursor's line, which follows the prompt but is tokenised apart from it
    files: tuple[tuple[str, str], ...] = ()  # the names and texts of others. The earliest that don't fit are left out.
    truncates: bool = False  # code that doesn't fit the context is cut instead of refused
    indent: int = 0  # the reply ends before a later line that is indented less
    seconds: float = math.inf  # the reply ends with the first line that ends so long after its first token
    ends_when_unsure: bool = False  # llama.cpp's `infill` sampler follows the other filters

    @property
    def characters(self) -> int:
        return len(self.suffix) + len(self.line) + sum(len(name) + len(text) for name, text in self.files)


@dataclass(frozen=True)
class PickledProcessors:
    """Holds a user's own logits processors. They come only from the Python API, and never over HTTP."""

    data: bytes  # cloudpickle's, of a tuple of functions
    module_folders: tuple[str, ...]  # the parent's `sys.path`, where the modules are that they import
    sources: dict[str, list[str]]  # the lines of their files, for a traceback. A notebook's cell is not on disk.


@dataclass(frozen=True)
class Generate:
    """Asks for a reply. Accepted comes first, and then Steps until every choice has finished, or Failed at any time."""

    prompt: str | tuple[int, ...] | ImagePrompt
    sampling: SamplingParams
    seed: int
    # By choice, what an earlier engine drew, to go on from. None is a choice that has finished.
    made: tuple[tuple[Drawn, ...] | None, ...] = ()
    constraint: Constraint | None = None
    markers: tuple[str, ...] = ()  # the control tokens in these count as text
    infill: Infill | None = None
    outline: ReplyOutline | None = None  # None for a reply that is all answer
    reasoning_budget: int | None = None  # in tokens
    processors: PickledProcessors | None = None


@dataclass(frozen=True)
class Embed:
    """Asks for vectors, or with a query for scores. The answer is a Pooled."""

    texts: tuple[str | tuple[int, ...], ...]
    query: str | None
    truncate: bool
    normalize: bool = False


@dataclass(frozen=True)
class Tokenize:
    """Asks for a text's token ids."""

    text: str
    add_special: bool = False
    parse_special: bool = True
    as_prompt: bool = False  # asks for their number instead, which for a text beyond any context is an estimate


@dataclass(frozen=True)
class CountImagePrompt:
    """Asks for the number of cells that a prompt with images takes."""

    prompt: ImagePrompt


@dataclass(frozen=True)
class Pixels:
    """Answers a NeedPixels, under its request's id. It has no answer."""

    part: int
    data: bytes | Error  # rows of RGB bytes, or why there are none


@dataclass(frozen=True)
class Detokenize:
    """Asks for the text of token ids."""

    tokens: tuple[int, ...]
    as_pieces: bool = False  # asks for each token's bytes instead


@dataclass(frozen=True)
class Cancel:
    """Drops the request with this id. It has no answer, and events that were on their way may still arrive."""


@dataclass(frozen=True)
class FlushCache:
    """Forgets all that is cached. Running requests go back to the queue."""


@dataclass(frozen=True)
class EmptyDeviceCache:
    """Frees the KV pool and the compute buffers. The answer is the number of bytes freed."""


@dataclass(frozen=True)
class Pause:
    """Stops the loop after the steps in flight. Commands are still taken."""

    retract: bool  # the running requests go back to the queue


@dataclass(frozen=True)
class Resume:
    """Ends a pause. If open requests need memory that can't be taken again, it fails and the pause goes on."""


@dataclass(frozen=True)
class ReportMemory:
    """Asks for the memory in use. The answer has a DeviceMemory for each device's name."""


@dataclass(frozen=True)
class ReportSlots:
    """Asks what is running. The answer has a SlotReport for each choice that has a slot, oldest first."""


@dataclass(frozen=True)
class Quit:
    """Asks the engine to write what is worth it to the disk cache, and then to end. It has no answer."""


Control = FlushCache | EmptyDeviceCache | Pause | Resume | ReportMemory | ReportSlots
Command = Generate | Embed | Tokenize | CountImagePrompt | Pixels | Detokenize | Cancel | Quit | Control


class Unsaved(NamedTuple):
    """Comes between lists of events, and says whether from now on the engine should get a Quit before it is killed."""

    is_likely: bool


class NeedPixels(NamedTuple):
    """Comes between lists of events, and asks for the pixels of one of a request's images."""

    request_id: int
    part: int  # the image's index among the prompt's parts


class Notice(NamedTuple):
    """Comes between lists of events, or before Ready, and is a warning for the user's log."""

    text: str


class Accepted(NamedTuple):
    """Says that a Generate has passed its checks, and is queued."""

    prompt_tokens: int


class Finish(NamedTuple):
    """Says why a choice ended, and gives its figures from this engine."""

    reason: str
    cached_tokens: int
    prefill_s: float
    decode_s: float
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    stop: str | None = None  # the stop string that ended it
    prompt_logprobs: tuple[Logprob, ...] = ()


class Step(NamedTuple):
    """Carries one token of a choice. `text` and `logprobs` lag while a character or a stop string is incomplete."""

    choice: int
    token: int | None  # None where max_tokens is 0
    text: str
    logprobs: tuple[Logprob, ...]
    finish: Finish | None
    logprob: Logprob | None = None  # this token's own
    cached_tokens: int = 0  # of the prompt's. An engine that takes over can't know how many the first one found.


class Pooled(NamedTuple):
    """Answers an Embed."""

    prompt_tokens: int
    rows: list[bytes]  # each text's floats
    seconds: float  # from the start of its first step to the end of its last


class SlotReport(NamedTuple):
    """Says how far a running choice has come. It holds no text, since other users may see it."""

    request_id: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that came from the prefix cache
    computed_tokens: int  # the cells that its slot holds
    completion_tokens: int
    remaining_tokens: int  # until max_tokens or the end of the context


class Answer(NamedTuple):
    """Ends a command other than Generate with its result."""

    value: object


class Failed(NamedTuple):
    """Ends a command with an error. For a Generate, it ends every choice."""

    error: Error


Event = Accepted | Step | Answer | Failed

"""What a request gives back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model, before bias, penalties and temperature."""

    id: int
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Chunk:
    """The next part of one of a request's `n` choices."""

    index: int
    text: str
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: str | None = None


@dataclass(frozen=True)
class Choice:
    text: str
    finish_reason: str  # "stop", "length" or "cancelled"
    tokens: tuple[int, ...]  # all that were drawn, those of a stop string and the end token included
    logprobs: tuple[Logprob, ...]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """As the engine saw them. The wait for a free slot is in neither."""

    prefill_s: float  # up to the first token
    decode_s: float  # from the first token to the last
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0


@dataclass(frozen=True)
class Reply:
    """`text`, `finish_reason`, `tokens` and `logprobs` are those of the first choice."""

    choices: tuple[Choice, ...]
    usage: Usage
    timings: Timings
    seed: int  # repeats this reply

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def finish_reason(self) -> str:
        return self.choices[0].finish_reason

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.choices[0].tokens

    @property
    def logprobs(self) -> tuple[Logprob, ...]:
        return self.choices[0].logprobs

    def __str__(self) -> str:
        return self.text

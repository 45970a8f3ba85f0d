"""What a request gives back."""

import json
from dataclasses import dataclass, field
from typing import Any

from llmrun.errors import IncompleteError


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
class ToolCall:
    id: str
    name: str
    arguments_json: str

    @property
    def arguments(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.arguments_json))
        except ValueError:
            raise IncompleteError(f"The call of {self.name} was cut off. Allow more tokens (max_tokens).") from None

    def result(self, value: object) -> dict[str, Any]:
        """The message that answers this call."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "content": content}

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments_json}}


@dataclass(frozen=True)
class ToolCallPiece:
    """A call's first piece has its id and name, and the others its arguments as JSON."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Chunk:
    """The next part of one of a request's `n` choices."""

    index: int
    text: str
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: str | None = None
    reasoning: str = ""  # comes before the text
    tool_calls: tuple[ToolCallPiece, ...] = ()  # come after it


@dataclass(frozen=True)
class Choice:
    text: str
    finish_reason: str  # "stop", "tool_calls", "length" or "cancelled"
    tokens: tuple[int, ...]  # all that were drawn, those of a stop string and the end token included
    logprobs: tuple[Logprob, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        calls = {"tool_calls": [each.to_dict() for each in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **reasoning, **calls}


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
    """Its properties are those of the first choice."""

    choices: tuple[Choice, ...]
    usage: Usage
    timings: Timings
    seed: int  # repeats this reply
    prompt_logprobs: tuple[Logprob, ...] = ()  # the first token's is NaN
    _schema: Any = field(default=None, repr=False, compare=False)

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

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

    @property
    def value(self) -> Any:
        """The text as the class or the JSON that `schema` asked for. None without one, or if it calls tools."""
        if self._schema is None or self.tool_calls:
            return None
        if self.finish_reason != "stop" or self.choices[0].stop:
            raise IncompleteError("The reply was cut off before its JSON was whole. Allow more tokens (max_tokens).")
        return getattr(self._schema, "model_validate_json", json.loads)(self.text)

    def __str__(self) -> str:
        return self.text


class Results(list[Any]):
    """A vector or a score for each text."""

    prompt_tokens = 0

"""Defines what a request returns: a whole `Reply`, or the `Chunk`s of a stream."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from llmrun.errors import IncompleteError

Value = TypeVar("Value", default=Any)
"""The type of a reply's `value`, which is that of its request's `schema`."""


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
    """A model's request to run one of the tools that it was given."""

    id: str
    name: str
    arguments_json: str

    @property
    def arguments(self) -> dict[str, Any]:
        """Returns the parsed arguments. Raises IncompleteError if the reply ended inside them."""
        try:
            return dict(json.loads(self.arguments_json))
        except ValueError:
            raise IncompleteError(f"The call of {self.name} was cut off. Allow more tokens (max_tokens).") from None

    def result(self, value: object) -> dict[str, Any]:
        """Returns the message that answers this call. A value that is not a string is sent as JSON."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "content": content}

    def to_dict(self) -> dict[str, Any]:
        """Returns the call as an entry of a message's `tool_calls`, in OpenAI's form."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments_json}}


@dataclass(frozen=True)
class ToolCallPiece:
    """A streamed part of a tool call. The first has the call's id and name, and the rest have its arguments' JSON."""

    index: int  # of the call, among those of its choice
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
    tokens: tuple[int, ...] = ()  # drawn since the choice's last chunk. Their text may come in a later one.


@dataclass(frozen=True)
class Choice:
    """One of a request's `n` completions, whole."""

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
        """Returns the choice as an assistant's message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [each.to_dict() for each in self.tool_calls]
        return message


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's, those that came from the prefix cache

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """A request's times and speeds, as the engine measured them. They leave out the wait for a free slot."""

    prefill_s: float  # up to the first token
    decode_s: float  # from the first token to the last
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0


@dataclass(frozen=True)
class Reply(Generic[Value]):
    """The whole result of a request. `text`, `tokens` and the other properties are those of its first choice."""

    choices: tuple[Choice, ...]
    usage: Usage
    timings: Timings
    seed: int  # giving it as `seed` repeats this reply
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
    def value(self) -> Value:
        """Returns the text parsed as the request's `schema`: an instance of a type, or plain JSON for a JSON Schema.

        It is None if there was no schema, or if the reply calls tools. Raises IncompleteError if it was cut off.
        """
        if self._schema is None or self.tool_calls:
            return cast(Value, None)
        if self.finish_reason != "stop" or self.choices[0].stop:
            raise IncompleteError("The reply was cut off before its JSON was whole. Allow more tokens (max_tokens).")
        return cast(Value, _parsed(self.text, self._schema))

    def __str__(self) -> str:
        return self.text


class Results(list[Any]):
    """The list that `embed` or `rerank` returns: a vector or a score for each text, with the tokens that were read."""

    prompt_tokens = 0


def is_pydantic_class(schema: object) -> bool:
    """Says whether a type writes its own JSON Schema, as pydantic's models do, and so needs no TypeAdapter."""
    return isinstance(schema, type) and hasattr(schema, "model_json_schema")


def type_adapter(schema: Any) -> Any:
    """Returns pydantic's TypeAdapter for a type, or the argument if it is one."""
    import pydantic  # it is slow to import, and most requests don't need it

    return schema if isinstance(schema, pydantic.TypeAdapter) else pydantic.TypeAdapter(schema)


def _parsed(text: str, schema: Any) -> object:
    if isinstance(schema, Mapping):
        return json.loads(text)
    if is_pydantic_class(schema):
        return getattr(schema, "model_validate_json", json.loads)(text)
    return type_adapter(schema).validate_json(text)

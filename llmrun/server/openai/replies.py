"""Writes replies as OpenAI's chat completions and completions, whole and streamed."""

import collections
import math
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmrun import Chunk, Reply
from llmrun.outputs import Choice, Logprob, ToolCallPiece
from llmrun.server.http import Json
from llmrun.server.reply_fields import MIN_LOGPROB, timings_of
from llmrun.server.reply_format import ReplyFormat


@dataclass(frozen=True)
class ReplyOptions:
    """Holds what a request says about the form of its reply."""

    model_name: str
    choices_per_prompt: int
    logprobs: bool
    include_usage: bool  # in a stream


class _ChoicesFormat(ReplyFormat):
    """Writes a list of choices, numbered across all of the request's prompts. A subclass says what a choice holds."""

    can_say_cancelled = True
    id_prefix: str
    whole_object: str  # the `object` field of a whole reply
    event_object: str  # and of a stream's event

    def __init__(self, options: ReplyOptions) -> None:
        self._options = options
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": options.model_name,
        }
        # An event with a finish reason waits for the next event, since the last of all carries the timings.
        self._held_event: Json | None = None

    @abstractmethod
    def _content(self, choice: Choice) -> Json:
        """Returns the fields that hold a whole choice's content."""

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json:
        """Returns the fields that hold what a chunk adds to its choice."""

    @abstractmethod
    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        """Returns the `logprobs` object for the next tokens of the choice with this index."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        all_choices = [choice for reply in replies for choice in reply.choices]
        choices = [
            self._choice(index, self._content(choice), choice.logprobs, choice.finish_reason)
            for index, choice in enumerate(all_choices)
        ]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": _usage(replies),
            "timings": timings_of(replies[-1]),
        }

    def events(self, prompt_index: int, chunk: Chunk) -> Iterator[Json]:
        index = prompt_index * self._options.choices_per_prompt + chunk.index
        if self._held_event:
            yield self._held_event
            self._held_event = None
        for part in _split_by_kind(chunk):
            yield self._event([self._choice(index, self._delta(part), part.logprobs or None)])
        if chunk.finish_reason:
            empty_delta = self._delta(Chunk(index, ""))
            self._held_event = self._event([self._choice(index, empty_delta, None, chunk.finish_reason)])

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        events = [self._held_event] if self._held_event else []
        if self._options.include_usage:
            events.append(self._event([]) | {"usage": _usage(replies)})
        if events:
            events[-1]["timings"] = timings_of(replies[-1])
        return events

    def _event(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.event_object, "choices": choices}

    def _choice(
        self, index: int, content: Json, logprobs: Sequence[Logprob] | None, finish_reason: str | None = None
    ) -> Json:
        scores = None
        if self._options.logprobs and logprobs is not None:
            scores = self._logprobs(index, logprobs)
        return {"index": index, **content, "logprobs": scores, "finish_reason": finish_reason}


class ChatFormat(_ChoicesFormat):
    """Writes the reply of /v1/chat/completions, in which each choice is a message."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        for index in range(self._options.choices_per_prompt):
            yield self._event([self._choice(index, {"delta": {"role": "assistant", "content": ""}}, None)])

    def _content(self, choice: Choice) -> Json:
        content = None if choice.tool_calls and not choice.text else choice.text
        return {"message": choice.message | {"content": content, "refusal": None}}

    def _delta(self, chunk: Chunk) -> Json:
        calls = [_tool_call_delta(each) for each in chunk.tool_calls]
        fields = {"reasoning_content": chunk.reasoning, "content": chunk.text, "tool_calls": calls}
        return {"delta": {name: value for name, value in fields.items() if value}}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        def entry(token: Logprob) -> Json:
            return {"id": token.id, "token": token.text, "bytes": list(token.bytes), "logprob": _finite(token)}

        return {"content": [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs]}


class CompletionFormat(_ChoicesFormat):
    """Writes the reply of /v1/completions. With `echo`, `echoes` has each prompt's text, to go before its choices."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    event_object = "text_completion"

    def __init__(self, options: ReplyOptions, echoes: Sequence[str]) -> None:
        super().__init__(options)
        self._echoes = echoes
        self._text_offsets: collections.Counter[int] = collections.Counter()  # of each choice's next token

    def whole(self, replies: Sequence[Reply]) -> Json:
        if self._echoes:
            replies = [_with_prompt(reply, prompt) for reply, prompt in zip(replies, self._echoes, strict=True)]
        return super().whole(replies)

    def _content(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def _delta(self, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += _count_characters(each.bytes)
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": [_finite(each) for each in logprobs],
            "top_logprobs": [_top_logprobs_by_text(each) for each in logprobs],
            "text_offset": offsets,
        }


def _split_by_kind(chunk: Chunk) -> Iterator[Chunk]:
    """Yields a chunk's parts one by one. Clients take one piece of a call at a time, and reasoning apart from text."""
    if chunk.reasoning:
        yield Chunk(chunk.index, "", reasoning=chunk.reasoning)
    if chunk.text or chunk.logprobs:
        yield Chunk(chunk.index, chunk.text, chunk.logprobs)
    for piece in chunk.tool_calls:
        yield Chunk(chunk.index, "", tool_calls=(piece,))


def _tool_call_delta(piece: ToolCallPiece) -> Json:
    if piece.id is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": ""}}


def _with_prompt(reply: Reply, prompt: str) -> Reply:
    """Returns the reply with the prompt's text and log probabilities at the start of each choice."""
    choices = tuple(
        replace(each, text=prompt + each.text, logprobs=reply.prompt_logprobs + each.logprobs) for each in reply.choices
    )
    return replace(reply, choices=choices)


def _count_characters(utf8: bytes) -> int:
    """Returns how many characters start in these bytes. A token may hold only a part of a character."""
    return sum(1 for byte in utf8 if byte & 0xC0 != 0x80)


def _top_logprobs_by_text(token: Logprob) -> dict[str, float | None] | None:
    """Returns the likeliest tokens at this position, and the chosen one, or None if the position has no score."""
    if _finite(token) is None:
        return None
    return {each.text: _finite(each) for each in (*token.top, token)}


def _finite(token: Logprob) -> float | None:
    """Returns a log probability that JSON can hold. It is None for a prompt's first token, which has no score."""
    return None if math.isnan(token.logprob) else max(MIN_LOGPROB, token.logprob)


def _usage(replies: Sequence[Reply]) -> Json:
    reasoning_tokens = sum(choice.reasoning_tokens for reply in replies for choice in reply.choices)
    return {
        "prompt_tokens": sum(reply.usage.prompt_tokens for reply in replies),
        "completion_tokens": sum(reply.usage.completion_tokens for reply in replies),
        "total_tokens": sum(reply.usage.total_tokens for reply in replies),
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies)},
    }

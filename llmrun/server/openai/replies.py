"""Replies in OpenAI's two formats, whole and streamed."""

import collections
import math
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmrun import Chunk, Reply
from llmrun.outputs import Choice, Logprob, ToolCallPiece
from llmrun.server.generation import Format
from llmrun.server.http import LEAST_LOGPROB, Json, timings_of


class _Format(Format):
    can_say_cancelled = True
    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, model: str, choices_per_prompt: int, logprobs: bool, include_usage: bool) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._choices_per_prompt, self._wants_logprobs, self._include_usage = (
            choices_per_prompt,
            logprobs,
            include_usage,
        )
        self._last_event: Json | None = None

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _delta(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, self._content(choice), choice.logprobs, choice.finish_reason)
            for index, choice in enumerate(choice for reply in replies for choice in reply.choices)
        ]
        totals = {"usage": _usage(replies), "timings": timings_of(replies[-1])}
        return {**self._head, "object": self.whole_object, "choices": choices, **totals}

    def events(self, prompt: int, chunk: Chunk) -> Iterator[Json]:
        index = prompt * self._choices_per_prompt + chunk.index
        if self._last_event:
            yield self._last_event
            self._last_event = None
        # Clients take one piece of a call at a time, and reasoning apart from text.
        parts = [Chunk(index, "", reasoning=chunk.reasoning)] if chunk.reasoning else []
        parts += [Chunk(index, chunk.text, chunk.logprobs)] if chunk.text or chunk.logprobs else []
        for part in (*parts, *(Chunk(index, "", tool_calls=(each,)) for each in chunk.tool_calls)):
            yield self._event([self._choice(index, self._delta(part), part.logprobs or None)])
        if chunk.finish_reason:  # held back: the last of all carries the timings
            self._last_event = self._event(
                [self._choice(index, self._delta(Chunk(index, "")), None, chunk.finish_reason)]
            )

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        events = [self._last_event] if self._last_event else []
        if self._include_usage:
            events.append({**self._event([]), "usage": _usage(replies)})
        return [*events[:-1], *({**event, "timings": timings_of(replies[-1])} for event in events[-1:])]

    def _event(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.event_object, "choices": choices}

    def _choice(self, index: int, content: Json, logprobs: Sequence[Logprob] | None, reason: str | None = None) -> Json:
        scores = self._logprobs(index, logprobs) if self._wants_logprobs and logprobs is not None else None
        return {"index": index, **content, "logprobs": scores, "finish_reason": reason}


class ChatFormat(_Format):
    id_prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        for index in range(self._choices_per_prompt):
            yield self._event([self._choice(index, {"delta": {"role": "assistant", "content": ""}}, None)])

    def _content(self, choice: Choice) -> Json:
        text = choice.text or (None if choice.tool_calls else "")
        return {"message": choice.message | {"content": text, "refusal": None}}

    def _delta(self, chunk: Chunk) -> Json:
        calls = list(map(_piece, chunk.tool_calls))
        fields = {"reasoning_content": chunk.reasoning, "content": chunk.text, "tool_calls": calls}
        return {"delta": {name: value for name, value in fields.items() if value}}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        def entry(each: Logprob) -> Json:
            return {"id": each.id, "token": each.text, "bytes": list(each.bytes), "logprob": _finite(each)}

        return {"content": [{**entry(each), "top_logprobs": list(map(entry, each.top))} for each in logprobs]}


class CompletionFormat(_Format):
    id_prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices_per_prompt: int, logprobs: bool, include_usage: bool) -> None:
        super().__init__(model, choices_per_prompt, logprobs, include_usage)
        self._offsets: collections.Counter[int] = collections.Counter()
        self.echoes: Sequence[str] = ()  # the prompts, to put before their choices

    def whole(self, replies: Sequence[Reply]) -> Json:
        def echoed(reply: Reply, prompt: str) -> Reply:
            scores = reply.prompt_logprobs
            choices = (
                replace(each, text=prompt + each.text, logprobs=scores + each.logprobs) for each in reply.choices
            )
            return replace(reply, choices=tuple(choices))

        return super().whole(list(map(echoed, replies, self.echoes)) or replies)

    def _content(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def _delta(self, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.bytes)  # characters that start in it
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": [_finite(each) for each in logprobs],
            "top_logprobs": [
                None if _finite(each) is None else {other.text: _finite(other) for other in (*each.top, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }


def _piece(piece: ToolCallPiece) -> Json:
    if piece.id is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": ""}}


def _finite(logprob: Logprob) -> float | None:
    return None if math.isnan(logprob.logprob) else max(LEAST_LOGPROB, logprob.logprob)


def _usage(replies: Sequence[Reply]) -> Json:
    return {
        "prompt_tokens": sum(reply.usage.prompt_tokens for reply in replies),
        "completion_tokens": sum(reply.usage.completion_tokens for reply in replies),
        "total_tokens": sum(reply.usage.total_tokens for reply in replies),
        "completion_tokens_details": {
            "reasoning_tokens": sum(one.reasoning_tokens for each in replies for one in each.choices)
        },
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies)},
    }

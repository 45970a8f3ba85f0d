"""Replies in OpenAI's two formats, whole and streamed."""

import collections
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from llmrun import Chunk, Reply
from llmrun.reply import Logprob
from llmrun.server.wire import Json

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _Format(ABC):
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
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(Chunk(index, choice.text, choice.logprobs, choice.finish_reason), streamed=False)
            for index, choice in enumerate(choice for reply in replies for choice in reply.choices)
        ]
        totals = {"usage": _usage(replies), "timings": _timings(replies)}
        return {**self._head, "object": self.whole_object, "choices": choices, **totals}

    def opening(self) -> Iterator[Json]:
        return iter(())

    def events(self, prompt: int, chunk: Chunk) -> Iterator[Json]:
        index = prompt * self._choices_per_prompt + chunk.index
        if self._last_event:
            yield self._last_event
            self._last_event = None
        if chunk.text or chunk.logprobs:
            yield self._event([self._choice(Chunk(index, chunk.text, chunk.logprobs), streamed=True)])
        if chunk.finish_reason:  # held back: the last of all carries the timings
            self._last_event = self._event([self._choice(Chunk(index, "", (), chunk.finish_reason), streamed=True)])

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        events = [self._last_event] if self._last_event else []
        if self._include_usage:
            events.append({**self._event([]), "usage": _usage(replies)})
        return [*events[:-1], *({**event, "timings": _timings(replies)} for event in events[-1:])]

    def _event(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.event_object, "choices": choices}

    def _choice(self, chunk: Chunk, streamed: bool) -> Json:
        has_logprobs = self._wants_logprobs and (chunk.logprobs or not streamed)
        return {
            "index": chunk.index,
            **self._content(chunk.text, streamed),
            "logprobs": self._logprobs(chunk.index, chunk.logprobs) if has_logprobs else None,
            "finish_reason": chunk.finish_reason,
        }


class ChatFormat(_Format):
    id_prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        for index in range(self._choices_per_prompt):
            choice = self._choice(Chunk(index, ""), streamed=True)
            yield self._event([{**choice, "delta": {"role": "assistant", "content": ""}}])

    def _content(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        def entry(each: Logprob) -> Json:
            return {"id": each.id, "token": each.text, "bytes": list(each.bytes), "logprob": _finite(each)}

        return {"content": [{**entry(each), "top_logprobs": list(map(entry, each.top))} for each in logprobs]}


class CompletionFormat(_Format):
    id_prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices_per_prompt: int, logprobs: bool, include_usage: bool) -> None:
        super().__init__(model, choices_per_prompt, logprobs, include_usage)
        self._offsets: collections.Counter[int] = collections.Counter()

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.bytes)  # characters that start in it
        return {
            "tokens": [each.text for each in logprobs],
            "token_logprobs": [_finite(each) for each in logprobs],
            "top_logprobs": [{other.text: _finite(other) for other in (*each.top, each)} for each in logprobs],
            "text_offset": offsets,
        }


def _finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)


def _usage(replies: Sequence[Reply]) -> Json:
    return {
        "prompt_tokens": sum(reply.usage.prompt_tokens for reply in replies),
        "completion_tokens": sum(reply.usage.completion_tokens for reply in replies),
        "total_tokens": sum(reply.usage.total_tokens for reply in replies),
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies)},
    }


def _timings(replies: Sequence[Reply]) -> Json:
    """llama-server's object. With several prompts, it is about the last."""
    usage, timings = replies[-1].usage, replies[-1].timings
    result: Json = {
        "cache_n": usage.cached_tokens,
        "draft_n": timings.draft_tokens,
        "draft_n_accepted": timings.draft_tokens_accepted,
    }
    for phase, tokens, seconds, speed in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prefill_s, timings.prefill_tokens_per_s),
        ("predicted", usage.completion_tokens, timings.decode_s, timings.decode_tokens_per_s),
    ):
        result |= {
            f"{phase}_n": tokens,
            f"{phase}_ms": seconds * 1000,
            f"{phase}_per_token_ms": 1000 / speed if speed else 0.0,
            f"{phase}_per_second": speed,
        }
    return result

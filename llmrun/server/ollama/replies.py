"""Writes a reply as Ollama's /api/chat and /api/generate do, whole and streamed."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmrun import Chunk, Reply
from llmrun.outputs import Logprob
from llmrun.server.http import Json
from llmrun.server.ollama.messages import context_of
from llmrun.server.reply_fields import MIN_LOGPROB, timestamp
from llmrun.server.reply_format import ReplyFormat


@dataclass
class _Call:
    """Collects the JSON of one tool call's arguments."""

    index: int
    id: str
    name: str
    pieces: list[str]


class OllamaFormat(ReplyFormat):
    """Writes one reply. Its durations count from when this object is made.

    Ollama has no pieces of tool calls, so a call is sent whole, once the next begins or the reply ends.
    Given the `conversation` that the reply answers, its last event has the `context` that continues it.
    """

    def __init__(self, model_name: str, is_chat: bool, conversation: Sequence[Json] | None = None) -> None:
        self._model_name = model_name
        self._is_chat = is_chat
        self._conversation = conversation
        self._started_at = time.monotonic()
        self._open_call: _Call | None = None

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        calls = [_Call(index, each.id, each.name, [each.arguments_json]) for index, each in enumerate(reply.tool_calls)]
        return self._event(reply.text, reply.reasoning, _tool_calls(calls), reply.logprobs) | self._totals(reply)

    def without_reply(self, done_reason: str) -> Json:
        """Returns the body for a request that only loads or unloads the model."""
        return self._event() | {"done": True, "done_reason": done_reason}

    def events(self, prompt_index: int, chunk: Chunk) -> Iterator[Json]:
        calls = _tool_calls(self._ended_calls(chunk))
        if chunk.text or chunk.reasoning or calls or chunk.logprobs:
            yield self._event(chunk.text, chunk.reasoning, calls, chunk.logprobs)

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        yield self._event() | self._totals(replies[0])

    def heartbeat(self) -> Json | None:
        return self._event()

    def _ended_calls(self, chunk: Chunk) -> list[_Call]:
        """Collects the chunk's pieces of calls, and returns the calls that can get no more."""
        ended = []
        for piece in chunk.tool_calls:
            if piece.id and piece.name:
                if self._open_call:
                    ended.append(self._open_call)
                self._open_call = _Call(piece.index, piece.id, piece.name, [])
            if self._open_call:
                self._open_call.pieces.append(piece.arguments)
        if chunk.finish_reason and self._open_call:
            ended.append(self._open_call)
        return ended

    def _event(
        self, text: str = "", thinking: str = "", calls: Sequence[Json] = (), logprobs: Sequence[Logprob] = ()
    ) -> Json:
        """Returns one line of a stream. A whole reply has the same shape."""
        optional: Json = {}
        if thinking:
            optional["thinking"] = thinking
        if calls:
            optional["tool_calls"] = calls
        event: Json = {"model": self._model_name, "created_at": timestamp(time.time())}
        if self._is_chat:
            event["message"] = {"role": "assistant", "content": text, **optional}
        else:
            event |= {"response": text, **optional}
        if logprobs:
            event["logprobs"] = [_logprob(each) for each in logprobs]
        event["done"] = False
        return event

    def _totals(self, reply: Reply) -> Json:
        timings = reply.timings
        total_s = time.monotonic() - self._started_at
        totals: Json = {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "eval_count": reply.usage.completion_tokens,
            "total_duration": nanoseconds(total_s),
            "load_duration": nanoseconds(max(0, total_s - timings.prefill_s - timings.decode_s)),
            "prompt_eval_duration": nanoseconds(timings.prefill_s),
            "eval_duration": nanoseconds(timings.decode_s),
        }
        if self._conversation:
            totals["context"] = context_of([*self._conversation, {"role": "assistant", "content": reply.text}])
        return totals


def nanoseconds(seconds: float) -> int:
    return round(seconds * 10**9)


def _tool_calls(calls: Sequence[_Call]) -> list[Json]:
    """Returns the calls in Ollama's form. One that was cut off is left out, since its arguments must be an object."""
    result = []
    for call in calls:
        try:
            arguments = json.loads("".join(call.pieces))
        except ValueError:
            continue
        result.append({"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}})
    return result


def _logprob(token: Logprob) -> Json:
    entry: Json = {"token": token.text, "logprob": max(MIN_LOGPROB, token.logprob), "bytes": list(token.bytes)}
    if token.top:
        entry["top_logprobs"] = [_logprob(each) for each in token.top]
    return entry

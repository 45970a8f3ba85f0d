"""Replies in Ollama's two formats."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence

from llmrun import Chunk, Reply
from llmrun.outputs import Logprob
from llmrun.server.generation import Format
from llmrun.server.http import LEAST_LOGPROB, Json, timestamp

NANOSECONDS = 10**9


class OllamaFormat(Format):
    def __init__(self, model: str, is_chat: bool) -> None:
        self._model, self._is_chat, self._started = model, is_chat, time.monotonic()
        self._calls: list[list[str]] = []  # the id, the name, and pieces of the arguments

    def part(
        self, text: str = "", thinking: str = "", calls: Sequence[Json] = (), logprobs: Sequence[Logprob] = ()
    ) -> Json:
        extras: Json = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        own = (
            {"message": {"role": "assistant", "content": text, **extras}}
            if self._is_chat
            else {"response": text, **extras}
        )
        scores = {"logprobs": list(map(_logprob, logprobs))} if logprobs else {}
        return {"model": self._model, "created_at": timestamp(time.time()), **own, **scores, "done": False}

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        calls = (_call(index, each.id, each.name, each.arguments_json) for index, each in enumerate(reply.tool_calls))
        return self.part(
            reply.text, reply.reasoning, [one for each in calls for one in each], reply.logprobs
        ) | self._totals(reply)

    def events(self, prompt: int, chunk: Chunk) -> Iterator[Json]:
        """A call goes whole, once the next begins or the reply ends."""
        calls = []
        for piece in chunk.tool_calls:
            if piece.id and piece.name:
                calls += self._last_call()
                self._calls.append([piece.id, piece.name])
            self._calls[-1].append(piece.arguments)
        calls += self._last_call() if chunk.finish_reason else []
        if chunk.text or chunk.reasoning or calls or chunk.logprobs:
            yield self.part(chunk.text, chunk.reasoning, calls, chunk.logprobs)

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        yield self.part() | self._totals(replies[0])

    def heartbeat(self) -> Json | None:
        return self.part()

    def _last_call(self) -> list[Json]:
        return [
            one
            for id, name, *pieces in self._calls[-1:]
            for one in _call(len(self._calls) - 1, id, name, "".join(pieces))
        ]

    def _totals(self, reply: Reply) -> Json:
        total_s, timings = time.monotonic() - self._started, reply.timings
        seconds = {
            "total": total_s,
            "load": max(0, total_s - timings.prefill_s - timings.decode_s),
            "prompt_eval": timings.prefill_s,
            "eval": timings.decode_s,
        }
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "prompt_eval_count": reply.usage.prompt_tokens,
            "eval_count": reply.usage.completion_tokens,
            **{f"{name}_duration": round(value * NANOSECONDS) for name, value in seconds.items()},
        }


def _call(index: int, id: str, name: str, arguments: str) -> list[Json]:
    with contextlib.suppress(ValueError):  # it was cut off
        return [{"id": id, "function": {"index": index, "name": name, "arguments": json.loads(arguments)}}]
    return []


def _logprob(each: Logprob) -> Json:
    top = {"top_logprobs": list(map(_logprob, each.top))} if each.top else {}
    return {"token": each.text, "logprob": max(LEAST_LOGPROB, each.logprob), "bytes": list(each.bytes), **top}

"""Replies in the format of Anthropic's Messages API."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmrun import Chunk, Reply, Stream
from llmrun.server.blocks import BlockFormat, ContentBlock, blocks_of
from llmrun.server.http import Json, timings_of

_SIGNATURE = "llmrun"  # clients want one, and send it back unread
_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormat(BlockFormat):
    def __init__(self, model: str, stream: Stream, omits_thinking: bool) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._stream, self._omits_thinking = stream, omits_thinking

    def whole(self, replies: Sequence[Reply]) -> Json:
        choice = replies[0].choices[0]
        content = list(map(_content, blocks_of(replace(choice, reasoning="") if self._omits_thinking else choice)))
        return {**self._head, "content": content, **_stop(replies[0]), **_totals(replies[0])}

    def opening(self) -> Iterator[Json]:
        usage = {"input_tokens": self._stream.prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def events(self, prompt: int, chunk: Chunk) -> Iterator[Json]:
        return super().events(prompt, replace(chunk, reasoning="") if self._omits_thinking else chunk)

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(replies[0]), **_totals(replies[0])}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json | None:
        return {"type": "ping"}

    def _begin(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _delta(self, block: ContentBlock, piece: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def _end(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._delta(block, "") | {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}
        yield {"type": "content_block_stop", "index": block.index}


def _content(block: ContentBlock, signature: str = _SIGNATURE) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}
    with contextlib.suppress(ValueError):  # it has just begun, or was cut off
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id.replace("call_", "toolu_"), "name": block.name, "input": arguments}


def _stop(reply: Reply) -> Json:
    stop = reply.choices[0].stop
    return {
        "stop_reason": _REASONS.get(reply.finish_reason, "stop_sequence" if stop else "end_turn"),
        "stop_sequence": stop,
    }


def _totals(reply: Reply) -> Json:
    usage = {
        "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    }
    return {"usage": usage, "timings": timings_of(reply)}

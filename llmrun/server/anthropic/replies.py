"""Writes a reply as Anthropic's Messages API does, whole and streamed."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Sequence

from llmrun import Reply, Stream
from llmrun.server.blocks import BlockFormat, ContentBlock, blocks_of
from llmrun.server.http import Json
from llmrun.server.reply_fields import timings_of

_SIGNATURE = "llmrun"  # of a thinking block; clients want one, and send it back unread
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormat(BlockFormat):
    """Writes one message. It reads the stream only for the prompt's length, which the first event must give."""

    def __init__(self, model_name: str, stream: Stream) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model_name}
        self._stream = stream

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        content = [_content_block(each, _SIGNATURE) for each in blocks_of(reply.choices[0])]
        return {**self._head, "content": content, **_stop_fields(reply), **_usage_fields(reply)}

    def opening(self) -> Iterator[Json]:
        usage = {"input_tokens": self._stream.prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        (reply,) = replies
        yield {"type": "message_delta", "delta": _stop_fields(reply), **_usage_fields(reply)}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json | None:
        return {"type": "ping"}

    def _start_events(self, block: ContentBlock) -> Iterator[Json]:
        content_block = _content_block(block, signature="")
        yield {"type": "content_block_start", "index": block.index, "content_block": content_block}

    def _delta_event(self, block: ContentBlock, piece: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def _end_events(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}


def _content_block(block: ContentBlock, signature: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}
    with contextlib.suppress(ValueError):  # the call has just begun, or was cut off
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id.replace("call_", "toolu_"), "name": block.name, "input": arguments}


def _stop_fields(reply: Reply) -> Json:
    stop_string = reply.choices[0].stop
    otherwise = "stop_sequence" if stop_string else "end_turn"
    return {"stop_reason": _STOP_REASONS.get(reply.finish_reason, otherwise), "stop_sequence": stop_string}


def _usage_fields(reply: Reply) -> Json:
    usage = {
        "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,  # Anthropic counts the cached apart
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    }
    return {"usage": usage, "timings": timings_of(reply)}

"""Writes a reply as OpenAI's Responses API does, whole and streamed."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence

from llmrun import Reply
from llmrun.server.blocks import BlockFormat, ContentBlock, blocks_of, is_cut_off
from llmrun.server.http import Json
from llmrun.server.reply_fields import timings_of

NAMESPACE_SEPARATOR = "::"  # between a namespace and its function, in the one name that a model sees

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONTENT_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesFormat(BlockFormat):
    """Writes one response, with an output item for each block. It repeats the request's `echoed_fields`."""

    def __init__(self, echoed_fields: Json) -> None:
        super().__init__()
        self._id = uuid.uuid4().hex
        self._sequence_numbers = itertools.count()
        self._has_opened = False
        self._empty_response: Json = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
            **echoed_fields,
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "background": False,
            "truncation": "disabled",
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        is_cut = is_cut_off(reply.finish_reason)
        blocks = self._blocks or blocks_of(reply.choices[0])  # a stream's last event repeats the items that it sent
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.choices[0].reasoning_tokens},
            "total_tokens": reply.usage.total_tokens,
        }
        return self._empty_response | {
            "status": _final_status(is_cut),
            "incomplete_details": {"reason": "max_output_tokens"} if reply.finish_reason == "length" else None,
            "output": [self._item(each, _final_status(is_cut and each is blocks[-1])) for each in blocks],
            "usage": usage,
            "timings": timings_of(reply),
        }

    def opening(self) -> Iterator[Json]:
        self._has_opened = True
        yield self._event("created", response=self._empty_response)
        yield self._event("in_progress", response=self._empty_response)

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        response = self.whole(replies)
        yield self._event(response["status"], response=response)

    def failure(self, error_body: Json) -> Iterator[Json]:
        if not self._has_opened:  # only a heartbeat has been sent
            yield from self.opening()
        error = {"code": error_body["error"]["code"] or "server_error", "message": error_body["error"]["message"]}
        yield self._event("failed", response=self._empty_response | {"status": "failed", "error": error})

    def _start_events(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            yield self._event("output_item.added", output_index=block.index, item=item)
        else:
            yield self._event("output_item.added", output_index=block.index, item=item | {"content": []})
            yield self._item_event("content_part.added", block, part=_content_part(block))

    def _delta_event(self, block: ContentBlock, piece: str) -> Json:
        return self._item_event(f"{_CONTENT_TYPES[block.kind]}.delta", block, delta=piece)

    def _end_events(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        if block.kind == "call":
            yield self._item_event("function_call_arguments.done", block, arguments=block.text, name=block.name)
        else:
            yield self._item_event(f"{_CONTENT_TYPES[block.kind]}.done", block, text=block.text)
            yield self._item_event("content_part.done", block, part=_content_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block, _final_status(is_cut)))

    def _item(self, block: ContentBlock, status: str) -> Json:
        """Returns a block as an output item."""
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content_part(block)]}
        namespace, _, name = block.name.rpartition(NAMESPACE_SEPARATOR)
        item |= {"type": "function_call", "call_id": block.call_id, "name": name, "arguments": block.text}
        if namespace:
            item["namespace"] = namespace
        return item

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item_event(self, kind: str, block: ContentBlock, **fields: object) -> Json:
        """Returns an event about the inside of an output item."""
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


def _content_part(block: ContentBlock) -> Json:
    part: Json = {"type": _CONTENT_TYPES[block.kind], "text": block.text}
    if block.kind == "text":
        part["annotations"] = []
    return part


def _final_status(is_cut: bool) -> str:
    return "incomplete" if is_cut else "completed"

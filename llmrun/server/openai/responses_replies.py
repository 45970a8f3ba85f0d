"""Replies in the format of OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence

from llmrun import Reply
from llmrun.server.blocks import BlockFormat, ContentBlock, blocks_of
from llmrun.server.http import Json, timings_of

NAMESPACE_MARK = "::"  # between a namespace and its function, in the one name that a model sees

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesFormat(BlockFormat):
    def __init__(self, asked: Json) -> None:
        super().__init__()
        self._id, self._numbers, self._has_begun = uuid.uuid4().hex, itertools.count(), False
        defaults = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
        }
        own = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "store": False}
        empty: Json = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._response = defaults | asked | own | empty

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        is_cut, blocks = reply.finish_reason not in ("stop", "tool_calls"), self._blocks or blocks_of(reply.choices[0])
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.choices[0].reasoning_tokens},
            "total_tokens": reply.usage.total_tokens,
        }
        return self._response | {
            "status": _status(is_cut),
            "incomplete_details": {"reason": "max_output_tokens"} if reply.finish_reason == "length" else None,
            "output": [self._item(each, _status(is_cut and each is blocks[-1])) for each in blocks],
            "usage": usage,
            "timings": timings_of(reply),
        }

    def opening(self) -> Iterator[Json]:
        self._has_begun = True
        return (self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def closing(self, replies: Sequence[Reply]) -> Iterator[Json]:
        response = self.whole(replies)
        yield self._event(response["status"], response=response)

    def failure(self, body: Json) -> Iterator[Json]:
        error = {"code": body["error"]["code"] or "server_error", "message": body["error"]["message"]}
        yield from () if self._has_begun else self.opening()
        yield self._event("failed", response=self._response | {"status": "failed", "error": error})

    def _begin(self, block: ContentBlock) -> Iterator[Json]:
        item: Json = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._in_item("content_part.added", block, part=_part(block))

    def _delta(self, block: ContentBlock, piece: str) -> Json:
        return self._in_item(f"{_EVENTS[block.kind]}.delta", block, delta=piece)

    def _end(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        if block.kind == "call":
            yield self._in_item("function_call_arguments.done", block, arguments=block.text, name=block.name)
        else:
            yield self._in_item(f"{_EVENTS[block.kind]}.done", block, text=block.text)
            yield self._in_item("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block, _status(is_cut)))

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            namespace, _, name = block.name.rpartition(NAMESPACE_MARK)
            call = {"type": "function_call", "call_id": block.call_id, "name": name, "arguments": block.text}
            return item | call | ({"namespace": namespace} if namespace else {})
        own: Json = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [_part(block)]}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _in_item(self, kind: str, block: ContentBlock, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: ContentBlock) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _status(is_cut: bool) -> str:
    return "incomplete" if is_cut else "completed"

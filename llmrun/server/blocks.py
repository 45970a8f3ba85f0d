"""Groups a reply into content blocks, as Anthropic's Messages API and OpenAI's Responses API give it."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from llmrun import Chunk
from llmrun.outputs import Choice, ToolCallPiece
from llmrun.server.http import Json
from llmrun.server.reply_format import ReplyFormat

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class ContentBlock:
    """Holds a stretch of reasoning, a stretch of text, or one tool call. It grows while the reply is streamed."""

    kind: BlockKind
    index: int  # among the reply's blocks
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""  # of the tool

    @property
    def text(self) -> str:
        """Returns the text so far, which for a call is the JSON of its arguments."""
        return "".join(self.pieces)


def blocks_of(choice: Choice) -> list[ContentBlock]:
    """Returns the blocks of a whole reply: its reasoning, its text, and then its calls."""
    blocks: list[ContentBlock] = []
    if choice.reasoning:
        blocks.append(ContentBlock("reasoning", len(blocks), [choice.reasoning]))
    if choice.text:
        blocks.append(ContentBlock("text", len(blocks), [choice.text]))
    for call in choice.tool_calls:
        blocks.append(ContentBlock("call", len(blocks), [call.arguments_json], call.id, call.name))
    return blocks


def is_cut_off(finish_reason: str) -> bool:
    """Returns whether a reply ended before the model had finished it."""
    return finish_reason not in ("stop", "tool_calls")


class BlockFormat(ReplyFormat):
    """Streams one choice as blocks. Only the last is open, and it ends before the next begins."""

    def __init__(self) -> None:
        self._blocks: list[ContentBlock] = []

    @abstractmethod
    def _start_events(self, block: ContentBlock) -> Iterator[Json]:
        """Yields the events that announce an empty block."""

    @abstractmethod
    def _delta_event(self, block: ContentBlock, piece: str) -> Json:
        """Returns the event that adds a piece to a block."""

    @abstractmethod
    def _end_events(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        """Yields the events that close a block. `is_cut` says that the reply was cut off in it."""

    def events(self, prompt_index: int, chunk: Chunk) -> Iterator[Json]:
        # Only a call's first piece has a name. Those before any name end the open call, and so come before the text.
        continuing = list(itertools.takewhile(lambda piece: not piece.name, chunk.tool_calls))
        yield from self._call_events(continuing)
        if chunk.reasoning:
            yield from self._append("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._append("text", chunk.text)
        yield from self._call_events(chunk.tool_calls[len(continuing) :])
        if chunk.finish_reason and self._blocks:
            yield from self._end_events(self._blocks[-1], is_cut_off(chunk.finish_reason))

    def _call_events(self, pieces: Iterable[ToolCallPiece]) -> Iterator[Json]:
        for piece in pieces:
            if piece.name:
                yield from self._start_block("call", piece.id or "", piece.name)
            if piece.arguments:
                yield from self._append("call", piece.arguments)

    def _append(self, kind: BlockKind, piece: str) -> Iterator[Json]:
        """Adds a piece to the open block, or to a new one if that is of another kind."""
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._start_block(kind)
        self._blocks[-1].pieces.append(piece)
        yield self._delta_event(self._blocks[-1], piece)

    def _start_block(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._end_events(self._blocks[-1], is_cut=False)
        block = ContentBlock(kind, len(self._blocks), call_id=call_id, name=name)
        self._blocks.append(block)
        yield from self._start_events(block)

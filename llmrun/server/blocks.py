"""Groups a reply's chunks into blocks of reasoning, of text and of one call each, as two dialects stream them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from llmrun import Chunk
from llmrun.outputs import Choice
from llmrun.server.generation import Format
from llmrun.server.http import Json


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def blocks_of(choice: Choice) -> list[ContentBlock]:
    blocks = [ContentBlock("reasoning", 0, [choice.reasoning])] if choice.reasoning else []
    blocks += [ContentBlock("text", len(blocks), [choice.text])] if choice.text else []
    calls = enumerate(choice.tool_calls, len(blocks))
    return blocks + [ContentBlock("call", index, [each.arguments_json], each.id, each.name) for index, each in calls]


class BlockFormat(Format):
    def __init__(self) -> None:
        self._blocks: list[ContentBlock] = []

    @abstractmethod
    def _begin(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, block: ContentBlock, piece: str) -> Json: ...

    @abstractmethod
    def _end(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]: ...

    def events(self, prompt: int, chunk: Chunk) -> Iterator[Json]:
        blocks = self._blocks
        parts = [(ContentBlock("reasoning", 0), chunk.reasoning), (ContentBlock("text", 0), chunk.text)]
        parts += [
            (ContentBlock("call", 0, [], each.id or "", each.name or ""), each.arguments) for each in chunk.tool_calls
        ]
        for block, piece in parts:
            if block.name or (piece and not (blocks and blocks[-1].kind == block.kind)):
                yield from self._end(blocks[-1], False) if blocks else ()
                block.index = len(blocks)
                blocks.append(block)
                yield from self._begin(block)
            if piece:
                blocks[-1].pieces.append(piece)
                yield self._delta(blocks[-1], piece)
        if chunk.finish_reason and blocks:
            yield from self._end(blocks[-1], chunk.finish_reason not in ("stop", "tool_calls"))

"""Parses tool calls as they stream in, and gives their arguments as JSON in whatever format they are written."""

import secrets
from collections.abc import Sequence

from llmrun.chat.schema_queries import keys_in
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import CallFormat
from llmrun.chat.tool_calls.pairs_parser import PairsParser
from llmrun.chat.tool_calls.value_parser import Parsing, Scanner, ValueParser
from llmrun.outputs import ToolCallPiece
from llmrun.text.patterns import NEVER, SPACE, any_text_of, escape, one_of, optional


class ToolParser:
    """Parses the calls of one reply, for one thread at a time.

    It is fed each run of calls from its lead on, and hands back the text that follows the tail.
    """

    def __init__(self, formats: Sequence[CallFormat], tools: Sequence[Tool]) -> None:
        self._formats = formats
        self._tools = {each.name: each for each in tools}
        self._name = f"(?P<name>{any_text_of(self._tools)})"
        self._scanner = Scanner()
        self._parsing = self._calls()
        self._is_cut_off = False
        self._pieces: list[ToolCallPiece] = []  # for the current `feed` to return
        self._index = -1  # of the current call
        self.is_call_complete = False

    def feed(self, text: str, finish_reason: str | None) -> tuple[list[ToolCallPiece], str | None]:
        """Takes more text. Returns the pieces that it adds, and the text after the calls, or None until they end."""
        scanner = self._scanner
        scanner.pending += text
        scanner.is_last = finish_reason is not None
        self._is_cut_off = finish_reason not in (None, "stop")
        rest = None
        if next(self._parsing, True):
            self._parsing = self._calls()
            rest = scanner.take(len(scanner.pending))
        pieces = self._pieces
        self._pieces = []
        return pieces, rest

    def _calls(self) -> Parsing[None]:
        starts = {each: each.whole_lead for each in self._formats}
        tail = NEVER  # so a reply that ends in the lead, or in the tail, leaves no text
        while format := (yield from self._next_format(starts)):
            yield from self._call(format, starts[format])
            tail = format.tail
            starts = {
                each: each.separator for each in self._formats if each.tail == tail and each.separator is not None
            }
        yield from self._scanner.expect(tail)

    def _start_of_call(self, format: CallFormat, start: str) -> str:
        """Returns the pattern of all that comes before the arguments."""
        return start if format.is_name_last else start + format.before_name + self._name + format.head + format.open

    def _next_format(self, starts: dict[CallFormat, str]) -> Parsing[CallFormat | None]:
        """Returns the format whose call comes next, after its pattern in `starts`. The longest match tells."""
        lengths = {}
        for format, start in starts.items():
            # Formats may differ only in whether the arguments are an object or pairs.
            brace = optional(SPACE + escape("{")) if format.has_arguments and not format.pairs else ""
            if match := (yield from self._scanner.peek(self._start_of_call(format, start) + brace)):
                lengths[format] = match.end()
        return max(lengths, key=lengths.__getitem__, default=None)

    def _call(self, format: CallFormat, start: str) -> Parsing[None]:
        scanner = self._scanner
        self.is_call_complete = False
        match = yield from scanner.expect(self._start_of_call(format, start))
        if format.is_name_last:
            parts: list[str] = []
            yield from ValueParser(scanner, parts.append, format.literals).value()
            match = yield from scanner.expect(format.head + self._name + format.close)
            self._announce(match["name"])
            self._emit("".join(parts))
            self.is_call_complete = True
            return
        self._announce(match["name"])
        yield from self._arguments(format, self._tools[match["name"]])
        self.is_call_complete = True
        yield from scanner.expect(format.close)

    def _arguments(self, format: CallFormat, tool: Tool) -> Parsing[None]:
        scanner = self._scanner
        if not format.has_arguments:
            self._emit("{}")
        elif format.pairs:
            self._emit("{")
            schema = for_grammar(tool.parameters)
            yield from PairsParser(scanner, self._emit, format.pairs, format.literals, schema).members(schema)
            if self._is_cut_off:  # more pairs might have come, unless the call has ended
                ends = (format.close,) if format.close else (format.tail, format.separator or format.tail)
                while not (yield from scanner.peek(one_of(ends))):
                    yield
            self._emit("}")
        else:
            keys = [each for each in keys_in(tool.parameters) if ":" in each] if format.literals.quote else ()
            yield from ValueParser(scanner, self._emit, format.literals, keys).value()

    def _announce(self, name: str) -> None:
        self._index += 1
        self._pieces.append(ToolCallPiece(self._index, "", f"call_{secrets.token_hex(12)}", name))

    def _emit(self, arguments: str) -> None:
        """Adds text to the current call's arguments. What one `feed` adds to a call goes in one piece."""
        if self._pieces and self._pieces[-1].name is None:
            last = self._pieces[-1]
            self._pieces[-1] = ToolCallPiece(last.index, last.arguments + arguments)
        elif arguments:
            self._pieces.append(ToolCallPiece(self._index, arguments))

"""Learns how a model reasons and calls tools, by having its template print made-up replies."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline, OutputParser
from llmrun.chat.reasoning import HARMONY, Reasoning, find_reasoning
from llmrun.chat.template import ChatTemplate
from llmrun.chat.tool_calls.call_format import ANY_ID, ANY_NUMBER, CallFormat, Pairs, pieces
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.errors import RunawayError, TemplateError

Arguments = Mapping[str, object]

_QUESTION, _ANSWER, _THOUGHT = "zqQuestion", "zqAnswer", "zqThought"
_KEY, _NEXT_KEY, _TEXT, _NUMBER = "zqakey", "zqbkey", "zqText", 975319753
_FIELDS = {_KEY: {"type": "string", "description": "a"}, _NEXT_KEY: {"type": "integer", "description": "b"}}
_TOOLS = tuple(
    Tool(name, "A tool", {"type": "object", "properties": _FIELDS, "required": []}) for name in ("zqFirst", "zqSecond")
)
_IDS = ("zqIdFirst", "zqIdOther")
_LEAST_TEXT_END = 3  # characters; a shorter one would turn up in strings

# The template of gpt-oss puts the recipient before the channel, and the model mostly puts it after.
_HARMONY_CALLS = tuple(
    CallFormat(lead, " <|constrain|>json<|message|>", None, "", fixed_trigger=lead.removesuffix("functions."))
    for lead in ("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.")
)


class TemplateAnalysis:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @functools.cached_property
    def reasoning(self) -> Reasoning | None:
        thoughts = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        printed = self._after_question({"content": _ANSWER, **thoughts}) + self._after_question(None)
        return find_reasoning(printed + self.template.source)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """Of a message, from which the template prints reasoning."""
        turns: list[Message] = [{"content": _ANSWER}, {"content": "", "tool_calls": _calls([{_KEY: _TEXT}])}]
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys for each in turns if _THOUGHT in self._printed(each | {key: _THOUGHT})), None)

    @functools.cached_property
    def text_lead(self) -> str:
        lead, found, _ = self.written({"content": _ANSWER}).partition(_ANSWER)
        is_thought = self.reasoning and self.reasoning.open in lead
        return lead.strip() if found and len(lead) < 80 and not is_thought else ""

    @functools.cached_property
    def lists_tools(self) -> bool:
        return _TOOLS[1].name in self._printed(None)

    @functools.cached_property
    def drops_later_systems(self) -> bool:
        messages = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
        with contextlib.suppress(TemplateError):
            return _TEXT not in self.template.render([*messages, messages[0] | {"content": _TEXT}, messages[1]])
        return False

    @functools.cached_property
    def formats(self) -> tuple[CallFormat, ...]:
        """Empty if the template prints no calls, or none that can be read back."""
        try:
            format = self._json_format() or self._pairs_format()
        except ValueError:  # something that was put in didn't come out
            return ()
        others = (self.text_lead, self.reasoning.open if self.reasoning else "")
        if any(each.startswith(format.trigger) for each in others) or not self._reads_back(format):
            return ()
        return (*_HARMONY_CALLS, format) if self.reasoning is HARMONY else (format,)

    def written(self, reply: Message, tools: Sequence[Tool] = _TOOLS) -> str:
        """What the model would write for that message, after any reasoning. Empty if the template refuses it."""
        header, text = self._after_question(None, tools), self._after_question(reply, tools)
        if reasoning := self.reasoning:
            open, close = re.escape(reasoning.open), re.escape(reasoning.close)
            header = re.sub(rf"({open}\s*)?({close})?\s*$", "", header) if not reasoning.noise else header
        if not text.startswith(header := header.rstrip()):
            return ""
        text = text[len(header) :].lstrip()
        return re.sub(rf"^({open}\s*)?{close}\s*", "", text) if reasoning else text

    def _json_format(self) -> CallFormat | None:
        arguments = {_KEY: _TEXT}
        spelling = re.search(rf'\{{\s*"{_KEY}":\s*"{_TEXT}"\s*\}}', self._calls_text(arguments))
        if not spelling:
            return None
        lead, head, tail = self._between([arguments], _TOOLS[0].name, spelling[0])
        return CallFormat(lead, head, self._separator(arguments, spelling[0]), tail)

    def _pairs_format(self) -> CallFormat:
        name, number = _TOOLS[0].name, str(_NUMBER)
        lead, before, assign, after = self._between([{_NEXT_KEY: _NUMBER}], name, _NEXT_KEY, number)
        _, assign_text, after_text = self._between([{_KEY: _TEXT}], _KEY, _TEXT)
        quote = after_text.removesuffix(after)
        between = self._between([{_KEY: _TEXT, _NEXT_KEY: _NUMBER}], _TEXT, _NEXT_KEY)[1].removeprefix(quote)
        close = _common_start(between, after)
        tail, separator = after.removeprefix(close), self._separator({_NEXT_KEY: _NUMBER}, number)
        head = _common_start(before, self._between([{}], name)[1].removesuffix(tail))
        first, next = before.removeprefix(head), between.removeprefix(close)
        pairs = Pairs(first, next, assign, assign_text.removesuffix(quote), quote, close)
        if len(pairs.text_end) < _LEAST_TEXT_END:
            raise ValueError
        return CallFormat(lead, head, separator and separator.removeprefix(close), tail, pairs)

    def _separator(self, arguments: Arguments, end: str) -> str | None:
        try:
            return self._between([arguments, arguments], end, _TOOLS[1].name)[1]
        except ValueError:
            return None

    def _between(self, calls: Sequence[Arguments], *sentinels: str) -> list[str]:
        rest, texts = self._calls_text(*calls), []
        for sentinel in sentinels:
            texts.append(rest[: (at := rest.index(sentinel))])
            rest = rest[at + len(sentinel) :]
        return [_with_holes(each) for each in (*texts, rest)]

    def _reads_back(self, format: CallFormat) -> bool:
        calls: list[Arguments] = [{_KEY: 'Two\nlines, "é" & {}', _NEXT_KEY: 12}, {_KEY: "7"}]
        calls = calls[: 1 if format.separator is None else 2]
        reader = OutputParser(Outline(formats=(format,), tools=_TOOLS))
        parts = reader.feed(self._calls_text(*calls), "stop")
        texts = ["".join(each.arguments for each in parts.calls if each.index == i) for i in range(len(calls))]
        try:
            return not parts.text and list(map(json.loads, texts)) == calls
        except ValueError:
            return False

    def _calls_text(self, *calls: Arguments) -> str:
        return self.written({"content": "", "tool_calls": _calls(calls)})

    def _after_question(self, reply: Message | None, tools: Sequence[Tool] = _TOOLS) -> str:
        return self._printed(reply, tools).partition(_QUESTION)[2]

    def _printed(self, reply: Message | None, tools: Sequence[Tool] = _TOOLS) -> str:
        """With no reply, up to where one would start."""
        messages = [{"role": "user", "content": _QUESTION}, *([{"role": "assistant", **reply}] if reply else [])]
        try:
            return self.template.render(messages, tools, add_generation_prompt=not reply)
        except TemplateError as error:
            if isinstance(error, RunawayError):  # on so little, and there are dozens of these probes
                self.template.fault = str(error)
            return ""


def _calls(calls: Sequence[Arguments]) -> list[dict[str, Any]]:
    return [
        {"id": id, "type": "function", "function": {"name": tool.name, "arguments": arguments}}
        for id, tool, arguments in zip(_IDS, _TOOLS, calls, strict=False)
    ]


def _with_holes(text: str) -> str:
    text = re.sub("|".join((*_IDS, *(each.name for each in _TOOLS))), ANY_ID, text)
    return re.sub(r'(?<=[":])\d\b', ANY_NUMBER, text)


def _common_start(a: str, b: str) -> str:
    """It ends with a whole marker, and so with a whole token."""
    common = ""
    for ours, theirs in zip(pieces(a), pieces(b), strict=False):
        if ours != theirs:
            break
        common += ours
    return common

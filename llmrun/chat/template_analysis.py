"""Learns how a model reasons and calls tools, by having its template print made-up replies."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence

from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline, OutputParser
from llmrun.chat.reasoning import ReasoningFormat, find_reasoning
from llmrun.chat.template import ChatTemplate
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import CallFormat
from llmrun.chat.tool_calls.formats.detection import (
    PROBE_KEY,
    PROBE_NUMBER_KEY,
    PROBE_TEXT,
    PROBE_TOOLS,
    Arguments,
    FormatDetector,
    probe_calls,
)
from llmrun.chat.tool_calls.formats.families import Family, family_of
from llmrun.chat.tool_calls.formats.known_formats import trained_format
from llmrun.chat.tool_calls.formats.printed_format import PYTHON_PAIRS, PrintedFormat
from llmrun.errors import RunawayError, TemplateError
from llmrun.text import patterns

# Sentinels, which no template prints by itself.
_QUESTION = "zqQuestion"
_ANSWER = "zqAnswer"
_REASONING = "zqThought"

_MAX_TEXT_LEAD_LENGTH = 80  # anything as long is not a marker


class TemplateAnalysis:
    """Holds what one template reveals of its model's formats.

    Each fact is found on first use and then kept. Any thread may ask, and two that ask at once find the same answer.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @functools.cached_property
    def reasoning(self) -> ReasoningFormat | None:
        """Returns the markers around the model's reasoning, or None if it has none."""
        reply = {"content": _ANSWER, "reasoning_content": _REASONING, "thinking": _REASONING}
        printed = self._after_question(reply) + self._after_question(None)
        return find_reasoning(printed + self.template.source)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """Returns the key of a message from which the template prints reasoning, or None if it prints none."""
        replies: list[Message] = [
            {"content": _ANSWER},
            {"content": "", "tool_calls": probe_calls([{PROBE_KEY: PROBE_TEXT}])},
        ]
        for key in ("reasoning_content", "thinking", "reasoning"):
            if any(_REASONING in self._printed(reply | {key: _REASONING}) for reply in replies):
                return key
        return None

    @functools.cached_property
    def text_lead(self) -> str:
        """Returns the marker that the model writes before a plain answer. Most models have none."""
        lead, found, _ = self.written({"content": _ANSWER}).partition(_ANSWER)
        opens_reasoning = self.reasoning and self.reasoning.open in lead
        return lead.strip() if found and len(lead) < _MAX_TEXT_LEAD_LENGTH and not opens_reasoning else ""

    @functools.cached_property
    def lists_tools(self) -> bool:
        """Returns whether the template itself tells the model which tools there are."""
        return PROBE_TOOLS[1].name in self._printed(None)

    @functools.cached_property
    def drops_later_systems(self) -> bool:
        """Returns whether the template silently leaves out a system message that is not the first message."""
        system, user, assistant = ({"role": role, "content": role} for role in ("system", "user", "assistant"))
        with contextlib.suppress(TemplateError):
            return PROBE_TEXT not in self.template.render(
                [system, user, assistant, system | {"content": PROBE_TEXT}, user]
            )
        return False

    @functools.cached_property
    def prints_calls(self) -> bool:
        """Returns whether the template prints the calls of an earlier reply."""
        return PROBE_TEXT in self._printed({"content": "", "tool_calls": probe_calls([{PROBE_KEY: PROBE_TEXT}])})

    @functools.cached_property
    def printed_format(self) -> PrintedFormat | None:
        """Returns how the model usually writes tool calls. Without that, its tools are described in the prompt.

        A format is learnt from the template only if other calls than those it was learnt from parse back.
        """
        if self._family.printed:
            return self._family.printed
        answer_end = self.written({"content": _ANSWER}).partition(_ANSWER)[2]
        printed = FormatDetector(self._calls_text, answer_end).detect()
        return printed if printed and self._parses_back(printed) else trained_format(self.template.source)

    @functools.cached_property
    def formats(self) -> tuple[CallFormat, ...]:
        """Returns all the formats in which the model may write tool calls, with its usual one first."""
        return self._family.formats(self.printed_format) if self.printed_format else ()

    def written(self, reply: Message, tools: Sequence[Tool] = PROBE_TOOLS) -> str:
        """Returns what the model would write for that message after any reasoning, or "" if the template refuses it."""
        header = self._after_question(None, tools)
        text = self._after_question(reply, tools)
        reasoning = self.reasoning
        if reasoning:
            optional_open = rf"({re.escape(reasoning.open)}\s*)?"
            close = re.escape(reasoning.close)
            if not reasoning.reopens:  # a generation prompt may open the reasoning, where a past reply doesn't
                header = re.sub(rf"{optional_open}({close})?\s*$", "", header)
        header = header.rstrip()
        if not text.startswith(header):
            return ""
        text = text[len(header) :].lstrip()
        return re.sub(rf"^{optional_open}{close}\s*", "", text) if reasoning else text

    @functools.cached_property
    def _family(self) -> Family:
        return family_of(self._calls_text([{PROBE_KEY: PROBE_TEXT}]) + self.template.source)

    def _parses_back(self, printed: PrintedFormat) -> bool:
        """Returns whether calls with awkward values, as the template prints them, parse to the same values."""
        formats = self._family.formats(printed)
        other_markers = (self.text_lead, self.reasoning.open if self.reasoning else "")
        if any(each.trigger and patterns.match(each.trigger, marker) for each in formats for marker in other_markers):
            return False
        # Some templates of Python's calls escape no quote.
        text = "Two\nlines, é & {}" + ("" if printed.pairs is PYTHON_PAIRS else ' "q"')
        calls: list[Arguments] = [{PROBE_KEY: text, PROBE_NUMBER_KEY: 12}]
        if printed.separator is not None:
            calls.append({PROBE_KEY: "7"})
        ignored_markers = self.reasoning.ignored_markers if self.reasoning else ()
        parser = OutputParser(Outline(ignored_markers=ignored_markers, formats=formats, tools=PROBE_TOOLS))
        parsed = parser.feed(self._calls_text(calls), "stop")
        texts = ["".join(each.arguments for each in parsed.calls if each.index == i) for i in range(len(calls))]
        try:
            return not parsed.text and list(map(json.loads, texts)) == calls
        except ValueError:
            return False

    def _calls_text(self, calls: Sequence[Arguments]) -> str:
        return self.written({"content": "", "tool_calls": probe_calls(calls)})

    def _after_question(self, reply: Message | None, tools: Sequence[Tool] = PROBE_TOOLS) -> str:
        return self._printed(reply, tools).partition(_QUESTION)[2]

    def _printed(self, reply: Message | None, tools: Sequence[Tool] = PROBE_TOOLS) -> str:
        """Renders a question and the reply, or the generation prompt if there is no reply. Returns "" on an error."""
        messages: list[Message] = [{"role": "user", "content": _QUESTION}]
        if reply:
            messages.append({"role": "assistant", **reply})
        try:
            return self.template.render(messages, tools, add_generation_prompt=not reply)
        except RunawayError as error:
            # A template that runs away on so little is useless, and dozens more probes would each take as long.
            self.template.fault = str(error)
            return ""
        except TemplateError:
            return ""

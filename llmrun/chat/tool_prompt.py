"""Chooses the formats of a request's tool calls, and how its prompt tells the model of the tools."""

from collections.abc import Sequence

from llmrun.chat import template_fallbacks
from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.messages import Message
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls import calls_as_text
from llmrun.chat.tool_calls.calls_as_text import EXAMPLE, PROMPTED
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import CallFormat
from llmrun.chat.tool_calls.formats.families import family_of

_PROMPTED_FORMATS = family_of(PROMPTED.lead).formats(PROMPTED)


def call_formats(analysis: TemplateAnalysis, request: ChatRequest) -> tuple[CallFormat, ...]:
    """Returns the formats in which this request's calls are written: the model's own, or else the prompted ones."""
    if not (request.tools.shown or any("tool_calls" in each for each in request.messages)):
        return ()
    formats = analysis.formats
    if formats and request.response_format and request.tools.callable and not analysis.text_lead:
        # A call without a marker can't be told from an answer in the format that was asked for.
        formats = tuple(each for each in formats if each.trigger) if formats[0].trigger else ()
    return formats or _PROMPTED_FORMATS


def with_tools(
    analysis: TemplateAnalysis,
    messages: list[Message],
    tools: Sequence[Tool],
    formats: Sequence[CallFormat],
    template_lists_tools: bool,
) -> tuple[list[Message], Sequence[Tool]]:
    """Returns the messages and the tools to give the template. Tools that it can't list go in the system message."""
    if not formats:
        return messages, ()
    is_prompted = formats is _PROMPTED_FORMATS
    printed = PROMPTED if is_prompted or not analysis.printed_format else analysis.printed_format
    if is_prompted:
        messages = calls_as_text.with_results_as_text(messages)
    if is_prompted or not analysis.prints_calls:
        messages = [calls_as_text.with_calls_as_text(each, printed) for each in messages]
    elif printed.separator is None:
        messages = template_fallbacks.with_one_call_at_a_time(messages)
    if not tools or (template_lists_tools and not is_prompted):
        return messages, tools
    written = "" if is_prompted else analysis.written({"content": "", "tool_calls": [EXAMPLE]}).rstrip()
    if written and analysis.prints_calls:
        example = written.removesuffix(printed.turn_end.rstrip())  # which would end the system message
    else:
        example = calls_as_text.calls_as_text([EXAMPLE], printed)
    return calls_as_text.with_tools_described(messages, tools, example), ()

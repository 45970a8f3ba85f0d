"""Chooses the format of a request's tool calls, and how its prompt tells the model of the tools."""

from collections.abc import Sequence

from llmrun.chat import template_fallbacks
from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.messages import Message
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls import prompted_format
from llmrun.chat.tool_calls.call_format import CallFormat, pieces
from llmrun.chat.tool_calls.definitions import Tool


def call_formats(analysis: TemplateAnalysis, request: ChatRequest) -> tuple[CallFormat, ...]:
    """Returns the formats in which this request's calls are written: the template's own, or else the prompted one."""
    if not (request.tools.shown or any("tool_calls" in each for each in request.messages)):
        return ()
    if not analysis.formats:
        return (prompted_format.PROMPTED,)
    # A call that is bare JSON can't be told from an answer that is.
    if request.response_format and request.tools.callable and analysis.formats[0].lead.startswith("{"):
        return (prompted_format.PROMPTED,)
    return analysis.formats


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
    if formats[0] is prompted_format.PROMPTED:
        messages = prompted_format.with_calls_as_text(messages)
        example = prompted_format.call_as_text(prompted_format.EXAMPLE)
    else:
        if formats[-1].separator is None:
            messages = template_fallbacks.with_one_call_at_a_time(messages)
        if template_lists_tools:
            return messages, tools
        written = analysis.written({"content": "", "tool_calls": [prompted_format.EXAMPLE]})
        example = "".join(pieces(written.rstrip())[:-1])  # the last marker would end the system message
    if tools:
        messages = prompted_format.with_tools_described(messages, tools, example)
    return messages, ()

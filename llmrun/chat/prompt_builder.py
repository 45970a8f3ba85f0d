"""Turns a request into a prompt and a grammar for the engine, and an outline by which its reply is parsed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmrun.chat import template_fallbacks
from llmrun.chat.grammar import constraint_for, without_calls
from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.schemas import schema_of
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls import prompted_format
from llmrun.chat.tool_calls.call_format import CallFormat, pieces
from llmrun.chat.tool_calls.definitions import Tool, ToolSet
from llmrun.config import checks
from llmrun.errors import ArgumentError, RunawayError, TemplateError
from llmrun.types.constraints import Constraint, ResponseFormat

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_MAX_GRAMMAR_LENGTH = 2**18


@dataclass(frozen=True)
class ChatRequest:
    """Holds a checked chat request. It depends on no model, so it can be rendered again after a reload."""

    messages: Sequence[Message]
    tools: ToolSet = field(default_factory=ToolSet)
    response_format: ResponseFormat | None = None
    reasoning: bool | str | None = None  # on, off, one of EFFORTS, or None for the template's default
    continue_final_message: bool = False


@dataclass(frozen=True)
class PreparedPrompt:
    """Holds a request as it is rendered for one model: the prompt, and what its reply may be."""

    prompt: str | tuple[int, ...]
    outline: Outline
    constraint: Constraint | None


def response_format_of(schema: object, regex: object, grammar: object) -> ResponseFormat | None:
    """Checks the options for structured output, and returns the one that is given, if any."""
    given = []
    if schema is not None:
        given.append(ResponseFormat("schema", json.dumps(for_grammar(schema_of("schema", schema), strict=True))))
    if regex is not None:
        given.append(ResponseFormat("regex", _checked_source("regex", regex)))
    if grammar is not None:
        given.append(ResponseFormat("grammar", _checked_source("grammar", grammar)))
    if len(given) > 1:
        raise ArgumentError(f"A reply can have one form, but {given[0].kind} and {given[1].kind} are both given.")
    return given[0] if given else None


def reasoning_of(value: object) -> bool | str | None:
    """Checks the `reasoning` option, and returns it with the effort "none" as False."""
    if value is None or isinstance(value, bool):
        return value
    effort = checks.one_of("The reasoning effort", value, ("none", *EFFORTS))
    return False if effort == "none" else str(value)


def build_completion_prompt(prompt: str | tuple[int, ...], response_format: ResponseFormat | None) -> PreparedPrompt:
    """Prepares a plain completion, which has no template, reasoning or tools."""
    outline = Outline(is_free=not response_format)
    return PreparedPrompt(prompt, outline, constraint_for(outline, response_format))


def build_chat_prompt(analysis: TemplateAnalysis, request: ChatRequest) -> PreparedPrompt:
    """Renders a chat request with a model's template. Raises ArgumentError or TemplateError if that can't be done."""
    tools = request.tools
    messages, prefill = _split_prefill(request)
    formats = _call_formats(analysis, request)
    messages = [_with_reasoning_key(analysis, each) for each in messages]
    effort = False if prefill else request.reasoning  # an answer that has begun is past its reasoning

    def render(template_lists_tools: bool) -> str:
        rewritten, listed = _with_tools(analysis, messages, tools.shown, formats, template_lists_tools)
        return _render_with_effort(analysis, rewritten, listed, effort)

    try:
        prompt = render(template_lists_tools=bool(formats) and analysis.lists_tools)
    except RunawayError:
        raise
    except TemplateError:  # many templates can list only simple schemas
        prompt = render(template_lists_tools=False)

    reasoning = analysis.reasoning
    may_reason = reasoning and not prefill and not reasoning.is_closed_after(prompt)
    outline = Outline(
        reasoning=reasoning if may_reason else None,
        is_reasoning=bool(reasoning and reasoning.is_open_after(prompt)),
        text_lead="" if prefill else analysis.text_lead,
        ignored_markers=reasoning.ignored_markers if reasoning else (),
        formats=formats if tools.callable else (),
        tools=tools.callable,
        parallel=tools.parallel,
        is_free=not (request.response_format or tools.required),
    )
    if prefill:
        prompt += analysis.text_lead + prefill
    if tools.shown and not tools.callable and not request.response_format:
        return PreparedPrompt(prompt, outline, without_calls(formats))
    return PreparedPrompt(prompt, outline, constraint_for(outline, None if tools.required else request.response_format))


def _split_prefill(request: ChatRequest) -> tuple[list[Message], str]:
    """Returns the messages to render, and the assistant's text that the reply continues, which may be empty."""
    if not request.continue_final_message:
        return list(request.messages), ""
    *earlier, final = request.messages
    if final["role"] != "assistant" or "tool_calls" in final or not earlier or request.response_format:
        raise ArgumentError("Only an assistant's text after a question can be continued, and with no schema.")
    return earlier, final["content"]


def _call_formats(analysis: TemplateAnalysis, request: ChatRequest) -> tuple[CallFormat, ...]:
    """Returns the formats in which this request's calls are written: the template's own, or else the prompted one."""
    if not (request.tools.shown or any("tool_calls" in each for each in request.messages)):
        return ()
    if not analysis.formats:
        return (prompted_format.PROMPTED,)
    # A call that is bare JSON can't be told from an answer that is.
    if request.response_format and request.tools.callable and analysis.formats[0].lead.startswith("{"):
        return (prompted_format.PROMPTED,)
    return analysis.formats


def _with_tools(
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


def _with_reasoning_key(analysis: TemplateAnalysis, message: Message) -> Message:
    """Returns the message with its reasoning under the key that the template reads."""
    reasoning = message.get("reasoning_content")
    if not reasoning:
        return message
    key = analysis.reasoning_key
    if key is None or key == "reasoning_content":
        return message
    if "tool_calls" in message:  # beside a call, gpt-oss takes reasoning or content but not both
        return message | {key: f"{reasoning}\n{message['content']}".rstrip(), "content": ""}
    return message | {key: reasoning}


def _render_with_effort(
    analysis: TemplateAnalysis, messages: Sequence[Message], tools: Sequence[Tool], effort: bool | str | None
) -> str:
    """Returns the prompt, with reasoning switched on or off as `ChatRequest.reasoning` describes."""
    reasoning = analysis.reasoning
    if effort and not reasoning:
        raise ArgumentError("This model does not support thinking: its template has no reasoning. Don't ask for any.")
    if effort is None or not reasoning:
        return _render_with_fallbacks(analysis, messages, tools, {})
    # Templates differ in the names of these variables.
    variables: dict[str, object] = dict.fromkeys(("enable_thinking", "thinking"), bool(effort))
    if isinstance(effort, str):
        nearest = _nearest_effort(effort, analysis.template.source)
        variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), nearest)
    prompt = _render_with_fallbacks(analysis, messages, tools, variables)
    if effort or reasoning.is_closed_after(prompt):
        return prompt
    # A template without a switch gets reasoning that is already over.
    if reasoning.is_open_after(prompt):
        return prompt + reasoning.close
    if "enable_thinking" in analysis.template.source or not analysis.reasoning_key:
        return prompt
    return prompt + reasoning.open + reasoning.close


def _nearest_effort(effort: str, template_source: str) -> str:
    """Returns the effort if the template names it, and otherwise the nearest of low, medium and high."""
    if f"'{effort}'" in template_source or f'"{effort}"' in template_source:
        return effort
    return {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)


def _render_with_fallbacks(
    analysis: TemplateAnalysis, messages: Sequence[Message], tools: Sequence[Tool], variables: dict[str, object]
) -> str:
    """Renders the first form of the conversation that the template accepts, or raises the error of the original."""
    for form in template_fallbacks.simpler_forms(messages, analysis.drops_later_systems):
        try:
            return analysis.template.render(form, tools, **variables)
        except RunawayError:
            raise
        except TemplateError:
            continue
    return analysis.template.render(messages, tools, **variables)


def _checked_source(name: str, value: object) -> str:
    source = checks.text(name, value)
    if len(source) > _MAX_GRAMMAR_LENGTH:
        raise ArgumentError(f"{name} may have {_MAX_GRAMMAR_LENGTH:,} characters at most. Simplify it.")
    return source

"""Turns a request into a prompt and a grammar for the engine, and an outline by which its reply is parsed."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmrun.chat import template_fallbacks
from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.grammar import constraint_for, without_calls
from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_prompt import call_formats, with_tools
from llmrun.errors import ArgumentError, RunawayError, TemplateError
from llmrun.types.constraints import Constraint, ResponseFormat


@dataclass(frozen=True)
class PreparedPrompt:
    """Holds a request as it is rendered for one model: the prompt, and what its reply may be."""

    prompt: str | tuple[int, ...]
    outline: Outline
    constraint: Constraint | None
    reasoning_budget: int | None = None  # the most tokens of reasoning, or None for no limit


def build_completion_prompt(prompt: str | tuple[int, ...], response_format: ResponseFormat | None) -> PreparedPrompt:
    """Prepares a plain completion, which has no template, reasoning or tools."""
    outline = Outline(is_free=not response_format)
    return PreparedPrompt(prompt, outline, constraint_for(outline, response_format))


def build_chat_prompt(analysis: TemplateAnalysis, request: ChatRequest) -> PreparedPrompt:
    """Renders a chat request with a model's template. Raises ArgumentError or TemplateError if that can't be done."""
    tools = request.tools
    messages, prefill = _split_prefill(request)
    formats = call_formats(analysis, request)
    messages = [_with_reasoning_key(analysis, each) for each in messages]
    effort = False if prefill else request.reasoning  # an answer that has begun is past its reasoning

    def render(template_lists_tools: bool) -> str:
        rewritten, listed = with_tools(analysis, messages, tools.shown, formats, template_lists_tools)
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
        constraint: Constraint | None = without_calls(formats)
    else:
        constraint = constraint_for(outline, None if tools.required else request.response_format)
    budget = None if request.reasoning_budget == -1 else request.reasoning_budget
    return PreparedPrompt(prompt, outline, constraint, budget)


def _split_prefill(request: ChatRequest) -> tuple[list[Message], str]:
    """Returns the messages to render, and the assistant's text that the reply continues, which may be empty."""
    if not request.continue_final_message:
        return list(request.messages), ""
    *earlier, final = request.messages
    if final["role"] != "assistant" or "tool_calls" in final or not earlier or request.response_format:
        raise ArgumentError("Only an assistant's text after a question can be continued, and with no schema.")
    return earlier, final["content"]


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

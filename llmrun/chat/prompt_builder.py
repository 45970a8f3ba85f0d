"""Turns a request into a prompt and a grammar for the engine, and an outline by which its reply is parsed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from llmrun.chat import reasoning_control, template_fallbacks
from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.grammar import constraint_for, without_calls
from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline
from llmrun.chat.prefill import Prefill, split_prefill
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import CallFormat
from llmrun.chat.tool_prompt import call_formats, with_tools
from llmrun.config import checks
from llmrun.config.template_options import NO_BUDGET, TemplateOptions
from llmrun.errors import ArgumentError, RunawayError, TemplateError
from llmrun.types.constraints import Constraint, ResponseFormat
from llmrun.types.images import ImagePrompt


@dataclass(frozen=True)
class PreparedPrompt:
    """Holds a request as it is rendered for one model: the prompt, and what its reply may be."""

    prompt: str | tuple[int, ...] | ImagePrompt
    outline: Outline
    constraint: Constraint | None
    reasoning_budget: int | None = None  # the most tokens of reasoning, or None for no limit


def build_completion_prompt(prompt: str | tuple[int, ...], response_format: ResponseFormat | None) -> PreparedPrompt:
    """Prepares a plain completion, which has no template, reasoning or tools."""
    outline = Outline(is_free=not response_format)
    return PreparedPrompt(prompt, outline, constraint_for(outline, response_format))


def build_chat_prompt(
    analysis: TemplateAnalysis, request: ChatRequest, defaults: TemplateOptions | None = None
) -> PreparedPrompt:
    """Renders a chat request with a model's template. Raises ArgumentError or TemplateError if that can't be done.

    Only the request's own `reasoning` insists on a model that reasons. Keywords and defaults go to every model.
    """
    reasoning = analysis.reasoning
    messages, prefill = split_prefill(request, reasoning)
    if request.reasoning and not reasoning and not prefill.answer:  # an answer that has begun is past its reasoning
        raise ArgumentError("This model does not support thinking: its template has no reasoning. Don't ask for any.")
    options = request.over(defaults or TemplateOptions())
    effort = False if options.reasoning_budget == 0 else options.effort
    if effort is False:
        prefill = replace(prefill, thought=None)
    elif effort is None and prefill.thought is not None:
        effort = True
    tools = request.tools
    formats = call_formats(analysis, request)

    def render(keywords: Mapping[str, object]) -> str:
        variables = reasoning_control.template_variables(analysis, effort, keywords)
        variables["add_generation_prompt"] = request.add_generation_prompt
        return _render(analysis, messages, tools.shown, formats, variables)

    prompt = _render_with_keywords(render, options.keywords)
    if request.add_generation_prompt:
        prompt = template_fallbacks.with_turn_opened(analysis.template, prompt)
        if effort is False:
            prompt = reasoning_control.without_reasoning(analysis, prompt)
    prompt, outline = _begin_reply(analysis, prompt, prefill, is_reasoning_off=effort is False)
    outline = replace(
        outline,
        ignored_markers=reasoning.ignored_markers if reasoning else (),
        formats=formats,
        tools=tools.callable,
        parallel=tools.parallel,
        is_free=not (request.response_format or tools.required),
    )
    if tools.shown and not tools.callable and not request.response_format:
        constraint: Constraint | None = without_calls(replace(outline, tools=tools.shown))
    else:
        constraint = constraint_for(outline, None if tools.required else request.response_format)
    budget = None if options.reasoning_budget == NO_BUDGET else options.reasoning_budget
    if effort is False and reasoning and reasoning.reopens:
        budget = 0  # no prompt can keep such a model from reasoning in its next message
    return PreparedPrompt(request.images.cut(prompt) if request.images else prompt, outline, constraint, budget)


def _begin_reply(
    analysis: TemplateAnalysis, prompt: str, prefill: Prefill, is_reasoning_off: bool
) -> tuple[str, Outline]:
    """Returns the prompt with the start of the reply, and the part of the outline that says where the model goes on."""
    if prefill.answer is not None:
        if not is_reasoning_off:
            prompt = reasoning_control.with_finished_reasoning(analysis, prompt, prefill.thought or "")
        return reasoning_control.with_begun_answer(analysis, prompt, prefill.answer), Outline()
    if analysis.text_lead and prompt.endswith(analysis.text_lead):
        return prompt, Outline()
    reasoning = analysis.reasoning and analysis.reasoning.for_prompt(prompt)
    if not reasoning or reasoning.is_closed_after(prompt):
        return prompt, Outline(text_lead=analysis.text_lead)
    if prefill.thought is not None:
        prompt = reasoning_control.with_begun_reasoning(analysis, reasoning, prompt, prefill.thought)
    is_reasoning = prefill.thought is not None or reasoning.is_open_after(prompt)
    return prompt, Outline(
        reasoning=reasoning, is_reasoning=is_reasoning, continues=bool(prefill.thought), text_lead=analysis.text_lead
    )


def _render_with_keywords(render: Callable[[Mapping[str, object]], str], keywords: Mapping[str, object]) -> str:
    """Renders with the user's keywords. If only they make the template fail, the error says so."""
    try:
        return render(keywords)
    except TemplateError as error:
        if not keywords:
            raise
        cause = error.__cause__ or error
    render({})
    names = checks.brief(", ".join(keywords))
    raise ArgumentError(f"The chat template fails only with chat_template_kwargs ({names}): {cause}. Check the values.")


def _render(
    analysis: TemplateAnalysis,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    formats: Sequence[CallFormat],
    variables: dict[str, object],
) -> str:
    """Renders a conversation with its tools, which the template lists itself if it can."""
    keyed = [_with_reasoning_key(analysis, each) for each in messages]

    def render(template_lists_tools: bool) -> str:
        rewritten, listed = with_tools(analysis, keyed, tools, formats, template_lists_tools)
        return _render_with_fallbacks(analysis, rewritten, listed, variables)

    try:
        return render(template_lists_tools=bool(formats) and analysis.lists_tools)
    except RunawayError:
        raise
    except TemplateError:  # many templates can list only simple schemas
        return render(template_lists_tools=False)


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

"""From what a user asks to what the engine needs, a prompt and a grammar, and to how the reply is read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmrun.chat import template_fallbacks
from llmrun.chat.grammar import constraint_for, without_calls
from llmrun.chat.messages import Message
from llmrun.chat.output_parser import Outline
from llmrun.chat.schemas import for_grammar, schema_of
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_calls.call_format import CallFormat, pieces
from llmrun.chat.tool_calls.definitions import Tool, ToolSet
from llmrun.config import checks
from llmrun.errors import ArgumentError, RunawayError, TemplateError
from llmrun.types.constraints import Constraint, ResponseFormat

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_MOST_GRAMMAR_LENGTH = 2**18


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: ToolSet = field(default_factory=ToolSet)
    answer: ResponseFormat | None = None
    reasoning: bool | str | None = None
    continues: bool = False  # its last message, which is the assistant's


@dataclass(frozen=True)
class PreparedPrompt:
    prompt: str | tuple[int, ...]
    outline: Outline
    constraint: Constraint | None


def response_format_of(schema: object, regex: object, grammar: object) -> ResponseFormat | None:
    answers = (
        [ResponseFormat("schema", json.dumps(for_grammar(schema_of("schema", schema), True)))]
        if schema is not None
        else []
    )
    answers += [ResponseFormat("regex", _source("regex", regex))] if regex is not None else []
    answers += [ResponseFormat("grammar", _source("grammar", grammar))] if grammar is not None else []
    if answers[1:]:
        raise ArgumentError(f"A reply can have one form, but {answers[0].kind} and {answers[1].kind} are both given.")
    return next(iter(answers), None)


def reasoning_of(value: object) -> bool | str | None:
    if value is None or isinstance(value, bool):
        return value
    return checks.one_of("The reasoning effort", value, ("none", *EFFORTS)) != "none" and str(value)


def build_completion_prompt(prompt: str | tuple[int, ...], answer: ResponseFormat | None) -> PreparedPrompt:
    outline = Outline(is_free=not answer)
    return PreparedPrompt(prompt, outline, constraint_for(outline, answer))


def build_chat_prompt(analysis: TemplateAnalysis, ask: ChatRequest) -> PreparedPrompt:
    tools, messages, start = ask.tools, list(ask.messages), ""
    if ask.continues:
        if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1] or not messages[:-1] or ask.answer:
            raise ArgumentError("Only an assistant's text after a question can be continued, and with no schema.")
        start = messages.pop()["content"]
    formats = _formats(analysis, ask)
    messages, wish = [_with_reasoning(analysis, each) for each in messages], False if start else ask.reasoning
    try:
        lists = bool(formats) and analysis.lists_tools
        prompt = _prompt(analysis, *_with_tools(analysis, messages, tools.shown, formats, lists), wish)
    except RunawayError:
        raise
    except TemplateError:  # many templates can list only simple schemas
        prompt = _prompt(analysis, *_with_tools(analysis, messages, tools.shown, formats, False), wish)
    reasoning = analysis.reasoning
    outline = Outline(
        reasoning=None if start or not reasoning or reasoning.is_closed_after(prompt) else reasoning,
        is_reasoning=bool(reasoning and reasoning.is_open_after(prompt)),
        text_lead="" if start else analysis.text_lead,
        noise=reasoning.noise if reasoning else (),
        formats=formats if tools.callable else (),
        tools=tools.callable,
        parallel=tools.parallel,
        is_free=not (ask.answer or tools.required),
    )
    prompt += analysis.text_lead + start if start else ""
    if tools.shown and not tools.callable and not ask.answer:
        return PreparedPrompt(prompt, outline, without_calls(formats))
    return PreparedPrompt(prompt, outline, constraint_for(outline, None if tools.required else ask.answer))


def _formats(analysis: TemplateAnalysis, ask: ChatRequest) -> tuple[CallFormat, ...]:
    if not (ask.tools.shown or any("tool_calls" in each for each in ask.messages)):
        return ()
    # A call that is bare JSON can't be told from an answer that is.
    if not analysis.formats or (ask.answer and ask.tools.callable and analysis.formats[0].lead.startswith("{")):
        return (template_fallbacks.PROMPTED,)
    return analysis.formats


def _with_tools(
    analysis: TemplateAnalysis,
    messages: list[Message],
    tools: Sequence[Tool],
    formats: Sequence[CallFormat],
    lists: bool,
) -> tuple[list[Message], Sequence[Tool]]:
    """And the tools for the template to list."""
    if not formats:
        return messages, ()
    if formats[0] is template_fallbacks.PROMPTED:
        messages, example = (
            template_fallbacks.with_calls_as_text(messages),
            template_fallbacks.as_text(template_fallbacks.EXAMPLE),
        )
    else:
        messages = template_fallbacks.with_one_call_at_a_time(messages) if formats[-1].separator is None else messages
        if lists:
            return messages, tools
        # Its last marker ends the turn.
        example = "".join(
            pieces(analysis.written({"content": "", "tool_calls": [template_fallbacks.EXAMPLE]}).rstrip())[:-1]
        )
    return template_fallbacks.with_tools_described(messages, tools, example) if tools else messages, ()


def _with_reasoning(analysis: TemplateAnalysis, message: Message) -> Message:
    if not (thought := message.get("reasoning_content")) or analysis.reasoning_key in (None, "reasoning_content"):
        return message
    if "tool_calls" in message:  # gpt-oss takes one or the other
        return message | {str(analysis.reasoning_key): f"{thought}\n{message['content']}".rstrip(), "content": ""}
    return message | {str(analysis.reasoning_key): thought}


def _prompt(
    analysis: TemplateAnalysis, messages: Sequence[Message], tools: Sequence[Tool], wish: bool | str | None
) -> str:
    reasoning = analysis.reasoning
    if wish and not reasoning:
        raise ArgumentError("This model does not support thinking: its template has no reasoning. Don't ask for any.")
    if wish is None or not reasoning:
        return _rendered(analysis, messages, tools, {})
    switches: dict[str, object] = dict.fromkeys(("enable_thinking", "thinking"), bool(wish))
    if isinstance(wish, str):
        nearest = "low" if wish == "minimal" else "high" if wish in EFFORTS[-2:] else wish
        is_known = any(f"{quote}{wish}{quote}" in analysis.template.source for quote in "'\"")
        switches |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), wish if is_known else nearest)
    prompt = _rendered(analysis, messages, tools, switches)
    if wish or reasoning.is_closed_after(prompt):
        return prompt
    # A template without a switch gets reasoning that is already over.
    if reasoning.is_open_after(prompt):
        return prompt + reasoning.close
    has_switch = "enable_thinking" in analysis.template.source
    return prompt if has_switch or not analysis.reasoning_key else prompt + reasoning.open + reasoning.close


def _rendered(
    analysis: TemplateAnalysis, messages: Sequence[Message], tools: Sequence[Tool], switches: dict[str, object]
) -> str:
    for each in template_fallbacks.ever_plainer(messages, analysis.drops_later_systems):
        try:
            return analysis.template.render(each, tools, **switches)
        except RunawayError:
            raise
        except TemplateError:
            continue
    return analysis.template.render(messages, tools, **switches)


def _source(name: str, value: object) -> str:
    if len(source := checks.text(name, value)) > _MOST_GRAMMAR_LENGTH:
        raise ArgumentError(f"{name} may have {_MOST_GRAMMAR_LENGTH:,} characters at most. Simplify it.")
    return source

"""Steers a model's reasoning through its prompt: by the template's variables, and by how the prompt ends."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from llmrun.chat.reasoning import ReasoningFormat
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.config.template_options import EFFORTS

# Templates differ in the names of their variables.
_SWITCHES = ("enable_thinking", "thinking")
_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
# How Cohere's and Inkling's, MiniMax M3's, Muse Spark's and Seed-OSS's are told not to reason.
_OTHER_OFF_SWITCHES = {
    "reasoning_effort": "none",
    "thinking_mode": "disabled",
    "disable_reasoning": True,
    "thinking_budget": 0,
}
_COMMON_EFFORTS = ("low", "medium", "high")
_SWITCH_HAS_DEFAULT = re.compile(r"enable_thinking\s*(is\s+(not\s+)?(un)?defined|\|\s*default)")

# Sentinels, which no template prints by itself.
_THOUGHT = "zqThought"
_ANSWER = "zqAnswer"


class _Layout(NamedTuple):
    """Holds what a template puts around the markers of reasoning, which is mostly white space."""

    before_open: str = ""
    after_open: str = ""
    before_close: str = ""
    after_close: str = ""


def template_variables(
    analysis: TemplateAnalysis, effort: bool | str | None, keywords: Mapping[str, object]
) -> dict[str, object]:
    """Returns the variables that ask a template for that effort, and the user's keywords, which win over them."""
    variables = dict(_effort_variables(analysis, effort))
    preserves = keywords.get("preserve_reasoning")
    if isinstance(preserves, bool):  # llama-server's one name for whether earlier turns keep their reasoning
        variables["preserve_thinking"] = preserves
        variables |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not preserves)
    return variables | dict(keywords)


def without_reasoning(analysis: TemplateAnalysis, prompt: str) -> str:
    """Returns a prompt that was rendered with reasoning off. If the template has no switch, it gets empty reasoning."""
    reasoning = analysis.reasoning
    if not reasoning or (_has_switch(analysis) and not reasoning.is_open_after(prompt)):
        return prompt
    finished = with_finished_reasoning(analysis, prompt, "")
    return prompt + finished.removeprefix(prompt).rstrip(" ")  # a space belongs to the token after it


def with_begun_reasoning(analysis: TemplateAnalysis, reasoning: ReasoningFormat, prompt: str, thought: str) -> str:
    """Returns the prompt with that start of the reply's reasoning."""
    if reasoning.is_open_after(prompt):
        return prompt + thought
    layout = _layout(analysis, reasoning)
    return prompt.removesuffix(layout.before_open) + layout.before_open + reasoning.open + layout.after_open + thought


def with_finished_reasoning(analysis: TemplateAnalysis, prompt: str, thought: str) -> str:
    """Returns the prompt with that as all of the reply's reasoning, so that the answer comes next."""
    reasoning = analysis.reasoning and analysis.reasoning.for_prompt(prompt)
    if not reasoning or reasoning.is_closed_after(prompt):
        return prompt
    if not (thought or analysis.reasoning_key or reasoning.is_open_after(prompt)):
        return prompt  # the template never prints reasoning, so an answer needs none before it
    layout = _layout(analysis, reasoning)
    begun = with_begun_reasoning(analysis, reasoning, prompt, thought)
    return begun + layout.before_close + reasoning.close + layout.after_close


def with_begun_answer(analysis: TemplateAnalysis, prompt: str, answer: str) -> str:
    """Returns the prompt with that start of the answer, after the marker that the model writes before one."""
    lead = analysis.text_lead
    if not lead:
        return prompt + answer
    space = re.search(rf"{re.escape(lead)}(\s*){_ANSWER}", analysis.template.try_out({"content": _ANSWER}))
    first_marker = lead[: lead.find(">") + 1] if lead.startswith("<") else ""  # in Inkling, it ends the reasoning too
    return prompt.removesuffix(lead).removesuffix(first_marker) + lead + (space[1] if space else "") + answer


@functools.lru_cache
def _effort_variables(analysis: TemplateAnalysis, effort: bool | str | None) -> Mapping[str, object]:
    source = analysis.template.source
    if effort is None:
        # llama.cpp has added a switch to some templates, such as QwQ's, that counts on llama-server to set it.
        is_opt_out = "not enable_thinking" in source and not _SWITCH_HAS_DEFAULT.search(source)
        return {"enable_thinking": True} if is_opt_out else {}
    switches: dict[str, object] = dict.fromkeys(_SWITCHES, bool(effort))
    if effort is False:
        others = _OTHER_OFF_SWITCHES.items()
        return switches | {name: value for name, value in others if _knows(analysis, name, value)}
    if effort is True:
        return _effort_variables(analysis, "medium") if _needs_an_effort(analysis) else switches
    levels = [each for each in _by_nearness(effort) if each in _COMMON_EFFORTS or _quotes(source, each)]
    choices = [switches | dict.fromkeys(_EFFORT_NAMES, level) for level in levels]
    return next((each for each in choices if analysis.template.try_out(**each)), choices[0])


def _by_nearness(effort: str) -> list[str]:
    """Returns all efforts, the nearest first. Of two that are as near, the higher comes first."""
    wanted = EFFORTS.index(effort)
    return [EFFORTS[at] for at in sorted(range(len(EFFORTS)), key=lambda at: (abs(at - wanted), -at))]


def _needs_an_effort(analysis: TemplateAnalysis) -> bool:
    """Returns whether the template leaves reasoning off until it is given an effort, as Hunyuan's does."""
    switches = dict.fromkeys(_SWITCHES, True)
    prompt = analysis.template.try_out(**switches)
    if _knows(analysis, "reasoning_effort", "none"):
        return prompt == analysis.template.try_out(**switches, reasoning_effort="none")
    return bool(analysis.reasoning and analysis.reasoning.is_closed_after(prompt))


def _knows(analysis: TemplateAnalysis, name: str, value: object) -> bool:
    """Returns whether the template has that variable, and takes that value for it."""
    source = analysis.template.source
    is_named = name in source and (not isinstance(value, str) or _quotes(source, value))
    return is_named and bool(analysis.template.try_out(**{name: value}))


def _quotes(source: str, text: str) -> bool:
    return f"'{text}'" in source or f'"{text}"' in source


@functools.lru_cache
def _has_switch(analysis: TemplateAnalysis) -> bool:
    """Returns whether the template's own prompt depends on reasoning being on or off."""
    on, off = (analysis.template.try_out(**_effort_variables(analysis, each)) for each in (True, False))
    return on != off


@functools.lru_cache
def _layout(analysis: TemplateAnalysis, reasoning: ReasoningFormat) -> _Layout:
    """Learns the layout from how the template prints a reply with reasoning, or from its source if it prints none."""
    reply = {"content": _ANSWER, analysis.reasoning_key or "reasoning_content": _THOUGHT}
    variables = _effort_variables(analysis, True)
    printed = analysis.template.try_out(reply, **variables)
    generation_prompt = analysis.template.try_out(**variables)
    if not reasoning.is_open_after(generation_prompt):
        printed = printed.removeprefix(generation_prompt.rstrip())
    opening = rf"(^<[^<>]*>|\s*){re.escape(reasoning.open)}(\s*)"  # Inkling 2 begins its own message, with a marker
    closing = rf"(\s*){re.escape(reasoning.close)}(\s*)"
    found = re.search(opening + _THOUGHT + closing, printed)
    if found:
        return _Layout(*found.groups())
    return _Layout(after_open="\n" if reasoning.open + r"\n" in analysis.template.source else "")

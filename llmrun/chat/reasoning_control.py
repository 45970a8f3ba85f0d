"""Steers a model's reasoning through its prompt: by the template's variables, and by how the prompt ends."""

import contextlib
import functools
import re
from typing import NamedTuple

from llmrun.chat.reasoning import ReasoningFormat
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.errors import TemplateError

# Sentinels, which no template prints by itself.
_THOUGHT = "zqThought"
_ANSWER = "zqAnswer"

_SWITCH_HAS_DEFAULT = re.compile(r"enable_thinking\s*(is\s+(not\s+)?(un)?defined|\|\s*default)")


class _Layout(NamedTuple):
    """Holds the white space that a template puts around the markers of reasoning."""

    after_open: str = ""
    before_close: str = ""
    after_close: str = ""


def reasoning_variables(analysis: TemplateAnalysis, effort: bool | str | None) -> dict[str, object]:
    """Returns the variables that ask a template for that effort. Templates differ in their names."""
    source = analysis.template.source
    if effort is None:
        # llama.cpp has added a switch to some templates, such as QwQ's, that counts on llama-server to set it.
        is_opt_out = "not enable_thinking" in source and not _SWITCH_HAS_DEFAULT.search(source)
        return {"enable_thinking": True} if is_opt_out else {}
    variables: dict[str, object] = dict.fromkeys(("enable_thinking", "thinking"), bool(effort))
    if isinstance(effort, str):
        variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), _nearest_effort(effort, source))
    return variables


def without_reasoning(analysis: TemplateAnalysis, prompt: str) -> str:
    """Returns a prompt that was rendered with reasoning off. If the template has no switch, it gets empty reasoning."""
    reasoning = analysis.reasoning
    if reasoning and "enable_thinking" in analysis.template.source and not reasoning.is_open_after(prompt):
        return prompt
    return with_finished_reasoning(analysis, prompt, "")


def with_begun_reasoning(analysis: TemplateAnalysis, reasoning: ReasoningFormat, prompt: str, thought: str) -> str:
    """Returns the prompt with that start of the reply's reasoning."""
    if reasoning.is_open_after(prompt):
        return prompt + thought
    return prompt + reasoning.open + _layout(analysis, reasoning).after_open + thought


def with_finished_reasoning(analysis: TemplateAnalysis, prompt: str, thought: str) -> str:
    """Returns the prompt with that as all of the reply's reasoning, so that the answer comes next."""
    reasoning = analysis.reasoning
    if not reasoning or reasoning.is_closed_after(prompt):
        return prompt
    if not (thought or analysis.reasoning_key or reasoning.is_open_after(prompt)):
        return prompt  # the template never prints reasoning, so an answer needs none before it
    layout = _layout(analysis, reasoning)
    begun = with_begun_reasoning(analysis, reasoning, prompt, thought)
    return begun + layout.before_close + reasoning.close + layout.after_close


def _nearest_effort(effort: str, template_source: str) -> str:
    """Returns the effort if the template names it, and otherwise the nearest of low, medium and high."""
    if f"'{effort}'" in template_source or f'"{effort}"' in template_source:
        return effort
    return {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)


@functools.lru_cache
def _layout(analysis: TemplateAnalysis, reasoning: ReasoningFormat) -> _Layout:
    """Learns the layout from how the template prints a reply with reasoning. There is no space if it prints none."""
    reply = {"role": "assistant", "content": _ANSWER, analysis.reasoning_key or "reasoning_content": _THOUGHT}
    variables = reasoning_variables(analysis, True) | {"add_generation_prompt": False}
    pattern = rf"{re.escape(reasoning.open)}(\s*){_THOUGHT}(\s*){re.escape(reasoning.close)}(\s*)"
    with contextlib.suppress(TemplateError):
        printed = analysis.template.render([{"role": "user", "content": "Hi"}, reply], (), **variables)
        if found := re.search(pattern, printed):
            return _Layout(*found.groups())
    return _Layout()

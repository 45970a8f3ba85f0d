"""Lists the ways in which llmrun's prompts are meant to differ from llama-server's, each with its reason.

A difference excuses no more than itself: it says how to take it out of the comparison, and the rest must be equal.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from llmrun.chat.chat_request import chat_request_of
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.chat.tool_prompt import call_formats, with_tools
from prompt_comparison.chats import CALLS, Body


@dataclass(frozen=True)
class Comparison:
    """Holds what each side is asked with one template, and what may still be left between their prompts."""

    template: str  # its file's stem
    analysis: TemplateAnalysis
    for_llmrun: Body
    for_llama_server: Body
    added_end: str = ""  # a pattern for what llmrun's prompt has after llama-server's
    is_refused: bool = False  # by llama-server alone

    @property
    def thinking(self) -> bool | None:
        """Returns what the chat says of reasoning."""
        said: bool | None = self.for_llmrun["chat_template_kwargs"].get("enable_thinking")
        return said

    def holds(self, llmruns: str | None, llama_servers: str | None) -> bool:
        """Returns whether these prompts are as expected. None is a refusal."""
        if self.is_refused:
            return llmruns is not None and llama_servers is None
        if llmruns is None or llama_servers is None:
            return False
        return llmruns.startswith(llama_servers) and bool(re.fullmatch(self.added_end, llmruns[len(llama_servers) :]))

    def with_fields(self, **fields: object) -> "Comparison":
        """Returns the comparison with these fields of llama-server's request replaced."""
        return replace(self, for_llama_server=self.for_llama_server | fields)

    def with_keywords(self, **keywords: object) -> "Comparison":
        """Returns the comparison with llama-server given these template keywords too."""
        return self.with_fields(chat_template_kwargs=self.for_llama_server["chat_template_kwargs"] | keywords)


class Difference(NamedTuple):
    """Describes one kind of deliberate difference."""

    name: str
    reason: str
    undo: Callable[[Comparison], Comparison]
    templates: str  # a part of the name of each that has it, with spaces between
    # Such a difference is undone with llmrun's own code, or not at all. So it counts only where llama-server's prompt
    # lacks a part of the chat, and llmrun's has them all.
    mends_a_loss: bool = False


def _leave_switch_unset(comparison: Comparison) -> Comparison:
    return comparison.with_keywords(enable_thinking=None) if comparison.thinking is None else comparison


# By template and by whether reasoning is on.
_OWN_SWITCHES: dict[tuple[str, bool | None], Body] = {
    ("ByteDance-Seed-OSS", False): {"thinking_budget": 0},
    ("Cohere2MoE", False): {"reasoning_effort": "none"},
    ("Kimi-K3", False): {"thinking": False},
    ("MiniMax-M3", False): {"thinking_mode": "disabled"},
    ("ibm-granite-granite-3.3-2B-Instruct", True): {"thinking": True},
    ("muse-spark", False): {"disable_reasoning": True},
    ("tencent-Hy3", True): {"reasoning_effort": "high"},
    ("thinkingmachines-Inkling", False): {"reasoning_effort": "none"},
    ("thinkingmachines-Inkling-2-Small", False): {"reasoning_effort": "none"},
}


def _set_own_switch(comparison: Comparison) -> Comparison:
    return comparison.with_keywords(**_OWN_SWITCHES.get((comparison.template, comparison.thinking), {}))


def _allow_empty_reasoning(comparison: Comparison) -> Comparison:
    reasoning = comparison.analysis.reasoning
    if comparison.thinking is not False or not reasoning:
        return comparison
    return replace(comparison, added_end=rf"\s*({re.escape(reasoning.open)})?\s*{re.escape(reasoning.close)}\s*")


def _rewrite_tool_round(comparison: Comparison) -> Comparison:
    """Gives llama-server the messages and tools that llmrun gives the template."""
    analysis = comparison.analysis
    body = comparison.for_llmrun
    request = chat_request_of(body["messages"], None, body)
    formats = call_formats(analysis, request)
    messages, tools = with_tools(analysis, list(request.messages), request.tools.shown, formats, analysis.lists_tools)
    return comparison.with_fields(messages=messages, tools=body["tools"] if tools else [])


def _give_functions(comparison: Comparison) -> Comparison:
    functions = [each["function"] for each in comparison.for_llmrun.get("tools", ())]
    return comparison.with_keywords(functions=json.dumps(functions, indent=4, ensure_ascii=False))


def _rewrite_ids(comparison: Comparison) -> Comparison:
    text = json.dumps(comparison.for_llama_server["messages"])
    for number, call in enumerate(CALLS):
        if "Kimi" in comparison.template:
            text = text.replace(call["id"], f"functions.{call['function']['name']}:{number}")
        else:
            text = text.replace(call["id"], hashlib.sha256(call["id"].encode()).hexdigest()[:9])
    return comparison.with_fields(messages=json.loads(text))


def _without_list_arguments(message: Body) -> Body:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        kept = {name: value for name, value in arguments.items() if not isinstance(value, list)}
        calls.append(call | {"function": call["function"] | {"arguments": json.dumps(kept)}})
    return message | {"tool_calls": calls} if calls else message


def _add_blank_line(comparison: Comparison) -> Comparison:
    first, *rest = comparison.for_llama_server["messages"]
    if first["role"] != "system":
        return comparison
    return comparison.with_fields(messages=[first | {"content": first["content"] + "\n"}, *rest])


def _change_messages(change: Callable[[Body], Body], comparison: Comparison) -> Comparison:
    """Changes each message for both sides."""
    messages = [change(each) for each in comparison.for_llmrun["messages"]]
    return replace(comparison.with_fields(messages=messages), for_llmrun=comparison.for_llmrun | {"messages": messages})


# They are undone in this order.
DIFFERENCES = (
    Difference(
        "reasoning by default",
        "Where a request says nothing, llama-server turns reasoning on. llmrun keeps the template's default.",
        _leave_switch_unset,
        "Bielik Reka DeepSeek-V3 DeepSeek-V4 gemma-4-31B rwkv MiniCPM5 Laguna-XS",
    ),
    Difference(
        "earlier reasoning",
        "llama-server makes a template keep the reasoning of earlier turns. llmrun keeps the template's default.",
        lambda comparison: comparison.with_keywords(preserve_reasoning=None),
        "GLM-4.7 LFM2.5-8B LFM3 Nemotron-3 DeepSeek-V4 Laguna-S",
    ),
    Difference(
        "another switch",
        "The template's switch isn't enable_thinking, so llama-server's request has no effect. llmrun sets it.",
        _set_own_switch,
        "Seed-OSS Cohere2MoE Kimi-K3 MiniMax-M3 granite-3.3 muse-spark Hy3 Inkling",
    ),
    Difference(
        "no switch",
        "The template can't turn reasoning off, so llmrun ends the prompt with empty reasoning.",
        _allow_empty_reasoning,
        "Apriel-1.6 K2-Horizon K2-Thinking LFM2.5-8B LFM2.5-VL MiniMax-M2 Nano-v2 StepFun Distill-Llama "
        "llama-cpp-deepseek-r1 llm-jp Ministral muse-glimmer gpt-oss Solar",
    ),
    Difference(
        "tools in the system prompt",
        "The template doesn't print the tools or the calls. llmrun writes them into the messages.",
        _rewrite_tool_round,
        "SmolLM3 LFM2-8B LFM2.5-Instruct ASR R1-Distill DeepSeek-V3.1 gemma-2 translategemma granite-3.3 rwkv Phi-3.5",
        mends_a_loss=True,
    ),
    Difference(
        "one call at a time",
        "The template refuses parallel calls, or prints only the first. llmrun gives each a turn of its own.",
        _rewrite_tool_round,
        "GigaChat meta-llama gpt-oss",
        mends_a_loss=True,
    ),
    Difference(
        "tools as functions",
        "The template reads its tools from the variable `functions`, which llama-server leaves empty.",
        _give_functions,
        "firefunction",
        mends_a_loss=True,
    ),
    Difference(
        "call ids",
        "Mistral's templates refuse ids that aren't nine characters, and Kimi K2 was trained on functions.NAME:N.",
        _rewrite_ids,
        "Mistral-Small Mistral-Nemo moonshotai",
    ),
    Difference(
        "no system role",
        "The system prompt joins the first message after a blank line, as in Gemma 3's template, not a line break.",
        _add_blank_line,
        "gemma-2 translategemma",
    ),
    Difference(
        "lost text",
        "Given a message with reasoning, llama-server loses the reasoning (Solar) or the answer (Devstral).",
        partial(_change_messages, lambda message: message | {"reasoning_content": ""}),
        "Solar Devstral",
        mends_a_loss=True,
    ),
    Difference(
        "lists",
        "llama-server runs the items of a list argument together. llmrun prints it as Python does, like transformers.",
        partial(_change_messages, _without_list_arguments),
        "MiniCPM5",
    ),
    Difference(
        "llama-server fails",
        "llama-server can't render the template with tools.",
        lambda comparison: replace(comparison, is_refused="tools" in comparison.for_llmrun),
        "command-r-plus",
        mends_a_loss=True,
    ),
)

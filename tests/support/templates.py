"""Builds small chat templates in the manner of each family of models. CALLS holds the part that prints a call."""

import functools

import pytest

from llmrun.chat.tool_calls.calls_as_text import calls_as_text
from llmrun.chat.tool_calls.definitions import tool_set_of
from llmrun.toolchain.steps import toolchain_folder
from tests.support.grammars import analysis_of

_SOURCES = toolchain_folder()  # before the tests get a home of their own

_FRAME = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}REPLY{% else %}{{ m.content }}{% endif %}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\nSTART{% endif %}"
)
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_EACH = "{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_PAIRS = "{% for k, v in f.arguments.items() %}"
_QUOTED = (
    "{% macro q(v) %}{% if v is string %}<|'|>{{ v }}<|'|>{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}"
    "{{ k }}:{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}"
    "{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

CALLS = {
    "json": '<call>{{ "\\n" }}{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</call>',
    "named": "[CALL]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
    "numbered": "<|call|>{{ f.name }}:{{ loop.index0 }}<|args|>{{ f.arguments | tojson }}<|/call|>",
    "xml": "<call><fn={{ f.name }}>" + _PAIRS + "<arg={{ k }}>\n" + _VALUE + "\n</arg>{% endfor %}</fn></call>",
    "keys": "<call>{{ f.name }}" + _PAIRS + "<key>{{ k }}</key><value>" + _VALUE + "</value>{% endfor %}</call>",
    "typed": '<call><fn name="{{ f.name }}">'
    + _PAIRS
    + '<arg name="{{ k }}" text="{{ v is string }}">'
    + _VALUE
    + "</arg>{% endfor %}</fn></call>",
    "quoted": "<|call>{{ f.name }}{{ q(f.arguments) }}<call|>",
    "bare": '{% if loop.first %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endif %}',
}


def llama_cpp_source():
    """Returns the folder that compiling leaves in the cache, or skips the test."""
    return max(_SOURCES.glob("*/vendor/llama.cpp"), default=None) or pytest.skip("llama.cpp's source is not here")


def source(call="json", start=""):
    return _QUOTED + _FRAME.replace("REPLY", _THOUGHT + _EACH.replace("CALL", CALLS[call])).replace("START", start)


def analysis(call="json", start=""):
    return analysis_of(source(call, start))


@functools.cache
def real_analyses():
    """Returns the analysis of each template in llama.cpp's source, by name. It skips the test if that isn't there."""
    if not (paths := sorted(_SOURCES.glob("*/vendor/llama.cpp/models/templates/*.jinja"))):
        pytest.skip("llama.cpp's source is not in the cache")
    return {path.stem: analysis_of(path.read_text(encoding="utf-8")) for path in paths}


def printed_calls(analysis, made):
    """Returns what a model writes for these pairs of a tool and its arguments, and as many calls as that holds."""
    format = analysis.printed_format
    calls = [(tool["name"], arguments) for tool, arguments in made][: 1 if format.separator is None else None]
    tool_calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    reply = {"content": "", "tool_calls": tool_calls}
    shown = tool_set_of([tool for tool, _ in made], None, None).shown
    # Some templates can't list every schema, and then print the calls beside other tools.
    written = (analysis.written(reply, shown) or analysis.written(reply)) if analysis.prints_calls else ""
    if format.turn_end and format.lead.startswith(format.turn_end):  # GigaChat's end token, which is never text
        written = written.removesuffix(format.turn_end)
    return written.rstrip() or calls_as_text(tool_calls, format), calls

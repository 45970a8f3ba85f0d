"""Whatever a real template prints for a valid call is allowed, and is read back equal."""

import os

import jsonschema
import pytest

from tests.support.grammars import allows, prepare, read
from tests.support.random_tools import RandomTools
from tests.support.templates import printed_calls, real_analyses

pytestmark = pytest.mark.slow

ROUNDS = max(4, int(os.environ.get("LLMRUN_TEST_EXAMPLES", "0")) // 10)

# These templates neither print calls nor name a format, so their tools are described in the prompt.
WITHOUT_A_FORMAT = {
    "HuggingFaceTB-SmolLM3-3B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",  # it leaves a lone call unfinished
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
    # These are for speech, music and translation.
    "MiniMaxAI-MiniMax-Music3-tts",
    "Qwen3-ASR",
    "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
# These put a string between quotes without escaping it, so what they print for these characters means something else.
UNESCAPED = {"LFM2.5-8B-A1B": "'\\", "LFM2.5-VL": '"\\'}


def test_every_template_with_a_format_gets_its_own():
    analyses = real_analyses()
    assert {name for name, each in analyses.items() if not each.formats} == WITHOUT_A_FORMAT
    assert len(analyses) == 82  # as the docs say


def is_lost_in_tags(value):
    """Returns whether MiniMax M3's tags lose something. They drop nulls, and all that is empty looks alike."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value in (None, "", [], {}) or any(map(is_lost_in_tags, children))


def test_random_calls_in_every_template():
    failures = []
    for name, analysis in real_analyses().items():
        for round in range(ROUNDS if analysis.formats else 0):
            maker = RandomTools(f"{name} {round}", UNESCAPED.get(name, ""))
            made = [maker.call(each) for each in ("get", "get_all")]
            while name == "MiniMax-M3" and any(is_lost_in_tags(arguments) for _, arguments in made):
                made = [maker.call(each) for each in ("get", "get_all")]
            for tool, arguments in made:
                jsonschema.validate(arguments, tool["parameters"], jsonschema.Draft202012Validator)
            tools = [tool for tool, _ in made]
            prepared = prepare(analysis, tools=tools, tool_choice=("auto", "required")[round % 2])
            text, calls = printed_calls(analysis, made)
            text = prepared.outline.reasoning.close + text if prepared.outline.is_reasoning else text
            if not allows(prepared, text):
                failures.append((name, "is forbidden", text, tools))
            elif repr(sorted_keys(got := read(prepared, text, 1 + round % 5))) != repr(sorted_keys(("", "", calls))):
                failures.append((name, "is misread", text, got, calls))
    assert not failures


def sorted_keys(value):
    """Returns the value in a form whose repr tells True from 1, and ignores the order of keys."""
    if isinstance(value, dict):
        return {key: sorted_keys(value[key]) for key in sorted(value)}
    return [sorted_keys(each) for each in value] if isinstance(value, list | tuple) else value

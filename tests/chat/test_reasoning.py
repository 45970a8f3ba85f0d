import pytest

from llmrun import ArgumentError
from llmrun.chat.images.markers import IMAGE_PLACEHOLDER
from llmrun.chat.messages import normalise
from tests.support import templates
from tests.support.grammars import allows, analysis_of, prepare, read

CHANNELS = analysis_of(
    "Effort: {{ reasoning_effort }} {{ tools }}{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("", "<think>\na <b\n</think>\n\nc\n", ("a <b", "c\n")),
        ("", " a <think>b</think>", ("", " a <think>b</think>")),
        ("", "<thin", ("", "<thin")),
        ("<think>\n", "a</think>b</think>", ("a", "b</think>")),
        ("<think>\n", "cut o", ("cut o", "")),
    ],
)
@pytest.mark.parametrize("step", [1, 100])
def test_reasoning_is_split_from_the_text(start, text, expected, step):
    assert read(prepare(templates.analysis(start=start)), text, step) == (*expected, [])


def test_a_schema_holds_only_after_the_reasoning():
    texts = ("true", "<think>Maybe.</think>\ntrue", "Maybe.</think>true", "<think>Maybe.</think>maybe")
    for start, expected in (("", [True, True, False, False]), ("<think>", [False, True, True, False])):
        prepared = prepare(templates.analysis(start=start), schema={"type": "boolean"})
        assert [allows(prepared, each) for each in texts] == expected


def test_switching_it_off_and_setting_an_effort():
    switched = templates.analysis(start="{{ '<think>' if enable_thinking else '<think></think>' }}")
    assert [prepare(switched, reasoning=each).outline.is_reasoning for each in (True, "low", False)] == [1, 1, 0]
    assert prepare(templates.analysis(start="<think>"), reasoning="none").prompt.endswith("<think></think>")
    assert prepare(CHANNELS, reasoning="xhigh").prompt.startswith("Effort: high")
    with pytest.raises(ArgumentError, match="does not support thinking"):
        prepare(analysis_of("{{ messages }}"), reasoning=True)


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        ("<|channel|>final<|message|>Hi", "Hi", 0),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "", 1),
        (
            "<|channel|>commentary<|message|>Hi<|end|><|start|>assistant"
            " to=functions.f<|channel|>commentary<|message|>{}",
            "Hi",
            1,
        ),
    ],
)
def test_channels(text, said, calls):
    prepared = prepare(CHANNELS, tools=[{"name": "f"}])
    assert allows(prepared, THOUGHT + text) and read(prepared, THOUGHT + text) == ("Hm", said, [("f", {})] * calls)


def test_an_old_image_is_marked_and_a_new_one_refused():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert normalise([picture, {"role": "user", "content": "And?"}])[0]["content"] == IMAGE_PLACEHOLDER
    with pytest.raises(ArgumentError, match="no vision"):
        normalise([picture])

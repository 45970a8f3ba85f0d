import pytest

from llmrun import ArgumentError
from llmrun.chat.chat_request import chat_request_of
from llmrun.chat.prompt_builder import build_chat_prompt
from llmrun.config.template_options import template_options_of
from tests.support.grammars import allows, analysis_of, prepare, read

PLAIN = analysis_of(
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
# In Qwen3.5's manner.
THINKER = analysis_of(
    "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]<think>\n"
    "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)
ECHO = analysis_of("{# </think> enable_thinking #}{{ enable_thinking }},{{ reasoning_effort }},{{ a }},{{ b }}")
HI = {"role": "user", "content": "Hi"}


def echo(options, defaults=None):
    request = chat_request_of("Hi", None, options)
    return build_chat_prompt(ECHO, request, template_options_of(defaults or {})).prompt


def keywords(**given):
    return {"chat_template_kwargs": given}


def test_any_keyword_reaches_the_template_and_is_not_changed_by_it():
    template = analysis_of("{{ preserve_thinking }} {{ seen.append(1) or seen }} {{ bos_token }}")
    given = {"preserve_thinking": True, "seen": [], "bos_token": "B", "self": 1, "not a name": 2}
    request = chat_request_of("Hi", None, {"chat_template_kwargs": given})
    assert [build_chat_prompt(template, request).prompt for _ in range(2)] == ["True [1] B"] * 2


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (keywords(messages=[]), "can't set messages"),
        (keywords(raise_exception=1), "can't set raise_exception"),
        (keywords(enable_thinking="false"), "enable_thinking must be true or false"),
        (keywords(a=print), "only what JSON can"),
        (keywords(a="\ud83d"), "lone surrogate"),
        ({"chat_template_kwargs": "{}"}, "must map"),
        ({"reasoning_budget": -2}, "-1 or more"),
        ({"add_generation_prompt": "no"}, "true or false"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "Pick one"),
        ({"continue_final_message": True}, "Only an assistant's message"),
    ],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises(ArgumentError, match=problem):
        prepare(PLAIN, **options)


@pytest.mark.parametrize(
    ("options", "defaults", "expected"),
    [
        (keywords(enable_thinking=None), {}, ",,,"),
        (keywords(thinking=True), {}, "True,,,"),
        (keywords(reasoning_effort="xhigh"), {}, "True,high,,"),
        (keywords(reasoning_effort=0.5), {}, ",0.5,,"),
        (keywords(reasoning_effort="low") | {"reasoning": "high"}, {}, "True,high,,"),
        (keywords(enable_thinking=False) | {"reasoning": "high"}, {}, "False,,,"),
        (keywords(enable_thinking=True) | {"reasoning": False}, {}, "False,,,"),
        ({}, {"reasoning": "off"}, "False,,,"),
        ({}, {"reasoning_budget": 0}, "False,,,"),
        ({"reasoning_budget": -1}, {"reasoning_budget": 0}, ",,,"),
        (keywords(enable_thinking=True), {"reasoning": "off"}, "True,,,"),
        (keywords(enable_thinking=True), {"reasoning": "low"}, "True,low,,"),
        ({"reasoning": True}, keywords(enable_thinking=False), "True,,,"),
        ({"reasoning": "low"}, keywords(reasoning_effort=0.5), "True,low,,"),
        (keywords(a=1), keywords(a=2, b=3), ",,1,3"),
    ],
)
def test_reasoning_keywords_and_defaults_combine(options, defaults, expected):
    assert echo(options, defaults) == expected


def test_a_model_that_cannot_reason_takes_keywords_and_defaults_that_ask_for_it():
    request = chat_request_of("Hi", None, keywords(enable_thinking=True, reasoning_effort="high"))
    defaults = template_options_of({"reasoning": "on", "reasoning_budget": 5})
    assert build_chat_prompt(PLAIN, request, defaults).prompt == "[user]Hi[assistant]"


@pytest.mark.parametrize(
    ("switch", "is_open"),
    [
        ("<think>{% if not enable_thinking %}</think>{% endif %}", True),  # as llama.cpp has QwQ's and R1-Distill's
        ("<think>{% if not enable_thinking | default(false) %}</think>{% endif %}", False),  # Gemma 4
        ("{{ '<think>' if enable_thinking else '<think></think>' }}", False),
    ],
)
def test_reasoning_is_left_open_unless_the_template_defaults_to_off(switch, is_open):
    assert prepare(analysis_of(switch)).outline.is_reasoning == is_open


def test_a_model_that_can_reason_again_after_its_prompt_has_no_budget_when_off():
    channels = analysis_of("{# <|channel|>analysis #}<|start|>assistant")
    assert prepare(channels, reasoning=False, reasoning_budget=9).reasoning_budget == 0
    assert prepare(channels, reasoning_budget=9).reasoning_budget == 9
    assert prepare(channels, reasoning_budget=-1).reasoning_budget is None


def test_without_a_generation_prompt_nothing_follows_the_last_message():
    assert prepare(PLAIN, [HI], add_generation_prompt=False).prompt == "[user]Hi"
    assert prepare(THINKER, [HI], add_generation_prompt=False, reasoning=False).prompt == "[user]Hi"


@pytest.mark.parametrize(
    ("final", "options", "end", "goes_on_reasoning"),
    [
        ({"content": "1, 2,"}, {}, "<think>\n\n</think>\n\n1, 2,", False),
        ({"content": "1, 2,"}, {"add_generation_prompt": False}, "<think>\n\n</think>\n\n1, 2,", False),
        ({"content": ""}, {}, "<think>\n", True),
        ({"content": "", "reasoning_content": "Hm"}, {}, "<think>\nHm", True),
        ({"content": "So", "reasoning_content": "Hm"}, {}, "<think>\nHm\n</think>\n\nSo", False),
        ({"content": "So", "reasoning_content": "Hm"}, {"reasoning": False}, "<think>\n\n</think>\n\nSo", False),
        ({"content": "<think>\nHm"}, {}, "<think>\nHm", True),
        ({"content": "<think>Hm</think>"}, {}, "<think>\nHm\n</think>\n\n", False),
    ],
)
def test_a_final_message_is_continued_where_it_ends(final, options, end, goes_on_reasoning):
    prepared = prepare(THINKER, [HI, {"role": "assistant", **final}], continue_final_message=True, **options)
    assert prepared.prompt == "[user]Hi[assistant]" + end
    assert read(prepared, "a</think>b") == (("a", "b", []) if goes_on_reasoning else ("", "a</think>b", []))


def test_continued_reasoning_keeps_the_space_that_it_starts_with():
    prepared = prepare(THINKER, [HI, {"role": "assistant", "reasoning_content": "One,"}], continue_final_message=True)
    assert read(prepared, " two</think>b") == (" two", "b", [])


def test_a_schema_can_follow_continued_reasoning_but_not_a_begun_answer():
    options = {"continue_final_message": True, "schema": {"type": "boolean"}}
    prepared = prepare(THINKER, [HI, {"role": "assistant", "reasoning_content": "Hm"}], **options)
    assert allows(prepared, ", well.</think>true")
    assert not allows(prepared, ", well.</think>maybe")
    with pytest.raises(ArgumentError, match="no schema"):
        prepare(THINKER, [HI, {"role": "assistant", "content": "tr"}], **options)


@pytest.mark.parametrize(
    ("source", "value"),
    [("{{ 'Today is ' + a | default('now') }}", 5), ("{{ ' ' * a | default(1) }}", 10**9)],
    ids=["a wrong type", "a runaway"],
)
def test_a_keyword_that_breaks_the_template_is_blamed_and_spoils_no_later_request(source, value):
    analysis = analysis_of(source)
    with pytest.raises(ArgumentError, match=r"only with chat_template_kwargs \('a'\)") as refused:
        prepare(analysis, **keywords(a=value))
    assert "--chat-template-file" not in str(refused.value)
    assert prepare(analysis).prompt in ("Today is now", " ")


def test_a_broken_template_is_not_blamed_on_the_keywords():
    with pytest.raises(ArgumentError, match=r"is broken.*--chat-template-file"):
        prepare(analysis_of("{{ 1 + 'a' }}"), **keywords(a=1))


def test_an_answer_is_continued_with_reasoning_on_though_the_model_has_none():
    plain = analysis_of("{% for m in messages %}{{ m.content }}|{% endfor %}")
    messages = [HI, {"role": "assistant", "content": "One,"}]
    assert prepare(plain, messages, continue_final_message=True, reasoning=True).prompt == f"{HI['content']}|One,"

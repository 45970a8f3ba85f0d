"""Each test is a kind of difference from llama-server's prompts that scripts/templates has shown."""

import datetime
import json
import re

import pytest

from llmrun import ArgumentError
from llmrun.chat.messages import normalise
from llmrun.chat.tool_calls.definitions import tool_set_of
from tests.support import templates
from tests.support.grammars import analysis_of, prepare

HI = {"role": "user", "content": "Hi"}
TOOLS = [{"name": "f"}, {"name": "g"}]


def calling(*calls, content=""):
    listed = [{"id": id, "function": {"name": name, "arguments": {"a": "é"}}} for id, name in calls]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def result(content, id=None, name=None):
    return {"role": "tool", "content": content, "tool_call_id": id, "name": name}


def render(source, messages=(HI,), **variables):
    return analysis_of(source).template.render(normalise(messages), **variables)


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each_call(body):
    return each_message("{% for c in m.tool_calls %}" + body + "{% endfor %}{{ m.tool_call_id }} ")


def test_a_template_is_told_todays_date():
    today = datetime.date.today()
    printed = render("{{ date_string | default('26 Jul 2024') }};{{ datetime }}")
    formats = ("%d %b %Y", "%b %d %Y")
    for text, format in zip(printed.split(";"), formats, strict=True):
        assert (datetime.datetime.strptime(text, format).date() - today).days in (0, 1)


def test_text_beside_a_safe_one_is_not_escaped():
    assert render("{{ 'a'|safe + messages[0].content }}", [HI | {"content": '<"b">'}]) == 'a<"b">'


def test_tools_can_be_listed_as_the_text_functions():
    analysis = analysis_of("{{ 'Use: ' + functions }}")
    assert prepare(analysis).prompt == "Use: "
    listed = analysis.template.render([HI], tool_set_of(TOOLS, None, None).shown).removeprefix("Use: ")
    assert [each["name"] for each in json.loads(listed)] == ["f", "g"]


def test_content_is_given_in_parts_only_to_a_template_that_needs_them():
    parts = "{{ m.content[0].text + '>' + m.content[0].target_lang_code if m.role == 'user' else m.content + '.' }}"
    messages = [HI, {"role": "assistant", "content": "Hei"}]
    assert render(each_message(parts), messages, target_lang_code="no") == "Hi>noHei."
    assert render(each_message("{{ m.content }}"), messages) == "HiHei"


def test_reasoning_is_given_as_a_part_to_a_template_that_reads_it_there():
    body = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}({{ p[p.type] }}){% endfor %}"
    reply = {"role": "assistant", "content": "So", "reasoning_content": "Hm"}
    assert render(each_message(body + "{% endif %}"), [HI, reply]) == "Hi(Hm)(So)"


def test_a_template_may_insist_on_reasoning_in_every_reply():
    body = "{{ m.reasoning_content + '|' if m.role == 'assistant' }}{{ m.content }}"
    assert render(each_message(body), [HI, {"role": "assistant", "content": "So"}]) == "Hi|So"


def test_arguments_are_text_for_a_template_that_joins_them_to_text():
    assert render(each_call("{{ 'f' + c.function.arguments }}"), [HI, calling(("1", "f"))]).strip() == 'f{"a": "é"}'


ROUNDS = [HI, calling(("call_1", "f")), result("A", "call_1"), calling(("call_2", "g")), result("B", "call_2")]
ARGUMENTS = "{{ c.function.arguments | first }}="
KIMI = "{# <|tool_call_argument_begin|> #}"


@pytest.mark.parametrize(
    ("call", "ids"),
    [
        ("{{ c.id }}", ["call_1", "call_2"]),
        ("{{ c.id if c.id | length == 9 else raise_exception('nine') }}", [r"[a-z0-9]{9}"] * 2),
        (KIMI + "{{ c.id }}", ["functions.f:0", "functions.g:1"]),
        (KIMI + "functions.{{ c.function.name }}:{{ loop.index0 }}", ["functions.f:0", "functions.g:0"]),
    ],
)
def test_ids_are_the_clients_unless_the_model_has_a_form_of_its_own(call, ids):
    printed = " ".join(render(each_call(ARGUMENTS + call), ROUNDS).split())
    assert re.fullmatch(rf"a=({ids[0]}) \1 a=(?!\1)({ids[1]}) \2", printed)


@pytest.mark.parametrize(
    ("calls", "results"),
    [
        ([("1", "f"), ("2", "f")], [result("B", "2"), result("A", "1")]),
        ([(None, "f"), (None, "g")], [result("B", name="g"), result("A", name="f")]),
        ([("1", "f"), ("2", "g")], [result("B", "unknown"), result("A", "1")]),
        ([("1", "f"), ("1", "g")], [result("A", "1"), result("B", "1")]),
    ],
)
def test_results_come_in_the_order_of_their_calls(calls, results):
    messages = [HI, calling(*calls), *results]
    assert re.findall(r"tool\n(.)", prepare(templates.analysis(), messages, tools=TOOLS).prompt) == ["A", "B"]
    _, called, *answers = normalise(messages)
    ids = [each["id"] for each in called["tool_calls"]]
    assert len(set(ids)) == 2
    assert [each["tool_call_id"] for each in answers] == ids


def test_a_turn_is_opened_where_the_template_forgets_to():
    body = "<{{ m.role }}>{{ m.content }}<end>"
    analysis = analysis_of(
        each_message(body) + "{{ '<assistant>' if add_generation_prompt and messages | length < 3 }}"
    )
    assert prepare(analysis, [HI]).prompt == "<user>Hi<end><assistant>"
    assert prepare(analysis, [HI] * 3).prompt == "<user>Hi<end>" * 3 + "<assistant>"


STRICT_EFFORT = (
    "{% set e = reasoning_effort | default('no_think') %}{{ e if e in ['no_think', 'low', 'high'] else 1 / 0 }}"
    "{{ '<think></think>' if e == 'no_think' else '<think>' }}"
)


@pytest.mark.parametrize(
    ("source", "reasoning", "expected"),
    [
        (STRICT_EFFORT, True, "high<think>"),
        (STRICT_EFFORT, "medium", "high<think>"),
        (STRICT_EFFORT, "minimal", "low<think>"),
        (STRICT_EFFORT, False, "no_think<think></think>"),
        ("{# </think> #}{{ reasoning_effort | default('none') }}", True, "medium"),
        ("{# </think> #}{{ 'off' if reasoning_effort == 'none' else 'on' }}", False, "off"),
        ("{# </think> #}{{ 'off' if thinking_mode == 'disabled' else 'on' }}", False, "off"),
        ("{{ reasoning_effort }}<think>", False, "<think></think>"),
    ],
)
def test_a_template_is_asked_for_reasoning_in_its_own_terms(source, reasoning, expected):
    assert prepare(analysis_of(source), reasoning=reasoning).prompt == expected


def test_a_prompt_that_opens_the_answer_gets_no_reasoning_and_no_second_lead():
    reply = "<think>{{ m.reasoning_content }}</think><answer>{{ m.content }}"
    analysis = analysis_of(
        each_message("{% if m.role == 'user' %}{{ m.content }}:{% else %}" + reply + "{% endif %}")
        + "{% if add_generation_prompt %}{{ '<answer>' if thinking is false else '<think>' }}{% endif %}"
    )
    prepared = prepare(analysis, [HI], reasoning=False)
    assert (prepared.prompt, prepared.outline.text_lead, prepared.outline.reasoning) == ("Hi:<answer>", "", None)
    begun = [HI, {"role": "assistant", "content": "So"}]
    assert prepare(analysis, begun, reasoning=False, continue_final_message=True).prompt == "Hi:<answer>So"


def test_preserve_reasoning_sets_each_templates_own_variable():
    analysis = analysis_of("{{ preserve_thinking }},{{ clear_thinking }}")
    assert prepare(analysis).prompt == ","
    assert prepare(analysis, chat_template_kwargs={"preserve_reasoning": True}).prompt == "True,False"


def test_a_continued_reply_has_the_templates_white_space():
    lead = "{{ m.content if m.role == 'user' else '>all\n' + m.content }}"
    thought = r"{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}"
    analysis = analysis_of(each_message(lead) + thought)
    begun = [HI, {"role": "assistant", "content": "So", "reasoning_content": "Hm"}]
    assert prepare(analysis, begun, continue_final_message=True).prompt == "Hi<|channel>thought\nHm<channel|>>all\nSo"


def test_a_continued_reply_has_each_marker_once_where_the_model_begins_its_own_messages():
    thought = "<|message_model|><|content_thinking|>{{ m.reasoning_content }}<|end_message|>"
    reply = "{% if m.reasoning_content %}" + thought + "{% endif %}<|message_model|><|content_text|>"
    analysis = analysis_of(each_message("{% if m.role != 'user' %}" + reply + "{% endif %}{{ m.content }}"))
    begun = [HI, {"role": "assistant", "content": "So", "reasoning_content": "Hm"}]
    assert prepare(analysis, begun, continue_final_message=True).prompt == analysis.template.render(begun)


SPLIT = [calling(("1", "f"), content="One."), calling(("2", "g"), content="Two.") | {"reasoning_content": "Hm"}]


@pytest.mark.parametrize(
    "results",
    [
        [result("A", "1"), result("B", "2")],
        [result("B", "2"), result("A", "1")],
        [result("B", name="g"), result("A", name="f")],
        [result("A"), result("B")],
    ],
)
def test_calls_that_are_split_over_messages_keep_their_results(results):
    _, called, *answers = normalise([HI, *SPLIT, *results])
    assert (called["content"], called["reasoning_content"]) == ("One.\n\nTwo.", "Hm")
    assert [each["id"] for each in called["tool_calls"]] == ["1", "2"]
    assert [(each["content"], each["tool_call_id"], each["name"]) for each in answers] == [
        ("A", "1", "f"),
        ("B", "2", "g"),
    ]


def test_a_result_finds_its_call_behind_a_later_message():
    for later in (SPLIT[1], {"role": "assistant", "content": "Two."}):
        _, called, answer = normalise([HI, SPLIT[0], later, result("A", "1")])
        assert (called["content"], answer["tool_call_id"]) == ("One.\n\nTwo.", "1")


@pytest.mark.parametrize("after", [[], [HI], [result("B", "2")], [result("B")]])
def test_messages_stay_apart_where_no_result_needs_the_earlier_call(after):
    assert [each["content"] for each in normalise([HI, *SPLIT, *after])[1:3]] == ["One.", "Two."]


def test_joined_messages_have_no_more_calls_than_one_may():
    many = calling(*[("", "f")] * 300)
    with pytest.raises(ArgumentError, match="600 tool calls"):
        normalise([HI, many, many, *[result("A")] * 301])


def test_stepfuns_messages_are_trimmed():
    body = each_message("({{ m.reasoning_content }}|{{ m.content }})")
    messages = [HI | {"content": " Hi\n"}, {"role": "assistant", "content": "\nSo ", "reasoning_content": "Hm\n"}]
    signature = "{# You have access to the following functions in JSONSchema format #}"
    assert render(signature + body, messages) == "(|Hi)(Hm|So)"
    assert render(body, messages) == "(| Hi\n)(Hm\n|\nSo )"


@pytest.mark.parametrize("key", ["content", "reasoning_content"])
def test_a_past_reply_with_a_channels_header_doesnt_end_a_chat_with_gpt_oss(key):
    analysis = templates.real_analyses()["openai-gpt-oss-120b"]
    reply = {"role": "assistant", "content": "So", key: "One<|channel|>final<|message|>Two"}
    prompt = prepare(analysis, [HI, reply, HI]).prompt
    assert f"<|channel|>final<|message|>{'One Two' if key == 'content' else 'So'}<|end|>" in prompt


@pytest.mark.parametrize("name", ["Qwen-QwQ-32B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
def test_a_model_that_always_reasons_is_left_to(name):
    assert prepare(templates.real_analyses()[name]).prompt.endswith("<think>\n")

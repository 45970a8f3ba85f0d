import datetime

import pytest

from llmrun import ArgumentError, TemplateError
from llmrun.chat.messages import normalise
from llmrun.chat.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "{{ 7 * 7 }}"}]


def render(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "<é>{{ 7 * 7 }}"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ("{{ strftime_now('%Y') }}", str(datetime.date.today().year)),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("  {% if add_generation_prompt %}\n{{ bos_token }}{% endif %}", "<s>"),
        ("{% set _ = messages.append(1) %}{{ messages | length }}", "3"),
    ],
)
def test_what_real_templates_use(source, expected):
    assert render(source) == expected
    assert len(MESSAGES) == 2


@pytest.mark.parametrize("source", [None, "{% for %}", "{{ 1 / 0 }}", "{{ ''.__class__.__mro__[1].__subclasses__() }}"])
def test_a_missing_broken_or_prying_template_names_the_flag(source):
    with pytest.raises(TemplateError, match="--chat-template-file"):
        render(source)


def test_a_template_may_reject_a_conversation():
    with pytest.raises(TemplateError, match="rejects this conversation: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_renders_the_same(tmp_path, encoding):
    (path := tmp_path / "t.jinja").write_text("é\n{{ messages[0].role }}\n", encoding, newline="\r\n")
    assert ChatTemplate.from_file(path, {}).render(MESSAGES) == "é\nuser"


def test_messages_as_clients_send_them():
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": []},
    ]
    assert normalise(sent) == [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""}]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "empty"),
        (["hi"], r"messages\[0\] must have a role"),
        ([{"role": "robot", "content": ""}], "role must be one of"),
        ([{"role": "user"}], "content must be a string"),
        ([{"role": "user", "contnet": "hi"}], "Did you mean 'content'"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "must have a function"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ("\ud83d", "lone surrogate"),
    ],
)
def test_bad_messages_are_refused(messages, problem):
    with pytest.raises(ArgumentError, match=problem):
        normalise(messages)

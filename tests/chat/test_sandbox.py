import tracemalloc

import pytest

import llmrun
from llmrun.chat import template
from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.prompt_builder import build_chat_prompt
from llmrun.chat.sandbox import MAX_LENGTH
from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis

HI = [{"role": "user", "content": "Hi"}]
SPIN = "{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
WIDE = "{% set w = 'a' * 1000000 %}"


def doubling(step, start="'ab'"):
    return f"{{% set n = namespace(a={start}) %}}{{% for _ in range(60) %}}{step}{{% endfor %}}{{{{ n.a }}}}"


def peak_bytes_until_stopped(source, reason):
    tracemalloc.start()
    try:
        with pytest.raises(llmrun.TemplateError, match=rf"was stopped: it ({reason}).*--chat-template-file"):
            ChatTemplate(source, {}).render(HI)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def short_time_limit(monkeypatch):
    monkeypatch.setattr(template, "_BASE_RENDER_S", 0.1)


@pytest.mark.parametrize(
    "source",
    [
        SPIN,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        doubling("{% set n.a = [n.a, n.a] %}"),
        "{% set m = namespace(b=[1]) %}"
        + doubling("{% set n.a = [n.a, n.a] %}{% set m.b = [m.b, m.b] %}", "[1]").replace(
            "{{ n.a }}", "{{ n.a == m.b }}"
        ),
    ],
    ids=lambda source: source[-60:],
)
def test_an_endless_template_is_stopped_by_the_time_limit(source, short_time_limit):
    assert peak_bytes_until_stopped(source, "takes too long") < MAX_LENGTH


@pytest.mark.parametrize(
    "source",
    [
        WIDE + "{% for _ in range(100000) %}{{ w }}{% endfor %}",
        WIDE + "{% set all %}{% for _ in range(5000) %}{{ w }}{% endfor %}{% endset %}",
        WIDE + "{{ w.replace('a', w) }}",
        WIDE + "{{ w | replace('a', w) }}",
        WIDE + "{{ w.join(w) }}",
        WIDE + "{{ range(100000) | join(w) }}",
        WIDE + "{{ [w] * 100000 }}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ ('\\n' * 100000) | indent(100000, blank=true) }}",
        "{{ '%10000000000d' % 1 }}",
        "{{ '{:>10000000000}'.format(1) }}",
        "{{ messages | tojson(indent=10**10) }}",
        doubling("{% set n.a = n.a + n.a %}"),
        doubling("{% set n.a = n.a ~ n.a %}"),
        doubling("{% set n.a = n.a * n.a %}", "3"),
        doubling("{% set _ = n.a.extend(n.a) %}", "[1]"),
        doubling("{% set _ = n.a.extend(n.a | reverse) %}", "[1]"),
        "{{ [].extend('中' * 9000000) }}",
        "{{ ('ab ' * 9000000).split() | length }}",
        "{{ ('ab,' * 9000000).rsplit(sep=',') | length }}",
        "{{ ('ab\\r' * 9000000).splitlines() | length }}",
        "{{ ('\\n' * 60000000).splitlines() | length }}",
        WIDE + "{{ [namespace(a=w)] * 2000 }}",
        "{{ ('中' * 9000000) | list | length }}",
        "a" * 2**19,
    ],
    ids=lambda source: source[-60:],
)
def test_a_vast_value_is_refused_before_it_is_built(source, monkeypatch):
    for name in ("_BASE_RENDER_S", "_MAX_RENDER_S"):  # on a slow machine, the time limit would hide a missing check
        monkeypatch.setattr(template, name, 600)
    assert peak_bytes_until_stopped(source, "makes more|has more|computes too large|pads") < 4 * MAX_LENGTH


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("messages[0].content.split('</think>')[-1]", "Yes"),
        ("messages[0].content.split(maxsplit=1)[0]", "word"),
        ("messages[0].content.splitlines(true) | length", "1"),
        ("a.extend('bc') or a.extend([1, 2] | reverse) or a | join", "abc21"),
    ],
)
def test_lists_are_built_as_usual_from_a_message_of_megabytes(expression, expected):
    messages = [{"role": "user", "content": "word " * 500_000 + "</think>Yes"}]
    assert ChatTemplate(f"{{% set a = ['a'] %}}{{{{ {expression} }}}}", {}).render(messages) == expected


def test_a_conversation_that_makes_it_spin_is_tried_once_and_spoils_no_other(short_time_limit):
    analysis = TemplateAnalysis(ChatTemplate(f"{{% if messages[0].content == 'Spin' %}}{SPIN}{{% endif %}}ok", {}))
    with pytest.raises(llmrun.TemplateError, match="too long"):  # though a simpler form would pass
        build_chat_prompt(analysis, ChatRequest([{"role": "system", "content": "Spin"}, *HI]))
    assert build_chat_prompt(analysis, ChatRequest(HI)).prompt == "ok"

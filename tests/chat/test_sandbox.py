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


@pytest.fixture(autouse=True)
def _short_time_limit(monkeypatch):
    monkeypatch.setattr(template, "_BASE_RENDER_S", 0.1)


@pytest.mark.parametrize(
    "source",
    [
        SPIN,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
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
        doubling("{% set n.a = [n.a, n.a] %}"),
        doubling("{% set n.a = n.a * n.a %}", "3"),
        doubling("{% set _ = n.a.extend(n.a) %}", "[1]"),
        WIDE + "{{ [namespace(a=w)] * 2000 }}",
        "{{ ('中' * 9000000) | list | length }}",
        "{% set m = namespace(b=[1]) %}"
        + doubling("{% set n.a = [n.a, n.a] %}{% set m.b = [m.b, m.b] %}", "[1]").replace(
            "{{ n.a }}", "{{ n.a == m.b }}"
        ),
        "a" * 2**19,
    ],
    ids=lambda source: source[-60:],
)
def test_a_runaway_is_stopped_in_bounded_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(llmrun.TemplateError, match=r"was stopped.*--chat-template-file"):
            ChatTemplate(source, {}).render(HI)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_LENGTH
    finally:
        tracemalloc.stop()


def test_a_conversation_that_makes_it_spin_is_tried_once_and_spoils_no_other():
    analysis = TemplateAnalysis(ChatTemplate(f"{{% if messages[0].content == 'Spin' %}}{SPIN}{{% endif %}}ok", {}))
    with pytest.raises(llmrun.TemplateError, match="too long"):  # though a simpler form would pass
        build_chat_prompt(analysis, ChatRequest([{"role": "system", "content": "Spin"}, *HI]))
    assert build_chat_prompt(analysis, ChatRequest(HI)).prompt == "ok"

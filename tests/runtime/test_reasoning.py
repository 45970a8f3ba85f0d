"""Checks the reasoning budget and stop strings on a real model, to which a template gives reasoning."""

import pytest

import llmrun

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
QUESTION = "Explain at length why the sky is blue."


@pytest.fixture(scope="module")
def thinker(model_path, tmp_path_factory):
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(TEMPLATE)
    with llmrun.load(model_path, context=512, local=True, chat_template_file=template) as model:
        yield model


def test_each_choice_is_closed_at_the_budget_and_then_answers(thinker):
    closing = tuple(thinker.tokenize("</think>"))
    reply = thinker.chat(QUESTION, reasoning_budget=6, n=3, seed=1, max_tokens=16, ignore_eos=True)
    assert len(closing) > 1 and len({choice.tokens for choice in reply.choices}) > 1
    for choice in reply.choices:
        assert choice.tokens[6 : 6 + len(closing)] == closing
        assert choice.reasoning == thinker.detokenize(choice.tokens[:6]).strip()
        assert choice.text == thinker.detokenize(choice.tokens[6 + len(closing) :]).lstrip() != ""


def test_a_schema_follows_the_budget(thinker):
    reply = thinker.chat(QUESTION, reasoning_budget=5, schema={"enum": ["air", "sea"]}, temperature=0, max_tokens=20)
    assert reply.reasoning and reply.value in ("air", "sea")


def test_a_stop_string_in_the_reasoning_leaves_an_answer(thinker):
    options = {"reasoning_budget": 8, "temperature": 0, "max_tokens": 24, "ignore_eos": True, "cache_prompt": False}
    whole = thinker.chat(QUESTION, **options)
    stopped = thinker.chat(QUESTION, stop=[" ", "<"], **options)
    assert " " in whole.reasoning and " " in whole.text
    assert (stopped.reasoning, stopped.text) == (whole.reasoning, whole.text.partition(" ")[0].partition("<")[0])

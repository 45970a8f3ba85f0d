"""Checks stop strings and the reasoning budget on scripted models, with the parent's parser as the judge."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun.chat.reasoning import HARMONY
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.reasoning_budget import ReasoningBudget
from llmrun.engine.request import Request
from llmrun.engine.sample.grammar_compiler import GrammarCompiler
from llmrun.engine.spec_decode.jump_forward import JumpForwardProposer
from llmrun.runtime.inputs import command_for
from llmrun.runtime.output_processor import OutputProcessor
from llmrun.text.patterns import NEVER
from llmrun.text.reply_parts import Part, ReplyParts
from tests.support import templates
from tests.support.fake_engine import Engine
from tests.support.fakes import FakeVocabulary
from tests.support.grammars import analysis_of, prepare, read

PROMPT = [1, 2]
END = 256
CONTROL_TOKENS = ("<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|stray|>")

THINKS = templates.analysis()
THINKS_AT_ONCE = templates.analysis(start="<think>")
HARMONIC = analysis_of(
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
FINAL = "<|channel|>final<|message|>"
TOOLS = [{"name": "say", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}]
ARGUMENTS = '{"text": "one\\n STOP two"}'
CALL = f'<call>\n{{"name": "say", "arguments": {ARGUMENTS}}}</call>'


class MarkerVocabulary(FakeVocabulary):
    """Has a control token for each marker, as real models do."""

    size = FakeVocabulary.size + len(CONTROL_TOKENS)

    def piece(self, token):
        return (CONTROL_TOKENS[token - END - 1].encode(), True) if token > END else super().piece(token)

    def tokenize(self, text, *, parse_special=True):
        tokens = []
        for part in re.split(r"(<[^<>]+>)", text):
            tokens += [END + 1 + CONTROL_TOKENS.index(part)] if part in CONTROL_TOKENS else part.encode()
        return tokens


BYTES = FakeVocabulary()
MARKERS = MarkerVocabulary()
COMPILERS = {vocabulary: GrammarCompiler(vocabulary) for vocabulary in (BYTES, MARKERS)}
either_vocabulary = pytest.mark.parametrize("vocabulary", COMPILERS, ids=["bytes", "markers"])


def scripted(vocabulary, *scripts):
    """Returns the logits of a model that follows the first script that it still can, and else ends its reply."""
    wishes = [[*PROMPT, *vocabulary.tokenize(script), END] for script in scripts]

    def logits(tokens):
        row = np.zeros(vocabulary.size, np.float32)
        row[END] = 10
        for rank, wish in reversed(list(enumerate(wishes))):
            if wish[: len(tokens)] == tokens != wish:
                row[wish[len(tokens)]] = 100 - 10 * rank
        return row

    return logits


def command_of(prepared, **sampling):
    return command_for(prepared, SamplingParams(max_tokens=200).updated(sampling), seed=0)


def request_of(command, vocabulary):
    grammar = command.constraint and COMPILERS[vocabulary].compile(command.constraint, command.markers).copy()
    return Request(0, 0, command, PROMPT, vocabulary, 256, grammar)


def steps_of(request, logits):
    steps = []
    while not request.is_finished:
        steps.append(request.advance(logits(request.tokens)))
    return steps


def reply_to(prepared, *scripts, vocabulary=MARKERS, **sampling):
    output = OutputProcessor(1, 0, None, 0)
    output.outline = prepared.outline
    for step in steps_of(request_of(command_of(prepared, **sampling), vocabulary), scripted(vocabulary, *scripts)):
        output.add(step)
    return output.reply()


@either_vocabulary
@pytest.mark.parametrize(
    ("analysis", "opening", "closing"),
    [
        (THINKS, "\n<think>", "</think>"),
        (THINKS_AT_ONCE, "", "</think>"),
        (HARMONIC, HARMONY.open, HARMONY.close + FINAL),
    ],
    ids=["think", "opened by the prompt", "harmony"],
)
@pytest.mark.parametrize("stop", ["STOP", "\n", "<", "a", "<|end|>", "think>"])
def test_a_stop_string_applies_to_the_answer_alone(vocabulary, analysis, opening, closing, stop):
    answer = "Yes. <b>STOP</b> a\nmore"
    script = f"{opening}\na <i>STOP\nb\n{closing}\n\n{answer}"
    reply = reply_to(prepare(analysis), script, vocabulary=vocabulary, stop=stop)
    assert (reply.reasoning, reply.text) == ("a <i>STOP\nb", answer.partition(stop)[0])
    assert reply.choices[0].stop == (stop if stop in answer else None)


@either_vocabulary
@pytest.mark.parametrize(("analysis", "opening"), [(THINKS, "<think>"), (THINKS_AT_ONCE, "")])
def test_a_stop_string_that_is_a_whole_marker_ends_the_reply_there(vocabulary, analysis, opening):
    reply = reply_to(prepare(analysis), f"{opening}one</think>two", vocabulary=vocabulary, stop="</think>")
    assert (reply.reasoning, reply.text, reply.choices[0].stop) == ("one", "", "</think>")


def test_a_model_that_might_have_reasoned_but_answers_at_once_is_stopped():
    assert reply_to(prepare(THINKS), " <b>one STOP two", stop="STOP").text == " <b>one "
    assert reply_to(prepare(THINKS), "one <think> STOP two", stop="STOP").text == "one <think> "


def test_a_stop_string_cant_span_the_reasoning_and_the_answer():
    assert reply_to(prepare(THINKS), "<think>ST</think>OP ST", stop="STOP").text == "OP ST"


def test_a_control_token_that_is_no_marker_stops_the_reasoning_too():
    reply = reply_to(prepare(THINKS), "<think>one<|stray|>two</think>three", stop="<|stray|>")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("one", "", "stop")


@pytest.mark.parametrize("before", ["", "<think>a</think>\n", "<think>a ", "Well ST"])
@pytest.mark.parametrize("stop", ["STOP", "\n", "}", "<", "</call>"])
def test_a_stop_string_never_cuts_a_tool_call(before, stop):
    reply = reply_to(prepare(THINKS, tools=TOOLS), before + CALL, stop=stop)
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("tool_calls", {"text": "one\n STOP two"})
    assert reply.text == (before if before.startswith("Well") else "")


def test_a_stop_string_before_a_call_ends_the_reply():
    reply = reply_to(prepare(THINKS, tools=TOOLS), f"One STOP {CALL}", stop="STOP")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("One ", (), "stop")


@pytest.mark.parametrize("family", templates.CALLS)
def test_no_part_of_a_familys_call_counts_as_answer(family):
    analysis = templates.analysis(family)
    call = {"id": "abc", "type": "function", "function": {"name": "say", "arguments": {"text": "one"}}}
    printed = analysis.template.render([{"role": "assistant", "content": "", "tool_calls": [call]}], ())
    text = printed.partition("assistant\n")[2].partition("<|done|>")[0]
    prepared = prepare(analysis, tools=TOOLS)
    parts = ReplyParts(command_of(prepared).outline)
    assert read(prepared, text) == ("", "", [("say", {"text": "one"})])
    assert not any(part is Part.ANSWER for character in text for _, part in parts.feed(character, last=False))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([THINKS, THINKS_AT_ONCE, HARMONIC]), st.integers(1, 9))
def test_the_engines_answer_is_the_parsers_however_the_text_is_cut(data, analysis, size):
    prepared = prepare(analysis)
    words = st.sampled_from([*prepared.outline.markers, "a", " ", "\n", "<", "</th", "<|channel|>"])
    text = "".join(data.draw(st.lists(words, max_size=10)))
    parts = ReplyParts(command_of(prepared).outline)
    stretches = [each for at in range(0, len(text), size) for each in parts.feed(text[at : at + size], last=False)]
    stretches += parts.feed("", last=True)
    assert "".join(stretch for stretch, _ in stretches) == text
    answer = "".join(stretch for stretch, part in stretches if part is Part.ANSWER)
    assert "".join(answer.split()) == "".join(read(prepared, text)[1].split())


@either_vocabulary
@pytest.mark.parametrize(("analysis", "opening"), [(THINKS, "<think>"), (THINKS_AT_ONCE, "")])
@pytest.mark.parametrize("budget", [1, 4, 10, 11, 14, 100])
def test_the_closing_marker_follows_the_budgets_last_token(vocabulary, analysis, opening, budget):
    thought = "0123456789"
    scripts = (f"{opening}{thought}</think>Done", f"{opening}{thought[:budget]}</think>Cut")
    reply = reply_to(prepare(analysis, reasoning_budget=budget), *scripts, vocabulary=vocabulary)
    assert (reply.reasoning, reply.text) == (thought[:budget], "Cut" if budget < len(thought) else "Done")


def test_the_budget_leaves_an_answer_without_reasoning_alone():
    assert (
        reply_to(prepare(THINKS, reasoning_budget=2), "An answer <think> of many").text == "An answer <think> of many"
    )


@pytest.mark.parametrize(("budget", "kept"), [(1, "a"), (2, "a😀"), (4, "a😀"), (5, "a😀"), (6, "a😀한")])
@pytest.mark.parametrize("options", [{}, {"regex": "Cut"}], ids=["free", "grammar"])
def test_the_closing_marker_waits_for_a_whole_character(budget, kept, options):
    prepared = prepare(THINKS_AT_ONCE, reasoning_budget=budget, **options)
    reply = reply_to(prepared, "a😀한b", f"{kept}</think>Cut")
    assert (reply.reasoning, reply.text) == (kept, "Cut")


def test_neither_bytes_that_never_make_a_character_nor_a_bias_get_round_the_budget():
    closing = MARKERS.tokenize("</think>")
    prepared = prepare(THINKS_AT_ONCE, reasoning_budget=3)
    reply = reply_to(prepared, logit_bias={0xE2: 100, closing[0]: False}, max_tokens=5)
    assert reply.tokens == (0xE2, 0xE2, 0xE2, *closing, 0xE2)


def test_an_answer_may_begin_like_the_opening_marker():
    scripts = ("<think>abcdef", "<think>ab</think><table>")
    assert reply_to(prepare(THINKS, reasoning_budget=2), *scripts, vocabulary=BYTES).text == "<table>"


def test_spent_reasoning_cant_be_opened_again():
    scripts = ("<think>abcdef", "<think>ab</think>\n<think>cdef", "<think>ab</think>\n<b>Cut")
    reply = reply_to(prepare(THINKS, reasoning_budget=2), *scripts)
    assert (reply.reasoning, reply.text) == ("ab", "<b>Cut")


@either_vocabulary
@pytest.mark.parametrize(("budget", "thoughts"), [(0, []), (2, ["ab"]), (4, ["abcd"])])
def test_harmony_goes_on_to_another_channel(vocabulary, budget, thoughts):
    spent = "".join(HARMONY.open + thought + HARMONY.close for thought in thoughts)
    scripts = (f"{HARMONY.open}abcd{HARMONY.close}{HARMONY.open}e", f"{spent}{HARMONY.open}x", f"{spent}{FINAL}Cut")
    prepared = replace(prepare(HARMONIC), reasoning_budget=budget)
    reply = reply_to(prepared, *scripts, vocabulary=vocabulary)
    assert (reply.reasoning, reply.text) == ("".join(thoughts), "Cut")


def test_an_ignored_empty_thought_is_no_way_to_reopen_the_reasoning():
    parts = ReplyParts(replace(prepare(THINKS).outline.parts, ignored_markers=("<think>\n</think>", "<thing>")))
    assert parts.would_reason("<think>") and parts.would_reason("<think")
    assert not parts.would_reason("<thin")


def test_the_ban_on_reopening_takes_few_draws_where_it_would_ban_nearly_every_token():
    parts = ReplyParts(replace(prepare(THINKS).outline.parts, call_at_start="<think>\n<call>"))
    list(parts.feed("<think>\n", last=False))
    draws = []

    def draw(logits):
        draws.append(int(logits.argmax()))
        return draws[-1]

    logits = np.arange(MARKERS.size, dtype=np.float32)
    logits[END:] = -np.inf
    ReasoningBudget(0, "</think>", parts, MARKERS).steer(logits, draw)(logits)
    assert 1 < len(draws) < 50


def test_the_budget_is_for_all_of_a_replys_reasoning():
    first = "<think>ab</think><think>"
    reply = reply_to(prepare(THINKS, reasoning_budget=5), f"{first}cdefgh", f"{first}cd</think>Cut")
    assert (reply.reasoning, reply.text) == ("abcd", "Cut")  # the model's own closing marker was the third token


@either_vocabulary
@pytest.mark.parametrize(
    "options", [{"schema": {"const": 7}}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS}]
)
def test_after_the_budget_a_grammar_goes_on(vocabulary, options):
    answer = CALL if "tools" in options else "7"
    prepared = prepare(THINKS, reasoning_budget=3, **options)
    reply = reply_to(prepared, "<think>abcdef", f"<think>abc</think>{answer}", vocabulary=vocabulary)
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == (
        ("abc", "", 1) if answer == CALL else ("abc", "7", 0)
    )


def test_a_call_that_begins_inside_the_reasoning_is_whole_wherever_the_budget_ends():
    calls = 0
    for budget in range(2, len(CALL) + 2):
        reply = reply_to(prepare(THINKS_AT_ONCE, tools=TOOLS, reasoning_budget=budget), f"a {CALL}")
        assert [call.arguments_json for call in reply.tool_calls] in ([], [ARGUMENTS])
        assert reply.tool_calls or len(reply.reasoning) <= budget
        calls += len(reply.tool_calls)
    assert calls >= len(ARGUMENTS)


def test_a_call_that_only_the_grammar_knows_of_gets_no_closing_marker():
    command = command_of(prepare(THINKS_AT_ONCE, tools=TOOLS, reasoning_budget=CALL.index("arguments")))
    unaware = replace(command, outline=replace(command.outline, call_in_reasoning=NEVER))
    steps = steps_of(request_of(unaware, MARKERS), scripted(MARKERS, CALL))
    assert "".join(step.text for step in steps) == CALL


LONG = ("<think>ab😀" + "cd" * 30, "<think>ab😀</think>\n" + "one STO " * 9 + "STOP two")


@either_vocabulary
def test_another_engine_goes_on_from_any_token(vocabulary):
    def steps(command):
        return [step._replace(finish=None) for step in steps_of(request_of(command, vocabulary), logits)]

    logits = scripted(vocabulary, *LONG)
    command = command_of(prepare(THINKS, tools=TOOLS, reasoning_budget=3), stop=["STOP", "ab"])
    whole = steps(command)
    assert "".join(step.text for step in whole) == LONG[1].partition("STOP")[0]
    for count in range(1, 30):
        made = tuple((step.token, None) for step in whole[:count])
        assert steps(replace(command, made=(made,))) == whole[count:]


@pytest.mark.parametrize("drafts", ["jump", "model"])
@pytest.mark.parametrize("preempts", [False, True])
def test_speculation_and_preemption_change_nothing(drafts, preempts):
    logits = scripted(BYTES, *LONG)
    drafter = {"draft_logits": logits} if drafts == "model" else {"proposers": [JumpForwardProposer()]}
    engine = Engine(logits=logits, fixed=8, **drafter)
    engine.loop.submit([request_of(command_of(prepare(THINKS, reasoning_budget=3), stop="STOP"), BYTES)])
    for _ in range(30):
        engine.step()
        if preempts:
            engine.loop.retract()
    engine.finish()
    assert "".join(step.text for step in engine.events[0]) == LONG[1].partition("STOP")[0]
    assert engine.events[0][-1].finish.draft_tokens_accepted >= len("</think>")

"""Tests `assert_same`, on which the equalities in the other tests rest."""

from dataclasses import replace

import pytest

import llmrun
from tests.support import tiny
from tests.support.replies import GREEDY, assert_same, rescorer

PROMPT = "Once upon a time"
SETTINGS = {"max_tokens": 60, "ignore_eos": True, **GREEDY}
TOLERANCE = 0.2


@pytest.fixture(scope="module")
def tiny_model(tiny_path):
    with llmrun.load(tiny_path, context=256) as model:
        yield model


@pytest.fixture(scope="module")
def reference(tiny_model):
    return tiny_model.complete(PROMPT, **SETTINGS)


@pytest.fixture(scope="module")
def tie(reference):
    """The index of the reference's first near tie."""
    return next(index for index, each in enumerate(reference.logprobs) if gap(each, 1) < TOLERANCE / 2)


@pytest.fixture(scope="module")
def diverged(tiny_model, reference, tie):
    """A right reply that takes the other side of that tie."""
    return branch(tiny_model, reference, tie, rank=1)


def gap(logprob, rank):
    return logprob.logprob - logprob.top[rank].logprob


def with_logprobs(reply, logprobs):
    choice = replace(reply.choices[0], tokens=tuple(each.id for each in logprobs), logprobs=tuple(logprobs))
    return replace(reply, choices=(choice,))


def branch(model, reply, index, rank):
    """Returns the reply with the token of that rank at `index`, and with what the model draws after it."""
    old = reply.logprobs[index]
    start = [*reply.logprobs[:index], replace(old.top[rank], top=old.top)]
    prompt = [*model.tokenize(PROMPT, add_special=True), *(each.id for each in start)]
    rest = model.complete(prompt, **SETTINGS | {"max_tokens": len(reply.tokens) - len(start)})
    return with_logprobs(reply, [*start, *rest.logprobs])


def check(reply, reference, model):
    assert_same(reply, reference, rescorer(model, PROMPT, **SETTINGS), TOLERANCE)


@pytest.mark.slow
def test_a_reply_that_is_right_after_a_near_tie_passes(tiny_model, tiny_path, reference, tie, diverged):
    assert diverged.tokens[tie + 1 :] != reference.tokens[tie + 1 :]
    check(diverged, reference, tiny_model)
    check(diverged, reference, tiny_path)


def test_a_wrong_token_after_a_near_tie_fails(tiny_model, reference, tie, diverged):
    index = max(index for index, each in enumerate(diverged.logprobs[:-1]) if gap(each, 1) > 2 * TOLERANCE)
    assert index > tie
    with pytest.raises(AssertionError, match=f"token {index} "):
        check(branch(tiny_model, diverged, index, rank=1), reference, tiny_model)


def test_a_reply_that_goes_on_from_the_other_side_of_a_near_tie_fails(tiny_model, reference, tie, diverged):
    stale = with_logprobs(reference, [*diverged.logprobs[: tie + 1], *reference.logprobs[tie + 1 :]])
    with pytest.raises(AssertionError, match=r"token \d+ "):
        check(stale, reference, tiny_model)


def test_a_reply_that_is_cut_short_after_a_near_tie_fails(tiny_model, reference, diverged):
    with pytest.raises(AssertionError, match="cut short"):
        check(with_logprobs(diverged, diverged.logprobs[:-1]), reference, tiny_model)


def test_a_divergence_that_is_no_near_tie_fails(tiny_model, reference):
    index = next(index for index, each in enumerate(reference.logprobs) if gap(each, 1) > 2 * TOLERANCE)
    with pytest.raises(AssertionError, match=f"token {index} "):
        check(branch(tiny_model, reference, index, rank=1), reference, tiny_model)


@pytest.mark.parametrize(
    ("chat", "settings"),
    [
        (True, SETTINGS),
        (False, SETTINGS | {"temperature": 1, "seed": 1}),
        (False, SETTINGS | {"frequency_penalty": 2, "presence_penalty": 1, "logit_bias": dict.fromkeys(b"abc", 50)}),
    ],
    ids=["chat", "sampled", "penalties"],
)
def test_a_rescorer_goes_on_as_the_request_did(tiny_model, chat, settings):
    whole = (tiny_model.chat if chat else tiny_model.complete)(PROMPT, **settings)
    rescore = rescorer(tiny_model, PROMPT, chat=chat, **settings)
    assert [rescore(whole.tokens[:index], 1).tokens[0] for index in range(10)] == list(whole.tokens[:10])


def test_the_end_token_may_be_nearly_tied_too(tiny_model, reference, tie):
    """The runner-up at the tie stands in for the end token, which a random model seldom draws."""
    end = reference.logprobs[tie].top[1].id
    start = with_logprobs(reference, reference.logprobs[:tie]).choices[0]

    def ended_with(token):
        return replace(reference, choices=(replace(start, tokens=(*start.tokens, token), finish_reason="stop"),))

    check(ended_with(end), reference, tiny_model)
    with pytest.raises(AssertionError, match="not nearly tied"):
        check(ended_with(tiny.EOS), reference, tiny_model)

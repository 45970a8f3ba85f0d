"""Compares replies that should be the same.

The shape of a batch changes logits slightly, so two such replies may diverge, but only at a near tie. From there on
they have different prefixes, so the rest of the reply is compared with what a cold run draws after the reply's own.
"""

import collections
import contextlib
import math

import llmrun

GREEDY = {"temperature": 0, "top_logprobs": 5}

_RESCORING_CONTEXT = 4096


def assert_same(reply, reference, rescore, tolerance=0.35, settings=None):
    """Asserts that every token of the reply is the one expected after those before it, or nearly tied with that one.

    Both replies need `top_logprobs`. `rescore(drawn, max_tokens)` returns a reply that goes on after the tokens
    `drawn`, and is called only after a near tie; `rescorer` makes one. The default tolerance is for Q8_0, whose kernels
    round activations to 8 bits. Log probabilities are raw, so a tie under penalties or a bias needs the `settings`.
    """
    assert reference.logprobs
    checked = _compare(reply, 0, reference, tolerance, settings or {})
    if reply.tokens[:checked] == reference.tokens[:checked]:
        assert reply.tokens == reference.tokens
        return

    while checked < len(reply.tokens):
        expected = rescore(reply.tokens[:checked], len(reply.tokens) - checked)
        assert expected.tokens
        checked = _compare(reply, checked, expected, tolerance, settings or {})
    if reply.finish_reason != "stop":
        assert len(reply.tokens) >= len(reference.tokens), "the reply was cut short"
        assert reference.finish_reason == "stop" or len(reply.tokens) == len(reference.tokens), "the reply is too long"


def rescorer(model, prompt, *, chat=False, **settings):
    """Returns a `rescore` function for a reply to that prompt with those settings. `chat` applies the chat template.

    `model` is a loaded model, or the path of one, which is then loaded only if there is something to rescore.
    """

    def rescore(drawn, max_tokens):
        with _loaded(model) as loaded:
            tokens = [*_prompt_tokens(loaded, prompt, chat), *drawn]
            resumed = settings | {"max_tokens": max_tokens, "cache_prompt": False}
            return loaded.complete(tokens, **_with_output_penalties_as_bias(resumed, drawn))

    return rescore


def _compare(reply, start, expected, tolerance, settings):
    """Compares the reply from `start` with `expected`, until one ends or they diverge at a near tie.

    Returns how many of the reply's tokens are now checked, those before `start` included.
    """
    checked = start
    for index, (token, expected_token) in enumerate(zip(reply.tokens[start:], expected.tokens, strict=False)):
        ours = _logprob_at(reply, checked)
        theirs = _logprob_at(expected, index)
        if ours and theirs and (same_token := _logprobs(theirs).get(token)) is not None:
            assert abs(ours.logprob - same_token) < tolerance, f"token {checked} has another log probability"
        if token != expected_token:
            bias = _with_output_penalties_as_bias(settings, reply.tokens[:checked]).get("logit_bias", {})
            gap = _gap_to(theirs, token, bias) if theirs else _gap_to(ours, expected_token, bias)
            assert gap < tolerance, f"token {checked} is {token}, which is not nearly tied with {expected_token}"
            return checked + 1
        checked += 1
    return checked


def _logprob_at(reply, index):
    """Returns a token's Logprob, or None for the end token, which has none."""
    return reply.logprobs[index] if index < len(reply.logprobs) else None


def _logprobs(drawn):
    """Returns the log probabilities that are known at a drawn token's position, by token."""
    return {each.id: each.logprob for each in (*drawn.top, drawn)}


def _gap_to(drawn, rival, bias):
    """Returns by how much the drawn token's score exceeds that of a rival token at the same position."""
    return drawn.logprob + bias.get(drawn.id, 0) - _logprobs(drawn).get(rival, -math.inf) - bias.get(rival, 0)


def _loaded(model):
    if isinstance(model, llmrun.Model):
        return contextlib.nullcontext(model)
    return llmrun.load(model, context=_RESCORING_CONTEXT, local=True, spec="off")


def _prompt_tokens(model, prompt, chat):
    if chat:
        return [each.id for each in model.chat(prompt, max_tokens=0, prompt_logprobs=True).prompt_logprobs]
    return model.tokenize(prompt, add_special=True) if isinstance(prompt, str) else prompt


def _with_output_penalties_as_bias(settings, drawn):
    """The frequency and presence penalties don't count a prompt, so they are given as a bias, for one token."""
    frequency = settings.get("frequency_penalty", 0)
    presence = settings.get("presence_penalty", 0)
    if not frequency and not presence:
        return settings
    bias = dict(settings.get("logit_bias", {}))
    for token, count in collections.Counter(drawn).items():
        bias[token] = bias.get(token, 0) - count * frequency - presence
    return settings | {"logit_bias": bias, "max_tokens": 1}

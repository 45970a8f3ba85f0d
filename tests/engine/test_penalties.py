import ctypes

import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun import ModelParams
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.sampler import Sampler
from llmrun.native.model import NativeModel
from llmrun.types.layout import Layout
from tests.support.fakes import FakeVocabulary

tokens = st.lists(st.integers(0, 11), max_size=150)


def rows(options, prompt, output, vocabulary):
    """The logits before and after the penalties, at each step."""
    chain = Sampler(SamplingParams().updated(options), 0, 0, prompt, vocabulary).processors
    rng = np.random.default_rng(0)
    for length in range(len(output) + 1):
        before = rng.normal(size=vocabulary.size).astype(np.float32)
        after = before.copy()
        for penalty in chain:
            penalty.apply(after)
            if length < len(output):
                penalty.accept(output[length])
        yield output[:length], before, after


def test_requests_without_penalties_get_none():
    assert Sampler(SamplingParams(), 0, 0, [1, 2, 3], FakeVocabulary()).processors == []


@settings(max_examples=60, deadline=None, derandomize=True)
@given(tokens, tokens, st.sampled_from([-1, 0, 1, 5, 64]))
def test_logits_match_the_formulas_at_every_step(prompt, output, window):
    options = {
        "logit_bias": {3: 2.5},
        "repetition_penalty": 1.3,
        "repeat_penalty": 0.7,
        "repeat_last_n": window,
        "frequency_penalty": 0.25,
        "presence_penalty": -0.5,
    }
    for written, expected, actual in rows(options, prompt, output, FakeVocabulary()):
        history = prompt + written
        recent = history if window == -1 else history[max(0, len(history) - window) :]
        expected[3] += 2.5
        for seen, penalty in ((history, 1.3), (recent, 0.7)):
            for token in set(seen):
                expected[token] = expected[token] / penalty if expected[token] > 0 else expected[token] * penalty
        for token in set(written):
            expected[token] -= 0.25 * written.count(token) - 0.5
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def native(tiny_path):
    return NativeModel(tiny_path, ModelParams(), Layout((), (), 0, ()))


def apply_native(sampler, logits):
    records = np.zeros(len(logits), [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    records["id"], records["logit"] = range(len(logits)), logits
    array = llama_cpp.llama_token_data_array(
        records.ctypes.data_as(llama_cpp.llama_token_data_p), len(logits), -1, False
    )
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
    return records["logit"]


phrases = st.lists(st.sampled_from(["ab", "a", "abc", "abcabc" * 8, "x", "\n", "xy", "qq"]), max_size=25).map("".join)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    phrases,
    phrases,
    st.sampled_from([-1, 3, 20, 64]),
    st.integers(1, 4),
    st.sampled_from([1.0, 1.1, 1.75, 30.0]),
    st.sampled_from([[], ["\n"], ["xy", "\n", "cab"], ["qx"]]),
)
def test_dry_equals_llama_cpps(native, prompt, output, window, allowed, base, breakers):
    prompt, output = native.vocabulary.tokenize(prompt), native.vocabulary.tokenize(output)
    options = {
        "dry_multiplier": 0.8,
        "dry_base": base,
        "dry_allowed_length": allowed,
        "dry_penalty_last_n": window,
        "dry_sequence_breakers": breakers,
    }
    sampler = llama_cpp.llama_sampler_init_dry(
        llama_cpp.llama_model_get_vocab(native.pointer),
        *(0.8, base, allowed, 10000 if window == -1 else window),
        *((ctypes.c_char_p * len(breakers))(*map(str.encode, breakers)), len(breakers)),
    )
    for token in prompt:
        llama_cpp.llama_sampler_accept(sampler, token)
    for written, before, after in rows(options, prompt, output, native.vocabulary):
        for token in written[-1:]:
            llama_cpp.llama_sampler_accept(sampler, token)
        np.testing.assert_allclose(after, np.maximum(apply_native(sampler, before), -1e30), rtol=1e-4, atol=1e-5)
    llama_cpp.llama_sampler_free(sampler)

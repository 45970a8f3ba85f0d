"""Compares each filter, alone and in the chain, with llama.cpp's own samplers."""

import ctypes

import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun import ModelParams
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample import gumbel
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.sample.infill_filter import InfillFilter
from llmrun.engine.sample.sampler import Sampler
from llmrun.native.model import NativeModel
from llmrun.types.layout import Layout
from tests.support import tiny
from tests.support.fake_engine import Engine
from tests.support.fakes import FakeVocabulary, erring, fake_logits

OFF = SamplingParams(top_k=0, top_p=1.0, min_p=0.0, temperature=1.0)
RECORD = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def sampler_of(sampling, seed=0, choice=0):
    return Sampler(sampling, seed, choice, [0], FakeVocabulary())


def random_logits(seed, size, spread):
    logits = (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)
    logits[3::7] = -np.inf
    return logits


def kept_by_llama_cpp(logits, sampling, *last_samplers):
    """Runs its samplers in llama-server's order.

    Tokens at minus infinity are taken out before each, since they make the entropy of its typical-p NaN.
    """
    records = np.zeros(len(logits), RECORD)
    records["id"] = range(len(logits))
    records["logit"] = logits
    for sampler in (
        llama_cpp.llama_sampler_init_top_n_sigma(sampling.top_n_sigma),
        llama_cpp.llama_sampler_init_top_k(sampling.top_k),
        llama_cpp.llama_sampler_init_typical(sampling.typical_p, 0),
        llama_cpp.llama_sampler_init_top_p(sampling.top_p, 0),
        llama_cpp.llama_sampler_init_min_p(sampling.min_p, 0),
        llama_cpp.llama_sampler_init_xtc(sampling.xtc_probability, sampling.xtc_threshold, 0, 0),
        *last_samplers,
    ):
        records = records[records["logit"] > -np.inf]
        pointer = records.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(pointer, len(records), -1, False)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
        llama_cpp.llama_sampler_free(sampler)
        start = (ctypes.addressof(array.data.contents) - records.ctypes.data) // RECORD.itemsize  # XTC moves it
        records = records[start : start + array.size]
    return np.sort(records["id"]).astype(np.intp)


def kept(logits, sampling, *last_filters):
    candidates = Candidates(logits, float(logits.max()), (0, 0, 0))
    for stage in (*sampler_of(sampling).filters, *last_filters):
        stage.apply(candidates)
    assert candidates.peak == candidates.logits.max()
    return np.sort(candidates.tokens[candidates.logits > -np.inf])


@pytest.mark.parametrize(
    "options",
    [
        *({"typical_p": p} for p in (0, 0.2, 0.9)),
        *({"top_n_sigma": n} for n in (0.1, 1, 2.5)),
        *({"xtc_probability": 1, "xtc_threshold": threshold} for threshold in (0, 0.01, 0.1)),
    ],
    ids=str,
)
def test_a_filter_keeps_what_llama_cpps_keeps(options):
    sampling = OFF.updated(options)
    dropped = 0
    for seed in range(12):
        logits = random_logits(seed, size=(2, 50, 5000)[seed % 3], spread=(1, 3)[seed % 2])
        tokens = kept(logits, sampling)
        assert tokens.tolist() == kept_by_llama_cpp(logits, sampling).tolist()
        dropped += np.isfinite(logits).sum() - len(tokens)
    assert dropped


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.fixed_dictionaries(
        {
            "top_n_sigma": st.sampled_from([-1, 0, 1, 3]),
            "top_k": st.sampled_from([0, 40]),
            "typical_p": st.sampled_from([1, 0.9, 0.3]),
            "top_p": st.sampled_from([1, 0.95, 0.6]),
            "min_p": st.sampled_from([0, 0.05]),
            "xtc_probability": st.sampled_from([0, 1]),
            "xtc_threshold": st.sampled_from([0.005, 0.1, 0.6]),
            "temperature": st.sampled_from([0, 0.01, 0.8]),
        }
    ),
)
def test_the_chain_draws_from_what_llama_cpps_keeps(seed, options):
    """It compares draws, since top-p may leave out tokens that can't be drawn at a low temperature."""
    logits = random_logits(seed, size=5000, spread=2)
    sampling = OFF.updated(options)
    tokens = kept_by_llama_cpp(logits, sampling)
    theirs = np.full_like(logits, -np.inf)
    theirs[tokens] = logits[tokens]
    ours = sampler_of(sampling)
    unfiltered = sampler_of(OFF.updated({"temperature": sampling.temperature}))
    assert [ours.draw(logits, at) for at in range(5)] == [unfiltered.draw(theirs, at) for at in range(5)]


@pytest.mark.parametrize("varied", range(3))
def test_xtcs_coin_is_fair_over_seeds_choices_and_positions_and_apart_from_the_draw(varied):
    logits = np.log(np.array([0.6, 0.35, 0.05], np.float32))
    sampling = OFF.updated({"xtc_probability": 0.3})
    keys = [tuple(index * (part == varied) for part in range(3)) for index in range(3000)]
    tokens = np.array([sampler_of(sampling, seed, choice).draw(logits, at) for seed, choice, at in keys])
    is_excluded = np.array([gumbel.coin(key) < 0.3 for key in keys])
    assert is_excluded.mean() == pytest.approx(0.3, abs=0.03)
    assert 0 not in tokens[is_excluded]
    assert (tokens[~is_excluded] == 0).mean() == pytest.approx(0.6, abs=0.04)


def test_with_xtc_speculative_equals_plain():
    options = {"max_tokens": 60, "typical_p": 0.9, "top_n_sigma": 2}
    engine = Engine(draft_logits=erring(fake_logits, 0.2), fixed=4)
    engine.submit(1, list(b"abc"), xtc_probability=0.5, **options)
    engine.finish()
    assert engine.events[1][-1].finish.draft_tokens_accepted > 30  # so the drafter tosses the same coin
    assert engine.tokens(1) == engine.alone(1, list(b"abc"), xtc_probability=0.5, **options)
    assert engine.tokens(1) != engine.alone(1, list(b"abc"), **options)


def test_filters_that_are_off_are_not_in_the_chain():
    assert sampler_of(OFF).filters == []
    assert sampler_of(OFF.updated({"top_n_sigma": 0, "xtc_probability": 1, "xtc_threshold": 0.51})).filters == []


def test_the_infill_filter_keeps_what_llama_cpps_keeps(tiny_path):
    native = NativeModel(tiny_path, ModelParams(), Layout((), (), 0, ()))
    vocabulary = llama_cpp.llama_model_get_vocab(native.pointer)
    sampling = OFF.updated({"top_k": 40, "top_p": 0.9})  # as llama.vim sends them
    outcomes = set()
    for seed in range(300):
        logits = np.random.default_rng(seed).normal(size=native.vocabulary.size).astype(np.float32) * 2
        logits[[ord("q"), 258]] = 4 + logits[:2] / 4  # "q" is the start of the token "qq"
        tokens = kept(logits, sampling, InfillFilter(native.vocabulary)).tolist()
        assert tokens == kept_by_llama_cpp(logits, sampling, llama_cpp.llama_sampler_init_infill(vocabulary)).tolist()
        outcomes.add(tuple(tokens))
    assert {(tiny.EOS,), (ord("q"),), (258,)} < outcomes

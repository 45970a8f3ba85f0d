import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun import EngineError
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample import sampler
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.sample.sampler import Sampler
from llmrun.engine.sample.stage import Filter, LogitsProcessor
from llmrun.types.logits import top
from tests.support.fakes import FakeVocabulary

OFF = SamplingParams(top_k=0, top_p=1.0, min_p=0.0, temperature=1.0)


def draw(logits, sampling, key):
    seed, choice, position = key
    return Sampler(sampling, seed, choice, [0], FakeVocabulary()).sample(logits, position)


def random_logits(seed, size=9000, spread=3):
    return (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)


@pytest.mark.parametrize("size", [5, 4096, 50257])
@pytest.mark.parametrize("count", [1, 40, 512, 513, 60000])
def test_top_equals_a_full_sort(size, count):
    logits = random_logits(size + count, size)
    logits[-1] = 99  # beyond the last whole lane
    assert top(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.sampled_from([0, 1, 40, 700]),
    st.sampled_from([0, 0.5, 0.95, 1]),
    st.sampled_from([0, 0.05, 1]),
)
def test_truncation_follows_the_definitions(seed, top_k, top_p, min_p):
    logits = random_logits(seed)
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order].astype(np.float64) - logits.max())
    mass_before = (weights.cumsum() - weights) / weights.sum()
    kept = ((mass_before < top_p) | (top_p == 1) | (mass_before == 0)) & (weights >= min_p)
    sampling = OFF.updated({"top_k": top_k, "top_p": top_p, "min_p": min_p})
    candidates = Candidates(logits, float(logits.max()), (0, 0, 0))
    for stage in Sampler(sampling, 0, 0, [0], FakeVocabulary()).filters:
        stage.apply(candidates)
    assert set(candidates.tokens.tolist()) == set(order[kept].tolist())


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize("varied", range(3))
def test_draws_follow_the_softmax_over_seeds_choices_and_positions(temperature, varied):
    logits, draws = np.array([1.0, 0.5, 0.0, -1.0, -np.inf], np.float32), 6000
    sampling = OFF.updated({"temperature": temperature})
    counts = collections.Counter(
        draw(logits, sampling, tuple(i * (k == varied) for k in range(3))) for i in range(draws)
    )
    expected = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    assert counts[4] == 0
    assert [counts[token] / draws for token in range(5)] == pytest.approx(expected, abs=0.02)


def test_small_changes_in_the_logits_rarely_change_a_draw():
    logits = random_logits(0, spread=1)
    nudged = logits + random_logits(1, spread=0.005)
    assert sum(draw(logits, OFF, (1, 0, at)) != draw(nudged, OFF, (1, 0, at)) for at in range(300)) <= 6


def test_logits_that_are_not_numbers_give_an_error():
    with pytest.raises(EngineError, match="not finite"):
        draw(np.array([1, np.nan], np.float32), OFF, (0, 0, 0))


class NoTokenTwice(LogitsProcessor):
    @classmethod
    def build(cls, params, prompt, vocabulary):
        return cls()

    def __init__(self):
        self.seen = []

    def accept(self, token):
        self.seen.append(token)

    def apply(self, logits):
        logits[self.seen] = -np.inf


class OnlyEven(Filter):
    @classmethod
    def build(cls, params):
        return cls()

    def apply(self, candidates):
        candidates.keep_any(np.flatnonzero(candidates.tokens % 2 == 0), candidates.is_sorted)


def test_a_new_stage_needs_only_its_class_and_its_place_in_the_row(monkeypatch):
    monkeypatch.setattr(sampler, "PROCESSORS", (*sampler.PROCESSORS, NoTokenTwice))
    monkeypatch.setattr(sampler, "FILTERS", (OnlyEven, *sampler.FILTERS))
    stages = Sampler(OFF.updated({"top_k": 1}), 0, 0, [0], FakeVocabulary())
    tokens = []
    for position in range(4):
        tokens.append(stages.sample(np.arange(10, dtype=np.float32), position))
        stages.accept(tokens[-1])
    assert tokens == [8, 6, 4, 2]


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [1201, 2138, 4344, 313, 3998, 3946, 2638, 2107]),
        ({"top_k": 0}, [1349, 2212, 4320, 4085, 1015, 478, 4277, 4667]),
        ({"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 2}, [4538, 965, 1773, 4085, 1015, 922, 3203, 1750]),
    ],
)
def test_a_seed_draws_what_it_drew_in_earlier_releases(options, tokens):
    logits = (np.sin(np.arange(5000.0) ** 2) * 4).astype(np.float32)
    sampling = SamplingParams().updated(options)
    assert [draw(logits, sampling, (7, 1, position)) for position in range(8)] == tokens

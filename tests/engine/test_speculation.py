"""The choice of draft lengths, on fake devices whose steps take what real ones' do."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from llmrun.engine import core
from llmrun.engine.spec_decode import draft_model
from tests.support.fake_engine import VOCABULARY, Engine
from tests.support.fakes import erring, fake_logits

DOCUMENT = list(random.Random(0).randbytes(500))


def on_a_cpu(tokens):
    return float(np.interp(tokens, [1, 2, 4, 8, 16, 32, 64], [1, 2.5, 4.1, 3.9, 7.2, 10.5, 20]))


def on_a_gpu(tokens):
    return 1 + 0.03 * (tokens - 1)


def copying(tokens):
    """Writes the document again, with every sixtieth token changed."""
    row, at = np.zeros(VOCABULARY.size, np.float32), len(tokens) - len(DOCUMENT)
    row[(DOCUMENT[at % 500] + (at % 60 == 59)) % 256] = 50
    return row


@pytest.fixture
def speedup(monkeypatch):
    def run(cost, prompts, draft_share=0.1, first_steps=(1, 1), **options):
        """How many times as fast as without drafts the replies came, and the engine."""
        clock, noise = SimpleNamespace(now=0.0), random.Random(1)
        for module in (core, draft_model):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

        def timed(share, first):
            shares = itertools.chain([share * first], itertools.repeat(share))
            return lambda count: setattr(clock, "now", clock.now + next(shares) * cost(count) * noise.uniform(0.8, 1.2))

        engine = Engine(parallel=8, capacity=8192, budget=512, **options)
        for id, prompt in enumerate(prompts):
            engine.submit(id, prompt, max_tokens=400, temperature=0)
        while not all(engine.events[id] for id in range(len(prompts))):
            engine.step()
        left = 400 - min(len(engine.events[id]) for id in range(len(prompts)))
        engine.runner.on_step = timed(1, first_steps[0])
        if "draft_logits" in options:
            engine.draft_runner.on_step = timed(draft_share, first_steps[1])
        engine.finish()
        assert engine.tokens(0) == engine.alone(0, prompts[0], max_tokens=400, temperature=0)
        return left * cost(len(prompts)) / clock.now, engine

    return run


def last_drafts(engine):
    return [step[0].outputs - 1 for step in engine.runner.steps[-20:-3]]


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.slow
def test_lookup_that_mostly_misses_costs_next_to_nothing(speedup, streams):
    prompts = [[id] * 5 for id in range(streams)]
    assert speedup(on_a_cpu, prompts, lookup=True)[0] > 0.95
    assert speedup(on_a_cpu, prompts, lookup=True, fixed=7)[0] < 0.5


def test_a_copy_gets_long_drafts_although_short_ones_lose(speedup):
    speed, engine = speedup(on_a_cpu, [DOCUMENT], lookup=True, logits=copying)
    assert speed > 1.5
    assert max(last_drafts(engine)) >= 23


def test_a_draft_model_is_dropped_where_checking_is_dear(speedup):
    draft_logits = erring(fake_logits, 0.4)
    speed, engine = speedup(on_a_cpu, [[1, 2]], draft_logits=draft_logits)
    assert speed > 0.95 and sorted(last_drafts(engine))[-3] == 0
    assert speedup(on_a_cpu, [[1, 2]], draft_logits=draft_logits, fixed=7)[0] < 0.7


@pytest.mark.parametrize("recurrent", [False, True])
def test_where_checking_is_cheap_drafts_grow_with_their_acceptance(speedup, recurrent):
    runs = [
        speedup(on_a_gpu, [[1, 2]], 0.05, draft_logits=erring(fake_logits, share), recurrent=recurrent)
        for share in (0.9, 0.3, 0.05)
    ]
    poor, fair, good = (max(last_drafts(engine)) for _, engine in runs)
    assert poor < fair < good and good >= 11
    assert [speed > least for (speed, _), least in zip(runs, (0.95, 1.3, 3), strict=True)] == [True] * 3


def test_one_slow_step_misleads_it_only_for_a_while(speedup):
    assert speedup(on_a_cpu, [[1, 2]], first_steps=(5, 1), draft_logits=erring(fake_logits, 0.4))[0] > 0.92
    assert speedup(on_a_gpu, [[1, 2]], 0.05, first_steps=(1, 15), draft_logits=erring(fake_logits, 0.05))[0] > 2


def test_drafts_cost_a_recurrent_model_no_conversations_checkpoint():
    engine = Engine(parallel=3, spare=3, capacity=2000, budget=128, recurrent=True, lookup=True, fixed=4)
    for id in range(3):
        engine.submit(id, [id] * 40, max_tokens=50)
    engine.finish()
    assert [engine.ask([id] * 36 + [9] * 4)[0] for id in range(3)] == [32] * 3


def test_each_request_of_a_batch_gets_its_own_length(speedup):
    def either(tokens):
        return copying(tokens) if list(tokens[:9]) == DOCUMENT[:9] else fake_logits(tokens)

    _, engine = speedup(on_a_gpu, [DOCUMENT, [1] * 5], lookup=True, logits=either)
    shared = [[span.outputs - 1 for span in step] for step in engine.runner.steps[2:] if len(step) == 2]
    copier, writer = map(sum, zip(*shared, strict=True))
    assert copier > 4 * writer


def test_lookup_finds_a_recent_request_unless_the_cache_is_flushed_or_declined():
    engine, accepted = Engine(capacity=2000, budget=64, lookup=True, logits=copying, fixed=7), []
    for id in range(4):
        engine.submit(id, [id] * 500, max_tokens=50, cache_prompt=id < 3)
        engine.finish()
        accepted.append(engine.events[id][-1].finish.draft_tokens_accepted)
        if id == 1:
            engine.offload.flush()
    assert accepted[0] == accepted[2] == accepted[3] == 0 and accepted[1] > 35


def test_a_head_reads_each_cell_once_and_no_rejected_one():
    engine = Engine(capacity=1024, budget=64, head=True, fixed=3)
    _, first = engine.ask(list(range(1, 201)), max_tokens=40)
    drafts = sum(step[0].outputs - 1 for step in engine.runner.steps if step[0].outputs)
    assert drafts > 30 and sum(step[0].outputs for step in engine.head.steps) == drafts
    assert len(first) - 5 <= engine.head.computed - drafts < len(first)

    computed = engine.head.computed
    engine.ask([*first, 5, 6], max_tokens=3)
    assert engine.head.computed - computed < 12 and engine.head.unknown_rows == 0


@pytest.mark.parametrize("streams", [1, 4])
def test_with_snapshots_a_recurrent_model_computes_no_token_twice_and_copies_no_state(streams):
    def cells_beyond_drafts(snapshots):
        engine = Engine(capacity=2048, budget=64, recurrent=True, head=True, fixed=3, snapshots=snapshots)
        for id in range(streams):
            engine.submit(id, [id + 1] * 4, max_tokens=200)
        engine.finish()
        finishes = [engine.events[id][-1].finish for id in range(streams)]
        assert all(each.draft_tokens_accepted > 50 for each in finishes) and engine.runner.slow_forks == 0
        return engine.runner.computed - sum(each.draft_tokens - each.draft_tokens_accepted for each in finishes)

    assert cells_beyond_drafts(3) == streams * 203 < cells_beyond_drafts(0)


def test_a_drafter_draws_with_the_requests_noise_and_penalties():
    engine = Engine(capacity=1024, draft_logits=fake_logits, fixed=1)
    engine.submit(0, [1, 2, 3], max_tokens=101, temperature=1.5, presence_penalty=2.0, logit_bias={7: 3})
    engine.finish()
    finish = engine.events[0][-1].finish
    assert finish.draft_tokens_accepted == finish.draft_tokens >= 49

"""The choice of pieces, groups and chains, on a simulated pipeline whose stages take what real devices' do."""

import collections
import itertools
import random

import pytest

from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.pipeline.warm_up import measured_policy
from llmrun.engine.protocol import Pause
from llmrun.types.batch import StepTiming
from tests.engine.test_speculation import DOCUMENT, copying
from tests.engine.test_speculation import on_a_cpu as up_to_64_on_a_cpu
from tests.support.fake_engine import Engine
from tests.support.fakes import FakeHandle, erring, fake_logits


def by_arithmetic(tokens):
    return max(1, 0.85 * tokens)


def on_a_cpu(tokens):
    return max(up_to_64_on_a_cpu(tokens), 0.3 * tokens)


def like_a_gpu(tokens):
    return max(1, tokens / 24)


class Workers:
    """Keeps the clock of a fake engine whose steps pass equal stages in order. A token takes 1 s through them all."""

    def __init__(self, monkeypatch, cost, stages, overlaps=True, **options):
        self.now = 0.0
        free_at = [0.0] * stages
        ends = collections.deque()
        noise = random.Random(1)
        self.engine = engine = Engine(parallel=8, capacity=8192, budget=512, delay=1, **options)

        def timing_of(spans):
            stage_s = cost(sum(len(span.inputs) for span in spans)) / stages * noise.uniform(0.97, 1.03)
            at = self.now
            for stage in range(stages):
                at = free_at[stage] = max(at, free_at[stage]) + stage_s
            ends.append(at)
            if not overlaps:
                self.now = at
            return StepTiming(stages * stage_s, stage_s if overlaps else stages * stage_s)

        def wait(handle, callback):
            self.now = max(self.now, ends[0])
            callback()

        def borrow(handle, borrow=FakeHandle.borrow):
            if handle._runner is engine.runner:
                self.now = max(self.now, ends.popleft())
            return borrow(handle)

        engine.runner.timing_of = timing_of
        monkeypatch.setattr(FakeHandle, "is_ready", property(lambda _: ends[0] <= self.now))
        monkeypatch.setattr(FakeHandle, "when_ready", wait)
        monkeypatch.setattr(FakeHandle, "borrow", borrow)
        vars(engine.pipeline).update(vars(measured_policy(engine.runner, 512, 256)))
        engine.runner.steps.clear()

    def seconds_for(self, prompts, max_tokens):
        started = self.now
        for id, prompt in enumerate(prompts):
            self.engine.submit(id, prompt, max_tokens=max_tokens, temperature=0)
        self.engine.finish()
        assert self.engine.tokens(0) == self.engine.alone(0, prompts[0], max_tokens=max_tokens, temperature=0)
        return self.now - started


@pytest.fixture
def speedup(monkeypatch):
    def run(cost, prompts, max_tokens, stages=4, **options):
        """How many times as fast as with one step in flight the replies came, and the engine."""
        seconds = []
        for overlaps in (False, True):
            with monkeypatch.context() as patch:
                workers = Workers(patch, cost, stages, overlaps, **options)
                seconds.append(workers.seconds_for(prompts, max_tokens))
        return seconds[0] / seconds[1], workers.engine

    return run


CROWD = [[number] * 10 for number in range(8)]


@pytest.mark.parametrize(("cost", "least"), [(like_a_gpu, 3.2), (by_arithmetic, 3.2), (on_a_cpu, 2.8)])
def test_a_prompt_keeps_every_stage_busy(speedup, cost, least):
    speed, engine = speedup(cost, [DOCUMENT * 2], 1)
    assert speed > least and min(len(step[0].inputs) for step in engine.runner.steps[1:]) >= 64


def test_a_short_prompt_goes_in_small_pieces_only_where_arithmetic_is_the_bound(speedup):
    assert speedup(by_arithmetic, [DOCUMENT[:48]], 1)[0] > 3
    assert len(speedup(like_a_gpu, [DOCUMENT[:24]], 1)[1].runner.steps) == 1


def test_users_go_in_groups_where_arithmetic_is_the_bound(speedup):
    assert speedup(by_arithmetic, CROWD, 60)[0] > 3.5


def test_where_a_batch_is_nearly_free_users_stay_together(speedup):
    speed, engine = speedup(like_a_gpu, CROWD, 60)
    assert speed > 0.98 and {len(step) for step in engine.runner.steps[10:-10]} == {8}


@pytest.mark.parametrize("cost", [like_a_gpu, by_arithmetic, on_a_cpu])
def test_one_stage_divides_nothing(speedup, cost):
    speed, engine = speedup(cost, [DOCUMENT], 20, stages=1)
    assert speed > 0.98 and len(engine.runner.steps) == 20


@pytest.mark.parametrize("window", [False, True])
def test_a_lone_users_guesses_follow_one_another(speedup, window):
    options = {"draft_logits": erring(fake_logits, 0.3), "window": window}
    assert speedup(by_arithmetic, [[1, 2]], 300, **options)[0] > (1.7 if not window else 1)


@pytest.mark.parametrize(("cost", "least"), [(by_arithmetic, 3), (like_a_gpu, 1.5)])
def test_a_copy_is_checked_at_the_pace_of_one_stage(speedup, cost, least):
    assert speedup(cost, [DOCUMENT], 400, lookup=True, logits=copying)[0] > least


@pytest.mark.parametrize("cost", [like_a_gpu, by_arithmetic, on_a_cpu])
def test_guesses_that_mostly_miss_cost_next_to_nothing(speedup, cost):
    assert speedup(cost, [[1, 2]], 300, lookup=True)[0] > 0.97


def test_a_stream_is_not_held_up_behind_a_whole_prompt(monkeypatch):
    workers = Workers(monkeypatch, like_a_gpu, 4)
    engine = workers.engine
    engine.submit(0, [1], max_tokens=500)
    while len(engine.events[0]) < 3:
        engine.step()
    engine.submit(1, DOCUMENT * 4, max_tokens=1)
    drawn_at = {}
    while not engine.events[1]:
        engine.step()
        drawn_at.setdefault(len(engine.events[0]), workers.now)
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(drawn_at.values())]
    assert len(gaps_s) > 5 and max(gaps_s) < 1.5 * like_a_gpu(64)  # the prompt alone would take 20 s


def test_a_pause_is_answered_only_after_the_steps_in_flight():
    engine = Engine(depth=3, delay=9)
    for id in range(3):
        engine.submit(id, [id], max_tokens=50)
    while len(engine.runner.in_flight) < 3:
        engine.step()
    engine.control(Pause(retract=False))
    assert not (engine.runner.in_flight or engine.loop.has_work)


def test_a_size_that_was_unlucky_is_tried_again():
    policy = PipelinePolicy()
    for tokens in (1, 16):
        policy.observe_prompt(tokens, StepTiming(tokens, tokens / 4))
    for tokens, seconds in [(1, 100), (2, 100), (3, 100), (4, 100), (8, 8)] * 4:
        policy.observe_decode(tokens, StepTiming(seconds, seconds / 4))
    assert policy.groups(8) == 1
    for _ in range(1024):
        policy.observe_decode(8, StepTiming(8, 2))
    assert policy.groups(8) == 4


def test_guesses_on_a_sliding_window_model_cost_no_conversation_its_cache():
    def cached_tokens(depth):
        engine = Engine(2, 4, 1000, window=True, draft_logits=erring(fake_logits, 0.3), fixed=2, depth=depth, delay=3)
        texts = [engine.ask([number] * 30, max_tokens=6)[1] for number in range(3)]
        return engine.ask([*texts[0], 9])[0]

    assert cached_tokens(depth=3) >= cached_tokens(depth=1) >= 35

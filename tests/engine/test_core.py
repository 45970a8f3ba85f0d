"""The scheduler, the cache and the loop together, on a runner that checks llama.cpp's rules at every step."""

import os
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.kv import idle_cells
from llmrun.engine.protocol import EmptyDeviceCache, Failed, FlushCache, Generate, Pause, Resume
from llmrun.engine.request import Request
from tests.support.fake_engine import VOCABULARY, Engine
from tests.support.fakes import erring, fake_logits

EXAMPLES = int(os.environ.get("LLMRUN_TEST_EXAMPLES", 240))
PENALTIES = {"repetition_penalty": 1.3, "repeat_penalty": 1.2, "frequency_penalty": 0.2, "dry_multiplier": 0.8}


arrivals = st.tuples(
    st.integers(0, 30),  # the length of a start that prompts share
    st.lists(st.sampled_from(b"abc"), min_size=1, max_size=25),
    st.integers(1, 70),  # max_tokens
    st.booleans(),  # penalties
    st.integers(0, 12),  # steps until the next arrival
    st.none() | st.integers(0, 9),  # a request to cancel
    st.lists(st.sampled_from([FlushCache(), EmptyDeviceCache(), Pause(False), Pause(True), Resume()]), max_size=2),
)


drafting = st.fixed_dictionaries(
    {
        "lookup": st.booleans(),
        "draft_logits": st.sampled_from([None, erring(fake_logits, 0.3)]),
        "fixed": st.integers(1, 9),
        "head": st.booleans(),
        "snapshots": st.sampled_from([0, 3]),
    }
)
shapes = st.tuples(st.integers(1, 5), st.integers(0, 5), st.integers(60, 160), st.integers(1, 40), st.booleans())
memories = st.fixed_dictionaries(
    {"window": st.booleans(), "host_bytes": st.sampled_from([0, 100, 10000]), "attends_to_idle_cells": st.booleans()}
)
pipelines = st.just({}) | st.fixed_dictionaries({"depth": st.integers(2, 5), "delay": st.integers(1, 6)})


@mock.patch.object(idle_cells, "_TOLERATED_CELLS", 10)
@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, phases=[Phase.generate])
@given(shapes, memories, drafting, pipelines, st.lists(arrivals, max_size=10))
def test_in_any_crowd_each_request_gets_what_it_would_alone(shape, memory, drafters, pipeline, script):
    engine, expected, cancelled = Engine(*shape, **memory, **drafters, **pipeline), {}, set()
    engine.runner.top_logits = 44 if pipeline else 0  # with the penalties, that is too few for some draws
    for id, (shared, rest, max_tokens, penalised, pause, victim, controls) in enumerate(script):
        prompt, options = [ord("s")] * shared + rest, {"max_tokens": max_tokens, **(PENALTIES if penalised else {})}
        engine.submit(id, prompt, **options)
        expected[id] = engine.alone(id, prompt, **options)
        for _ in range(pause):
            engine.step()
        if victim in expected:
            engine.loop.cancel(victim)
            cancelled.add(victim)
        engine.memory.save_s = id % 2  # too slow to be worth it, every other time
        engine.copy_s = [0, 0.1, 10][pause % 3]
        engine.runner.loads_fail = pause == 7
        for control in controls:
            engine.control(control)
    engine.control(Resume())
    engine.finish()
    for id, tokens in expected.items():
        assert engine.tokens(id) == (tokens[: len(engine.tokens(id))] if id in cancelled else tokens)


def test_a_full_pool_preempts_the_youngest_and_all_finish():
    engine, preempted = Engine(capacity=100), set()
    for id in range(3):
        engine.submit(id, [id] * 10, max_tokens=80)
    for _ in range(60):
        engine.step()
        preempted |= {request.id for request in engine.scheduler.waiting if len(request.tokens) > 10}
    assert preempted == {1, 2}
    engine.finish()
    assert [len(engine.tokens(id)) for id in range(3)] == [80] * 3


def test_a_long_prompt_goes_in_chunks_beside_a_running_stream():
    engine = Engine(budget=16)
    engine.submit(0, [1], max_tokens=50)
    engine.submit(1, [2] * 100, max_tokens=1)
    for _ in range(4):
        engine.step()
    assert [[len(span.inputs) for span in step] for step in engine.runner.steps] == [[1, 15]] * 4


def test_a_prompt_is_not_starved_by_more_streams_than_a_step_holds():
    engine = Engine(parallel=7, capacity=2000, budget=4)
    for id in range(6):
        engine.submit(id, [id], max_tokens=200)
    engine.submit(6, [9] * 40, max_tokens=1)
    for _ in range(20):
        engine.step()
    assert len(engine.tokens(6)) == 1


def test_short_prompts_pass_a_long_one_which_keeps_half_of_each_step():
    engine = Engine(capacity=1000, budget=16)
    engine.submit(0, [0] * 160, max_tokens=1)
    for id in range(1, 20):
        engine.submit(id, [id] * 8, max_tokens=1)
        engine.step()
        assert len(engine.tokens(id)) == (id < 19)  # by then the long one has little left
    assert len(engine.tokens(0)) == 1


def test_a_step_with_company_is_as_small_as_the_prefill_budget_says():
    engine = Engine(capacity=1000, budget=512)
    engine.submit(0, [1], max_tokens=50)
    engine.submit(1, [2] * 600, max_tokens=1)
    engine.loop.prefill_budget.tokens = 64
    engine.step()
    assert engine.runner.computed == 64


def test_cancelling_stops_the_work_before_the_next_step():
    engine = Engine(parallel=2)
    engine.submit(0, [1])  # decoding
    engine.submit(1, [2] * 200)  # in its prompt
    engine.submit(2, [3])  # queued
    engine.step()
    for id in range(3):
        engine.loop.cancel(id)
    engine.finish()
    assert len(engine.runner.steps) == 1


def test_interleaved_conversations_each_keep_their_cache():
    engine, system = Engine(capacity=1000), [9] * 20
    histories = [system + [conversation] * 30 for conversation in range(3)]
    for id in range(9):
        history = histories[id % 3]
        engine.submit(id, history, max_tokens=5)
        engine.finish()
        cached = engine.cached(id)
        assert cached == (0 if id == 0 else 20 if id < 3 else len(history) - 4)
        history += [*engine.tokens(id), 7, 7, 7]


def test_a_first_token_and_a_last_never_wait_for_company():
    engine = Engine(step_s=0.001)
    for id in range(2):  # the second finds all but one token of its prompt cached
        engine.submit(id, [1, 2, 3], max_tokens=4)
        assert [engine.step() or len(engine.tokens(id)) for _ in range(4)] == [1, 1, 1, 4]


def test_a_request_that_fails_leaves_its_neighbours_running():
    engine = Engine()
    engine.submit(0, [1], logit_bias=dict.fromkeys(range(VOCABULARY.size), False))
    engine.submit(1, [1], max_tokens=3)
    engine.finish()
    assert [type(event) for event in engine.events[0]] == [Failed]
    assert len(engine.tokens(1)) == 3


def test_a_lone_prompts_odd_piece_comes_first():
    engine = Engine(budget=16)
    engine.submit(0, [1] * 37, max_tokens=2)
    computed = []
    for _ in range(3):
        engine.step()
        computed.append(max(map(len, engine.runner.cells)))
    assert computed == [5, 21, 37]


def test_a_request_goes_on_from_any_point_with_the_same_steps():
    def steps(command):
        request, made = Request(0, 0, command, [1, 2], VOCABULARY, 256), []
        while not (made and made[-1].finish):
            made.append(request.advance(fake_logits(request.tokens)))
        return [step._replace(finish=None) for step in made]

    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": True, "stop": ["abz", "cz", "ddz"], **PENALTIES}
    whole = steps(command := Generate("", SamplingParams().updated(options), seed=1))
    assert any(not step.logprobs for step in whole)  # some were held back, with what might have become a stop
    for count in range(1, 60):
        made = tuple((step.token, step.logprob) for step in whole[:count])
        assert steps(replace(command, made=(made,))) == whole[count:]


@pytest.mark.parametrize(("head_start", "step_tokens"), [(1, 1 + 3 * 50), (2, 32)])
def test_a_burst_starts_in_one_step_unless_that_would_stall_a_stream(head_start, step_tokens):
    engine = Engine(capacity=1000, budget=512)
    engine.submit(0, [0], max_tokens=50)
    for _ in range(head_start):
        engine.step()
    for id in range(1, 4):
        engine.submit(id, [id] * 50)
    engine.step()
    assert engine.runner.computed == head_start + step_tokens


def test_the_host_cache_keeps_its_bound_when_a_head_makes_states_larger_than_estimated():
    saved = 0
    for host_bytes in range(20, 400, 3):
        engine = Engine(capacity=60, head=True, host_bytes=host_bytes)
        for id in range(4):
            engine.submit(id, [id] * 30, max_tokens=4)
            engine.finish()
            assert engine.cache.host.size_bytes <= host_bytes
        saved += len(engine.cache.host.entries)
    assert saved

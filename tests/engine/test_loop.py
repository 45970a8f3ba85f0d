"""The scheduler, the cache and the loop together, on a runner that checks llama.cpp's rules at every step."""

import collections
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun.engine.cache import Cache
from llmrun.engine.loop import Loop
from llmrun.engine.outbox import Outbox
from llmrun.engine.protocol import Failed, Generate
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.sampling import Sampling
from tests.support.fakes import FakeRunner, FakeVocabulary, fake_logits

VOCABULARY = FakeVocabulary()
PENALTIES = {"repetition_penalty": 1.3, "repeat_penalty": 1.2, "frequency_penalty": 0.2, "dry_multiplier": 0.8}


class Engine:
    def __init__(self, sequences=4, capacity=256, budget=16, recurrent=False, step_s=1):
        self.capacity = capacity
        self.runner = FakeRunner(sequences, capacity, budget, recurrent)
        self.cache = Cache(self.runner, sequences)
        self.scheduler = Scheduler(self.cache, capacity, budget)
        self.events = collections.defaultdict(list)
        outbox = Outbox(self._record, itertools.count(step_s, step_s).__next__)  # slow steps hold nothing back
        self.loop = Loop(self.runner, self.scheduler, outbox)

    def _record(self, events):
        for id, event in events:
            self.events[id].append(event)

    def request(self, id, prompt, **options):
        command = Generate("", Sampling(ignore_eos=True).updated(options), seed=id)
        return Request(id, 0, command, prompt, VOCABULARY, self.capacity)

    def submit(self, id, prompt, **options):
        self.loop.submit([self.request(id, prompt, **options)])

    def step(self):
        self.loop.take_messages()
        if not self.scheduler.idle:
            self.loop.step()
        assert [slot.tokens for slot in self.cache.slots] == self.runner.cells
        assert {slot for slot in self.cache.slots if slot.in_use} == set(self.scheduler.running.values())

    def finish(self):
        for _ in range(20000):
            self.step()
            if self.scheduler.idle:
                return
        raise AssertionError("the requests never finished")

    def tokens(self, id):
        return [step.token for step in self.events[id]]

    def alone(self, id, prompt, **options):
        request, tokens = self.request(id, prompt, **options), []
        while True:
            step = request.advance(fake_logits(request.tokens))
            tokens.append(step.token)
            if step.finish:
                return tokens


arrivals = st.tuples(
    st.integers(0, 30),  # the length of a start that prompts share
    st.lists(st.sampled_from(b"abc"), min_size=1, max_size=25),
    st.integers(1, 70),  # max_tokens
    st.booleans(),  # penalties
    st.integers(0, 12),  # steps until the next arrival
    st.none() | st.integers(0, 9),  # a request to cancel
)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(60, 160), st.integers(1, 40), st.booleans(), st.lists(arrivals, max_size=10))
def test_in_any_crowd_each_request_gets_what_it_would_alone(sequences, capacity, budget, recurrent, script):
    engine, expected, cancelled = Engine(sequences, capacity, budget, recurrent), {}, set()
    for id, (shared, rest, max_tokens, penalised, pause, victim) in enumerate(script):
        prompt, options = [ord("s")] * shared + rest, {"max_tokens": max_tokens, **(PENALTIES if penalised else {})}
        engine.submit(id, prompt, **options)
        expected[id] = engine.alone(id, prompt, **options)
        for _ in range(pause):
            engine.step()
        if victim in expected:
            engine.loop.cancel(victim)
            cancelled.add(victim)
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
    assert [[len(span.tokens) for span in step] for step in engine.runner.steps] == [[1, 15]] * 4


def test_cancelling_stops_the_work_before_the_next_step():
    engine = Engine(sequences=2)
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
        cached = engine.events[id][-1].finish.cached_tokens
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

"""Images in the scheduler, the caches and the loop, on a fake runner and a fake projector."""

import itertools
import os
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from llmrun.engine import core
from llmrun.engine.protocol import EmptyDeviceCache, Failed, FlushCache, Pause, Resume
from tests.support.fake_engine import Engine
from tests.support.fake_vision import SLICES, FakeVision, image, rows_of
from tests.support.fakes import erring, fake_logits

EXAMPLES = int(os.environ.get("LLMRUN_TEST_EXAMPLES", 150))
CAT, DOG, MAP = image("cat", 12), image("dog", 12), image("map", 5, tiles=3)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each reading of the loop's clock takes a tick, and a test may add to that."""
    ticks = SimpleNamespace(count=itertools.count(), added=0)
    monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: (next(ticks.count) + ticks.added) * 1e-9))
    return ticks


def slow_slices(clock):
    def add():
        clock.added += 30

    return add


arrivals = st.tuples(
    st.lists(st.sampled_from([CAT, DOG, MAP, "abc", "a longer text"]), max_size=4),
    st.integers(1, 40),  # max_tokens
    st.booleans(),  # cache_prompt
    st.integers(0, 6),  # steps until the next arrival
    st.none() | st.integers(0, 7),  # a request to cancel
    st.lists(st.sampled_from([FlushCache(), EmptyDeviceCache(), Pause(False), Pause(True), Resume()]), max_size=2),
)
engines = st.fixed_dictionaries(
    {
        "parallel": st.integers(1, 4),
        "spare": st.integers(0, 4),
        "capacity": st.integers(120, 200),
        "budget": st.integers(12, 30),
        "recurrent": st.booleans(),
        "window": st.booleans(),
        "host_bytes": st.sampled_from([0, 10000]),
        "lookup": st.booleans(),
        "head": st.booleans(),
        "draft_logits": st.sampled_from([None, erring(fake_logits, 0.3)]),
        "fixed": st.just(3),
    }
)
pipelines = st.just({}) | st.fixed_dictionaries({"depth": st.integers(2, 4), "delay": st.integers(1, 4)})


def test_in_any_crowd_with_images_each_request_gets_what_it_would_alone(clock):
    @settings(max_examples=EXAMPLES, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(engines, pipelines, st.booleans(), st.sampled_from([1, 2**20]), st.lists(arrivals, max_size=8))
    def check(options, pipeline, is_causal, cache_bytes, script):
        vision = FakeVision(is_causal, cache_bytes)
        vision.between_slices = slow_slices(clock)
        engine = Engine(**options, **pipeline, vision=vision)
        expected, cancelled = {}, set()
        for id, (parts, max_tokens, cache_prompt, pause, victim, controls) in enumerate(script):
            cells = engine.submit_images(id, [*parts, "?"], max_tokens=max_tokens, cache_prompt=cache_prompt)
            expected[id] = engine.alone(id, cells, max_tokens=max_tokens)
            for _ in range(pause):
                engine.step()
            if victim in expected:  # this and the controls are taken between the slices of an image, if there is one
                engine.loop.cancel(victim)
                cancelled.add(victim)
            for control in controls:
                engine.loop.call(-1, lambda control=control: engine.control(control))
            if engine.loop.has_work:
                vision.send_pixels()
                engine.loop.step()
        engine.loop.take_messages()
        engine.control(Resume())
        engine.finish()
        for id, tokens in expected.items():
            assert engine.tokens(id) == (tokens[: len(engine.tokens(id))] if id in cancelled else tokens)
        ends = [rows_of(each, tile).tolist() for each in (CAT, DOG, MAP) for tile in range(each.height)]
        for span in (span for step in engine.runner.steps for span in step if not span.is_causal):
            assert any(rows[-len(span.inputs) :] == span.inputs.tolist() for rows in ends)

    check()


def test_streams_go_on_between_the_slices_of_an_image(clock):
    vision = FakeVision()
    engine = Engine(vision=vision)
    engine.submit(0, [1], max_tokens=200)
    drawn = []
    vision.between_slices = lambda: (slow_slices(clock)(), drawn.append(len(engine.tokens(0))))
    engine.submit_images(1, [CAT, "?"], max_tokens=1)
    engine.finish()
    assert len(drawn) == SLICES and all(1 < later - earlier < 30 for earlier, later in itertools.pairwise(drawn))


def test_a_crowd_encodes_its_image_once_wherever_the_prompts_have_it():
    vision = FakeVision()
    engine = Engine(parallel=8, vision=vision)
    for id in range(8):
        engine.submit_images(id, ["abc"[id % 3], MAP, str(id)], max_tokens=2)
    engine.finish()
    assert vision.encoded == ["map"] * 3
    engine.submit_images(8, ["a", MAP, "0"], max_tokens=2, cache_prompt=False)
    engine.finish()
    engine.control(FlushCache())
    engine.submit_images(9, ["a", MAP, "0"], max_tokens=2)
    engine.finish()
    assert vision.encoded == ["map"] * 9


def test_images_are_encoded_in_their_requests_order():
    vision = FakeVision()
    engine = Engine(vision=vision)
    engine.submit_images(0, [MAP, "?"], max_tokens=1)
    engine.submit_images(1, [image("chart", 5, tiles=2), "?"], max_tokens=1)
    engine.finish()
    assert vision.encoded == ["map"] * 3 + ["chart"] * 2


def test_a_cancellation_stops_the_encoder_after_a_slice():
    vision = FakeVision()
    engine = Engine(vision=vision)
    slices = []
    vision.between_slices = lambda: (slices.append(1), engine.loop.cancel(0))
    engine.submit_images(0, [MAP, "?"])
    engine.finish()
    assert (slices, vision.encoded) == ([1], [])


@pytest.mark.parametrize("is_on_gpu", [True, False])
def test_a_gpu_that_fails_leaves_the_image_to_the_cpu_and_a_cpu_fails_only_that_request(is_on_gpu):
    vision = FakeVision()
    vision.is_on_gpu = is_on_gpu
    vision.failures = 1
    engine = Engine(vision=vision)
    engine.submit_images(0, [CAT, "?"], max_tokens=2)
    engine.submit(1, [1], max_tokens=30)
    engine.finish()
    assert isinstance(engine.events[0][-1], Failed) != is_on_gpu and len(engine.tokens(1)) == 30


def test_the_time_to_encode_counts_towards_storing_a_prefix(own_home, monkeypatch):
    monkeypatch.delenv("_LLMRUN_DISK_LEAST_S")
    for encode_s, stored in ((0.1, 0), (5, 1)):
        engine = Engine(vision=FakeVision(), disk_bytes=2**20)
        monkeypatch.setattr(
            engine.saver, "note_encoded", lambda cells, _, note=engine.saver.note_encoded, s=encode_s: note(cells, s)
        )
        engine.submit_images(0, [CAT, "?"], max_tokens=2)
        engine.finish()
        engine.saver.finish()
        assert len(engine.disk.entries) == stored


def test_another_question_about_a_large_image_goes_on_from_the_images_end():
    engine = Engine(capacity=2000, budget=256, recurrent=True, vision=FakeVision())
    for id, question in enumerate(["What is in this image?", "Name all of its colours."]):
        engine.submit_images(id, ["See: ", image("poster", 600), question], max_tokens=1)
        engine.finish()
    assert engine.cached(1) == 605


def test_an_idle_chat_is_trimmed_to_the_start_of_an_image_and_not_into_it():
    engine = Engine(capacity=100, vision=FakeVision())
    engine.submit_images(0, ["a" * 40, image("poster", 40), "?"], max_tokens=1)
    engine.finish()
    engine.ask([1] * 30, max_tokens=1)
    assert sorted(len(slot.keys) for slot in engine.cache.pool.slots)[-2:] == [30, 40]

import itertools
from types import SimpleNamespace

import pytest

from llmrun import ModelError
from llmrun.engine.kv import offload
from llmrun.engine.protocol import Failed, Pause, Resume
from tests.support.fake_engine import Engine

PROMPT = [1] * 100


@pytest.fixture
def engine():
    engine = Engine()
    engine.ask(PROMPT)
    return engine


@pytest.mark.parametrize(("save_s", "cached"), [(0.4, 99), (0.6, 0)])
def test_the_cache_is_kept_where_that_beats_computing_it_again(engine, save_s, cached):
    engine.memory.save_s = save_s
    engine.offload.release(token_s=0.01)
    assert not engine.runner.is_open
    assert engine.ask(PROMPT)[0] == cached


@pytest.mark.parametrize(("next_prompt", "cached"), [(PROMPT, 99), ([2] * 10, 0)])
def test_a_slow_restore_is_only_for_a_request_that_gains_by_it(engine, monkeypatch, next_prompt, cached):
    monkeypatch.setattr(offload, "time", SimpleNamespace(perf_counter=itertools.count(0, 3).__next__))
    engine.offload.release(token_s=0.1)
    engine.ask(next_prompt, max_tokens=1)
    assert (engine.cached(1), engine.cache.pool.used) == (cached, len(next_prompt))


def test_beyond_the_bound_the_oldest_is_dropped(engine, monkeypatch):
    engine.ask([2] * 100)
    monkeypatch.setattr(offload, "MOST_BYTES", 110)
    engine.offload.release(token_s=1)
    assert (engine.ask([2] * 100)[0], engine.ask(PROMPT)[0]) == (99, 6)


def test_a_full_disk_costs_only_the_cache(engine, monkeypatch):
    def refuse(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(engine.memory, "save", refuse)
    engine.offload.release(token_s=1)
    assert not engine.runner.is_open and engine.ask(PROMPT)[0] == 0


def test_while_the_memory_is_gone_requests_fail_and_paused_ones_stay_paused(engine):
    engine.offload.release(token_s=1)
    engine.memory.has_room = False
    engine.submit(1, PROMPT)
    engine.finish()
    assert [type(event) for event in engine.events[1]] == [Failed]

    engine.control(Pause(retract=False))
    engine.submit(2, PROMPT, max_tokens=2)
    engine.step()
    with pytest.raises(ModelError):
        engine.control(Resume())
    assert engine.loop.paused
    engine.memory.has_room = True
    engine.control(Resume())
    engine.finish()
    assert engine.cached(2) == 99

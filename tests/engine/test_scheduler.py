"""The scheduler's side of a step: keys apart from tokens, and outputs in order."""

from types import SimpleNamespace

import pytest

from tests.support.fake_engine import Engine

NO_DRAFTS = SimpleNamespace(propose=lambda *_: {}, extend=lambda *_: ())


def test_the_cache_compares_all_64_bits_of_the_keys_and_not_the_tokens():
    engine = Engine()
    for id, content in enumerate([1, 2, 1]):
        request = engine.request(id, [7] * 40, max_tokens=1)
        for cell in range(10, 30):  # as an image's cells would be: the same placeholder, and a hash of the content
            request.keys[cell] -= content << 32
        engine.loop.submit([request])
        engine.finish()
    assert [engine.cached(id) for id in range(3)] == [0, 10, 39]


def test_each_step_is_followed_by_its_own_output():
    engine = Engine()
    scheduler = engine.scheduler
    scheduler.waiting.append(engine.request(0, [1, 2, 3]))
    first = scheduler.schedule(16, NO_DRAFTS)
    assert scheduler.schedule(16, NO_DRAFTS) is None
    output = engine.runner.submit(first.batch).borrow()
    [(_, step)] = scheduler.update_from_output(first, output)

    second = scheduler.schedule(16, NO_DRAFTS)
    assert [(span.start, span.inputs) for span in second.batch] == [(3, [step.token])]
    with pytest.raises(RuntimeError, match="in flight"):
        scheduler.update_from_output(first, output)


def test_a_prompt_that_gets_no_reply_stays_cached_to_its_end():
    engine = Engine(recurrent=True)
    engine.submit(0, [1] * 30, max_tokens=0)
    engine.finish()
    assert engine.ask([1] * 30 + [2, 3])[0] == 30

"""What is reused, by which the fake runner counts as computed."""

import itertools

import pytest

from tests.support.fake_engine import Engine

either_kind = pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "recurrent"])
SYSTEM = list(range(100, 200))


@either_kind
def test_a_crowd_computes_and_holds_its_system_prompt_once(recurrent):
    engine = Engine(parallel=8, capacity=400, recurrent=recurrent)  # half of what eight copies would take
    for id in range(8):
        engine.submit(id, SYSTEM + [id] * 10, max_tokens=20)
    most_running = 0
    while engine.step() or not engine.scheduler.idle:
        most_running = max(most_running, len(engine.scheduler.running))
    assert [engine.cached(id) for id in range(8)] == [0] + [100] * 7
    assert (engine.runner.computed, most_running) == (100 + 8 * (10 + 19), 8)


@either_kind
def test_choices_share_even_a_short_prompt(recurrent):
    engine = Engine(recurrent=recurrent)
    for id in range(4):
        engine.submit(id, [1] * 6, max_tokens=1)
    engine.finish()
    assert engine.runner.computed == 6 + 3


def test_a_follower_goes_on_alone_when_its_leader_is_cancelled():
    engine = Engine()
    for id in range(2):
        engine.submit(id, [*SYSTEM, id], max_tokens=3)
    engine.step()
    engine.loop.cancel(0)
    engine.finish()
    assert engine.tokens(1) == engine.alone(1, [*SYSTEM, 1], max_tokens=3)
    assert engine.runner.computed == 101 + 2


def test_others_pass_a_follower_but_leave_it_its_place():
    engine = Engine(parallel=3)
    for id, prompt in enumerate([[*SYSTEM, 0], [*SYSTEM, 1], [2], [3]]):
        engine.submit(id, prompt, max_tokens=30)
    for _ in range(12):
        engine.step()
    assert [request.id for request in engine.scheduler.running] == [0, 2, 1]


def test_without_cache_prompt_nothing_is_reused():
    engine = Engine()
    engine.ask(SYSTEM)
    engine.submit(1, SYSTEM, max_tokens=1, cache_prompt=False)
    engine.finish()
    assert engine.cached(1) == 0


@pytest.mark.parametrize("shape", [{"capacity": 135}, {"parallel": 1, "spare": 2}], ids=["cells", "sequences"])
def test_the_least_recently_used_goes_first(shape):
    engine = Engine(**shape)
    old, unused, recent, new = ([letter] * 40 for letter in range(4))
    for prompt in (old, unused, recent, old, new):
        engine.ask(prompt)
    assert [engine.ask(prompt)[0] for prompt in (new, old, recent)] == [39] * 3
    assert engine.ask(unused)[0] < 5


def test_a_long_shared_start_does_not_cost_a_short_conversation_its_own_part():
    engine, start = Engine(capacity=1000, budget=64), [5] * 500
    _, first = engine.ask(start + [1] * 30)
    engine.ask(start + [2] * 30)
    assert engine.ask([*first, 7])[0] == len(first) - 1


def test_a_recurrent_model_comes_back_to_where_turns_usually_part():
    engine = Engine(capacity=4000, budget=64, recurrent=True)
    prompt = [*SYSTEM * 6, 1, 2, 3]
    _, whole = engine.ask(prompt, max_tokens=150)
    assert engine.ask([*whole[:-3], 7, 7])[0] == len(prompt) + 128  # the reply's end came back changed
    assert engine.ask([*prompt[:-3], 7, 7])[0] == len(prompt) - 8  # the reasoning was dropped, with its opening
    assert engine.ask([*prompt[:-100], 7, 7])[0] == len(prompt) - 256  # another question about the document
    assert [engine.ask([*prompt[:50], *[end] * 20])[0] for end in (7, 8, 9)] == [0, 50, 50]  # a system prompt shows


@pytest.mark.parametrize("keeps_replies", [True, False])
@pytest.mark.parametrize(
    ("parallel", "spare", "chats", "at_once"), [(8, 8, 7, 1), (8, 8, 8, 8), (2, 3, 2, 2), (1, 3, 2, 1)]
)
@pytest.mark.slow
def test_a_recurrent_models_few_sequences_go_to_what_each_next_turn_needs(
    parallel, spare, chats, at_once, keeps_replies
):
    engine = Engine(parallel, spare, capacity=20000, budget=256, recurrent=True)
    histories, ids = [[] for _ in range(chats)], itertools.count()
    for turn, first in itertools.product(range(4), range(0, chats, at_once)):
        asked = {next(ids): chat for chat in range(first, first + at_once)}
        for id, chat in asked.items():
            engine.submit(id, [*histories[chat], *[chat] * (30 if turn else 520), 200, 201], max_tokens=70)
        engine.finish()
        for id, chat in asked.items():
            assert engine.cached(id) >= len(histories[chat]) - (80 if keeps_replies else 8)
            histories[chat] += [chat] * (30 if turn else 520) + [200, 201, *engine.tokens(id)] * keeps_replies

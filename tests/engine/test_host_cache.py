"""What the host's RAM keeps where sequences are few, or where idle cells would slow attention."""

import itertools

import pytest

from llmrun.engine.kv import host_cache
from llmrun.engine.kv.slot import SlotKind
from llmrun.engine.protocol import EmptyDeviceCache, FlushCache
from tests.support.fake_engine import Engine

either_kind = pytest.mark.parametrize("kind", [{"recurrent": True}, {"window": True}], ids=["recurrent", "window"])
SLOW_LINK_S = 1000


def small(parallel=1, spare=0, host_bytes=10**5, **options):
    return Engine(parallel, spare, capacity=4000, budget=256, host_bytes=host_bytes, **options)


def price_copies(engine, copy_s):
    """Makes a copy's time depend on its bytes and its ranges."""
    engine.cache.host._costs = engine.cache.host._costs._replace(copy_s=copy_s)


@either_kind
@pytest.mark.parametrize(("parallel", "spare"), [(1, 0), (2, 1)])
@pytest.mark.parametrize("dropped", [0, 3, 72], ids=["nothing", "the reply's end", "the reply"])
def test_more_conversations_than_sequences_each_reuse_their_last_turn(kind, parallel, spare, dropped):
    engine = small(parallel, spare, **kind)
    histories = [[] for _ in range(4)]
    for _, chat in itertools.product(range(3), range(4)):
        cached, whole = engine.ask([*histories[chat], *[chat] * 100, 200, 201], max_tokens=70)
        assert cached >= len(histories[chat]) - 8
        histories[chat] = whole[: len(whole) - dropped]


@either_kind
def test_one_conversation_in_one_sequence_copies_only_partial_states(kind):
    engine = small(**kind)
    history = []
    for _ in range(4):
        cached, _ = engine.ask([*history, *[1] * 100, 200], max_tokens=100)
        assert cached >= len(history) - 8
        history += [1] * 100  # the reasoning is dropped
    assert set(engine.runner.saves) == {"partial"}


@either_kind
def test_a_free_sequence_is_used_before_the_host(kind):
    engine = small(spare=3, **kind)
    engine.ask([1] * 100, max_tokens=100)
    assert (engine.runner.saves, engine.ask([1] * 95 + [2])[0]) == ([], 92)


@either_kind
def test_over_a_slow_link_nothing_is_copied_and_checkpoints_take_sequences(kind):
    engine = small(spare=1, **kind)
    engine.copy_s = SLOW_LINK_S
    for chat in range(3):
        engine.ask([chat] * 100)
    assert (engine.ask([2] * 95 + [7])[0], engine.runner.saves) == (92, [])


def test_a_recurrent_state_is_saved_over_a_link_however_interleaved_the_cells_are():
    engine = small(parallel=2, recurrent=True)
    price_copies(engine, lambda size_bytes, ranges: 0.1 * ranges)
    for turn in range(3):
        for chat in range(2):
            engine.submit(2 * turn + chat, [chat] * 100 * (turn + 1), max_tokens=30)
        engine.finish()
    assert [engine.cached(id) for id in (4, 5)] == [192, 192]


def test_an_earlier_turn_does_not_stand_in_for_the_latest_once_its_checkpoint_is_spare():
    engine = small(recurrent=True)
    price_copies(engine, lambda size_bytes, ranges: size_bytes / 1000)  # a tenth of computing the cells
    for prompt in ([1] * 500, [2] * 30, [1] * 540, [2] * 30):
        engine.ask([*prompt, 200])
    for entry in engine.cache.host.entries:
        if entry.kind is SlotKind.SPARE:  # a full cache drops these first
            engine.cache.host.drop(entry)
    assert engine.ask([1] * 580)[0] == 533


def test_the_copy_of_a_turn_that_has_been_continued_makes_room_first():
    engine = small(host_bytes=1000, recurrent=True)  # for three copies
    lengths = [230] * 3
    for chat in (0, 1, 2, 1, 2, 1, 0):
        cached, _ = engine.ask([*[chat] * (lengths[chat] + 20), 200], max_tokens=30)
        assert cached == (lengths[chat] - 7 if lengths[chat] > 230 else 0)
        lengths[chat] += 20


def test_a_reply_that_the_conversation_went_on_without_is_not_copied_whole():
    engine = small(spare=3, recurrent=True)
    price_copies(engine, lambda size_bytes, ranges: size_bytes / 1000)
    for turn in range(5):
        engine.ask([*[1] * (500 + 40 * turn), 200], max_tokens=30)
    assert "whole" not in engine.runner.saves


def test_a_request_that_was_sent_back_to_the_queue_keeps_its_prompts_checkpoint():
    engine = small(spare=1, recurrent=True)
    engine.copy_s = SLOW_LINK_S
    engine.submit(0, [1] * 100, max_tokens=40)
    for _ in range(20):
        engine.step()
    engine.scheduler.retract()
    engine.finish()
    assert engine.ask([1] * 98 + [2] * 10)[0] == 92


def test_the_checkpoint_of_a_repeated_prompt_is_saved_when_it_is_evicted():
    engine = small(spare=1, recurrent=True)
    for chat in (1, 1, 2, 3, 4, 5):
        engine.ask([chat] * 100, max_tokens=20)
    assert engine.ask([1] * 98 + [7] * 10)[0] == 92


@pytest.mark.parametrize("spare", [0, 2])
def test_a_new_question_after_a_tool_loop_reuses_all_before_the_loops_reasoning(spare):
    engine = small(spare=spare, host_bytes=40, recurrent=True)  # for five checkpoints
    history = []
    for question in range(3):
        cached, loop = engine.ask([*history, *[question] * 60, 200])
        assert cached >= len(history) - 30 - 8
        for _ in range(6):  # a tool's result comes after the reply as it was
            _, loop = engine.ask([*loop, *[9] * 20, 200])
        history += [*[question] * 60, *[8] * 30]


def test_checkpoints_are_as_far_apart_as_makes_each_pay():
    engine = small(recurrent=True)
    engine.copy_s = 0.09  # as long as 9 tokens take, so that 180 pay for saving and loading what is seldom used
    _, whole = engine.ask([1] * 200, max_tokens=400)
    assert len(engine.runner.saves) == 3
    assert engine.ask([*whole[:-3], 7])[0] == 200 + 2 * 192


def test_a_checkpoint_leaves_the_only_spare_sequence_to_drafts():
    engine = small(spare=1, recurrent=True, lookup=True, fixed=3)
    engine.ask([97, 98, 99, 100, 101] * 20, max_tokens=100)
    assert any(span.outputs > 1 for step in engine.runner.steps for span in step)


def test_a_sliding_window_model_drafts_without_a_spare_sequence_and_computes_nothing_twice():
    engine = small(window=True, lookup=True, fixed=3)
    engine.ask([97, 98, 99, 100, 101] * 20, max_tokens=100)
    replying = [span for step in engine.runner.steps for span in step if span.start >= 100]
    assert any(span.outputs > 1 for span in replying)
    assert all(span.outputs == len(span.inputs) for span in replying)


@pytest.mark.parametrize("limit", ["plan", "free RAM"])
def test_the_oldest_state_makes_room(limit, monkeypatch):
    engine = small(host_bytes=250 if limit == "plan" else 10**5, recurrent=True)
    if limit == "free RAM":
        monkeypatch.setattr(host_cache, "free_ram_bytes", lambda: 500 - engine.cache.host.size_bytes)
    histories = [engine.ask([chat] * 100)[1] for chat in range(4)]
    assert [engine.ask([*histories[chat], 7])[0] for chat in (2, 0)] == [104, 0]


@pytest.mark.parametrize(("control", "cached"), [(FlushCache(), 0), (EmptyDeviceCache(), 104)])
def test_flushing_forgets_the_host_cache_and_emptying_moves_it_to_the_disk(control, cached):
    engine = small(recurrent=True)
    engine.memory.save_s = SLOW_LINK_S
    histories = [engine.ask([chat] * 100)[1] for chat in range(2)]
    engine.control(control)
    assert all(hasattr(entry.state.data, "filename") for entry in engine.cache.host.entries)
    assert engine.ask([*histories[0], 7])[0] == cached


@pytest.mark.parametrize("kind", [{}, {"recurrent": True}], ids=["attention", "hybrid"])
def test_a_finished_conversation_leaves_the_pool_for_a_new_one_and_comes_back(kind):
    engine = small(4, 8, attends_to_idle_cells=True, **kind)
    _, long = engine.ask([1] * 3000)
    used = []
    engine.runner.on_step = lambda _: used.append(engine.runner.used)
    engine.ask([2] * 50)
    assert max(used) == 54
    assert engine.ask([*long, 7])[0] == 3004


def test_a_next_turn_and_short_conversations_copy_nothing():
    engine = small(4, 8, attends_to_idle_cells=True)
    engine.ask([2] * 500)
    _, long = engine.ask([1] * 3000)
    assert (engine.ask([*long, 7])[0], engine.runner.saves) == (3004, [])


def after_a_chat_beside_a_long_one():
    engine = small(4, 8, attends_to_idle_cells=True)
    engine.submit(0, [1] * 3000, max_tokens=30)
    for _ in range(15):
        engine.step()
    engine.submit(1, [2] * 50, max_tokens=60)
    engine.finish()
    return engine


def test_a_conversation_that_began_beside_a_long_one_moves_down_when_that_ends():
    engine = after_a_chat_beside_a_long_one()
    assert engine.runner.saves == ["whole", "whole"]
    assert [(len(slot.keys), slot.cells_below) for slot in engine.cache.pool.slots if slot.keys] == [(109, 0)]
    assert engine.tokens(1) == engine.alone(1, [2] * 50, max_tokens=60)


def test_a_conversation_stays_where_it_is_if_ram_has_no_room_for_its_copy(monkeypatch):
    monkeypatch.setattr(host_cache, "free_ram_bytes", lambda: 10)
    engine = after_a_chat_beside_a_long_one()
    assert engine.runner.saves == []


@pytest.mark.parametrize(("side_requests", "cached"), [(3, 3004), (40, 0)])
def test_over_a_slow_link_a_conversation_outlasts_a_few_side_requests(side_requests, cached):
    engine = small(4, 60, attends_to_idle_cells=True)
    engine.copy_s = SLOW_LINK_S
    _, long = engine.ask([1] * 3000)
    for side in range(side_requests):
        engine.ask([2 + side] * 10, max_tokens=1)
    assert engine.ask([*long, 7])[0] == cached


@pytest.mark.parametrize("is_on_cpu", [False, True])
def test_on_a_cpu_even_a_short_idle_chat_leaves_the_pool_and_stays_cached(is_on_cpu):
    engine = Engine(capacity=1024, host_bytes=10000, attends_to_idle_cells=True, is_on_cpu=is_on_cpu)
    _, first = engine.ask([1] * 100)
    engine.ask([2] * 20)
    assert engine.cache.pool.used == (24 if is_on_cpu else 128)
    assert engine.ask([*first, 3])[0] == 104

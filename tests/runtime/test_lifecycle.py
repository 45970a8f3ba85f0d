"""The lifecycle's state machine, against fake engines. `World` checks its promises at every message."""

import collections
import math
import random

import pytest

from llmrun.errors import BusyError
from llmrun.runtime.lifecycle import messages as m
from llmrun.runtime.lifecycle.state import Phase
from tests.support.lifecycle_world import CACHE_BYTES, WORKER_WAIT_S, World

SEEDS = 300
STEPS = 400


def act_as_a_caller(world, rng):
    timeout_s = rng.choice([0, 0, 0.5, 30, math.inf])
    actions = {
        lambda: world.generate(rng.randint(1, 12), rng.choice([1, 1, 3])): 12,
        lambda: world.generate(prompt="poison"): 0.3,
        lambda: world.generate(only_for=world.state.spec.file.weights): 1,
        world.count_tokens: 2,
        lambda: world.calls and world.cancel(rng.choice(world.calls[-8:])): 4,
        lambda: world.call(m.LoadModel()): 1,
        lambda: world.call(m.GetMemory()): 1,
        lambda: world.call(rng.choice([m.Flush, m.Empty, m.Unload])(timeout_s)): 5,
        lambda: world.reload(timeout_s, rng.random() < 0.2, vocabulary=rng.randint(0, 1), fits=rng.random() < 0.7): 2,
        lambda: world.call(m.PauseGeneration(rng.choice(["in_place", "retract", "abort"]))): 2,
        lambda: world.call(m.ResumeGeneration()): 4,
        lambda: world.post(m.SetIdleUnload(rng.choice([0, 2, math.inf]))): 0.5,
        lambda: world.post(m.UnloadWhenIdle()): 0.5,
    }
    rng.choices(list(actions), list(actions.values()))[0]()


def cause_a_fault(world, rng):
    match rng.choice(["crash", "crash", "worker", "file", "memory", "new worker"]):
        case "crash" if world.engine:
            world.engine.has_crashed = True
        case "worker":
            world.has_worker = False
        case "file":
            world.write_file(rng.choice(list(world.files)), vocabulary=rng.randint(0, 1), fits=rng.random() < 0.9)
        case "memory":
            world.is_memory_taken = not world.is_memory_taken
        case "new worker":
            world.new_workers = ("C",)


def live_at_random(seed):
    rng = random.Random(seed)
    world = World(idle_empty=rng.choice([None, 1]), worker_wait=rng.choice([0, 5, 5, WORKER_WAIT_S]))
    busyness = rng.choice([0.5, 2, 6])
    actions = {
        lambda: act_as_a_caller(world, rng): busyness,
        lambda: cause_a_fault(world, rng): rng.choice([0.2, 1]),
        lambda: setattr(world, "has_worker", True): 0.5,
        lambda: world.inbox and world.read_one(): 6,
        world.read_all: 6,
        lambda: world.engine and world.engine.step(): 10,
        lambda: world.jobs and world.finish_job(rng.choice(world.jobs)): 3,
        lambda: world.wait(rng.choice([0.1, 0.5, 4])): 2,
    }
    for action in rng.choices(list(actions), list(actions.values()), k=STEPS):
        action()
    if rng.random() < 0.5:
        world.call(m.Close())
        act_as_a_caller(world, rng)
    else:
        world.is_memory_taken = False
        world.call(m.ResumeGeneration())
    world.finish(*(call for call in world.calls if not call.is_cancelled))
    world.finish(world.call(m.Close()))
    world.run_until(lambda: world.engine is None)
    return world


def test_the_promises_hold_whatever_happens():
    phases = set()
    texts = collections.Counter()
    for seed in range(SEEDS):
        try:
            world = live_at_random(seed)
        except AssertionError as error:
            error.add_note(f"The seed was {seed}.")
            raise
        phases |= world.phases
        texts.update([*world.log, *(str(call.error) for call in world.calls)])
    assert phases == set(Phase)
    rare = ["is given up", "began on the old weights", "another vocabulary", "again either", "moves", "waited", "taken"]
    assert [each for each in rare if not any(each in text for text in texts)] == []


def streaming(world, tokens=20):
    reply = world.generate(tokens)
    world.run_until(lambda: reply.tokens)
    return reply


def waiting_world():
    world = World()
    world.finish(world.call(m.LoadModel()))
    world.has_worker = False
    world.reach(Phase.WAITING)
    return world


@pytest.mark.parametrize("is_reload_first", [True, False])
def test_a_reply_that_loses_a_worker_ends_on_the_old_weights_and_then_the_reload_runs(is_reload_first):
    world = World()
    reply = streaming(world)
    if is_reload_first:
        reload = world.reload()
    world.has_worker = False
    world.reach(Phase.WAITING)
    if not is_reload_first:
        reload = world.reload()
    later = world.generate()
    world.has_worker = True
    world.finish(reply, reload, later)
    assert (reply.tokens, reload.value, later.tokens) == ([1] * 20, True, [2] * 5)


def test_a_file_that_is_replaced_fails_begun_replies_and_serves_the_rest_whole():
    world = World()
    begun = streaming(world)
    world.write_file("f.gguf")
    world.engine.has_crashed = True
    queued = world.generate()
    world.finish(begun, queued)
    assert "has changed" in str(begun.error) and set(begun.tokens) == {1}
    assert (queued.tokens, queued.outline.text_lead) == ([2] * 5, "2")


def test_a_pause_and_an_emptying_while_waiting_hold_for_the_next_engine():
    world = waiting_world()
    reply = world.generate()
    pause = world.call(m.PauseGeneration("in_place"))
    empty = world.call(m.Empty(0))
    world.read_all()
    assert pause.is_answered and empty.value is None and world.state.is_emptied
    world.has_worker = True
    world.run_until(lambda: world.state.phase is Phase.READY and world.state.is_emptied)
    assert world.engine.pause and not world.engine.has_cache and not reply.tokens
    world.finish(world.call(m.ResumeGeneration()), reply)
    world.finish(empty := world.call(m.Empty(0)))
    assert empty.value == CACHE_BYTES


def test_an_unload_while_waiting_waits_for_requests_and_for_nothing_else():
    world = waiting_world()
    reply = world.generate()
    unload = world.call(m.Unload(30))
    world.read_all()
    world.wait(10)
    assert not unload.is_answered
    world.has_worker = True
    world.finish(unload)
    assert (len(reply.tokens), unload.error, world.state.phase) == (5, None, Phase.UNLOADED)

    world = waiting_world()
    unload = world.call(m.Unload(0))
    world.read_all()
    assert (unload.value, world.state.phase) == (None, Phase.UNLOADED)


@pytest.mark.parametrize("phase", [Phase.LOADING, Phase.READY, Phase.RECOVERING, Phase.WAITING])
@pytest.mark.parametrize("timeout_s", [0, 3])
def test_a_control_is_refused_on_time_in_every_phase(phase, timeout_s):
    world = World()
    if phase in (Phase.RECOVERING, Phase.WAITING):
        streaming(world)
        world.has_worker = False
    else:
        world.generate()
    world.reach(phase)
    calls = [world.reload(timeout_s), *(world.call(each(timeout_s)) for each in (m.Flush, m.Empty, m.Unload))]
    world.read_all()
    world.wait(timeout_s)
    assert all(isinstance(call.error, BusyError) and "busy with 1 request" in str(call.error) for call in calls)


@pytest.mark.parametrize("is_reload_first", [True, False])
def test_a_worker_that_returns_as_a_reload_starts_cancels_neither(is_reload_first):
    world = waiting_world()
    world.run_until(lambda: world.jobs)
    world.has_worker = True
    if is_reload_first:
        reload = world.reload()
    world.finish_job(world.jobs[-1])
    if not is_reload_first:
        reload = world.reload()
    world.finish(reload)
    assert (reload.value, world.state.phase, world.engine.spec.file.weights) == (True, Phase.READY, 2)


def test_a_move_to_a_new_worker_never_cancels_a_reload():
    world = World()
    world.finish(world.call(m.LoadModel()))
    world.new_workers = ("C",)
    world.run_until(lambda: any(hasattr(job, "considered") for job in world.jobs))
    reload = world.reload()
    world.finish(reload)
    assert (reload.value, world.engine.spec.file.weights) == (True, 2)


def test_a_model_that_gave_up_on_its_worker_recovers_by_itself():
    world = waiting_world()
    world.finish(reply := world.generate())
    assert f"waited {WORKER_WAIT_S} seconds for B" in str(reply.error) and world.state.phase is Phase.STOPPED
    world.has_worker = True
    world.reach(Phase.READY)


def test_the_second_of_two_reloads_is_told_to_build_on_the_first():
    world = World()
    first, second = world.reload(), world.reload()
    world.finish(first, second)
    assert (first.value, second.value, world.engine.spec.file.weights) == (True, False, 2)


def test_only_the_request_that_keeps_crashing_the_engine_fails():
    world = World()
    before, poison, after = world.generate(), world.generate(prompt="poison"), world.generate()
    world.finish(before, poison, after)
    assert "3 times in a row" in str(poison.error) and before.tokens == after.tokens == [1] * 5

"""Real supervisors, engine threads and admission, around a fake planner and fake engines of known sizes."""

import logging
import math
import os
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from llmrun.config.load_options import load_options
from llmrun.engine.protocol import Answer, Cancel, Embed, Ready
from llmrun.errors import BusyError, EngineError, KilledError, ModelError
from llmrun.runtime.inputs import ask
from llmrun.runtime.lifecycle import messages as m
from llmrun.runtime.lifecycle.state import Phase
from llmrun.runtime.loading import engine_thread, loader
from llmrun.runtime.loading.pool_admission import PoolAdmission
from llmrun.runtime.model_spec import model_spec_of
from llmrun.runtime.supervisor import Supervisor
from tests.support import tiny
from tests.support.processes import wait_until

ROOM = 100
QUICK = Embed(("quick",), None, False)
ENDLESS = Embed(("endless",), None, False)


class Engine:
    """Answers each request at once, but for an endless one."""

    def __init__(self, machine, load, name):
        self.machine = machine
        self.plan = load.plan
        self.name = name
        self.pid = 1
        self.is_dead = threading.Event()
        self._commands = queue.SimpleQueue()
        with machine.lock:
            machine.engines.append(self)
            machine.peak = max(machine.peak, sum(engine.plan.devices[0].used_bytes for engine in machine.engines))

    def wait_ready(self):
        while self.name in self.machine.stuck and not self.is_dead.wait(0.01):
            pass
        if self.is_dead.wait(0.002):
            raise KilledError("It was killed.")
        return Ready(self.plan, 1)

    def events(self):
        while message := self._commands.get():
            id, command = message
            if command not in (ENDLESS, Cancel()):
                yield [(id, Answer(None))]
        raise KilledError("It was killed.")

    def send(self, id, command):
        self._commands.put((id, command))

    def kill(self):
        self.is_dead.set()
        self._commands.put(None)

    end = kill

    def stop(self):
        self.kill()
        with self.machine.lock:
            self.machine.engines.remove(self)


class Machine:
    """Has ROOM bytes. A model takes the size that it wants if that is free, and otherwise its least."""

    def __init__(self, spec):
        self.admission = PoolAdmission()
        self.lock = threading.Lock()
        self.engines = []
        self.supervisors = []
        self.peak = 0
        self.stuck = set()  # the names of the models whose loads don't end
        self._spec = spec

    def add(self, name, size, least=None, is_pinned=False):
        spec = replace(self._spec, settings={"sizes": (size, least or size)})
        self.supervisors.append(Supervisor(name, spec, self.admission))
        self.supervisors[-1].is_pinned = is_pinned
        return self.supervisors[-1]

    def plan(self, spec, history, availability, neighbours, caps, needed_tokens):
        time.sleep(0.002)
        left = ROOM - sum(each.planned_bytes["CPU"] for each in neighbours.staying)
        size = next((size for size in spec.settings["sizes"] if size <= left), None)
        if size is None:
            raise ModelError("It doesn't fit.")
        device = SimpleNamespace(name="CPU", used_bytes=size, weights_bytes=size, projector_bytes=0, budget_bytes=left)
        recipe = SimpleNamespace(workers=(), paired=(), options=spec.options, sequences=None)
        return SimpleNamespace(devices=[device], notes=(), context=size, recipe=recipe)

    def kill(self, name):
        with self.lock:
            engines = [engine for engine in self.engines if engine.name == name]
        for engine in engines:
            engine.kill()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(model_spec_of(tiny.write("llama", tmp_path / "m.gguf"), load_options(None, {"local": True}), {}))
    monkeypatch.setattr(loader, "plan_load", machine.plan)
    monkeypatch.setattr(engine_thread, "EngineClient", lambda load, *_: Engine(machine, load, load.relay.purpose))
    yield machine
    for supervisor in machine.supervisors:
        supervisor.close()
    wait_until(lambda: not (machine.engines or machine.admission.tickets or machine.admission.reservations))
    assert machine.peak <= ROOM


def start(supervisor, command):
    """Returns the queue of a request's events, and the function that cancels it."""
    events = queue.SimpleQueue()
    return events, supervisor.submit(lambda _: m.Rendering(command), events.put)


def keep_busy(supervisor):
    _, cancel = start(supervisor, ENDLESS)
    wait_until(lambda: supervisor.state.running)
    return cancel


def test_every_call_is_answered_and_no_model_that_fits_is_refused(machine):
    def use(seed):
        rng = random.Random(seed)
        for _ in range(60):
            supervisor = rng.choice(machine.supervisors)
            request = supervisor.rendered(lambda _: m.Rendering(QUICK))
            spec = supervisor.state.spec
            action = rng.choice(
                [request, request, m.LoadModel(), m.Unload(0.01), m.Reload(math.inf, spec, replace(spec))]
            )
            if rng.random() < 0.3:
                machine.kill(rng.choice(machine.supervisors).name)
            events = queue.SimpleQueue()
            supervisor.start(action, events.put)
            event = events.get(timeout=120)
            assert isinstance(event, Answer) or "fit" not in str(event.error)

    machine.add("pinned", 10, is_pinned=True)
    for size in (30, 40, 50, 60, 85):
        machine.add(str(size), size)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(use, range(6)))
    assert sum(supervisor.state.recoveries for supervisor in machine.supervisors) > 0


def test_an_idle_model_serves_on_while_a_load_waits_for_a_busy_one(machine):
    busy, idle, big = machine.add("busy", 40), machine.add("idle", 40), machine.add("big", 90)
    end_reply = keep_busy(busy)
    ask(idle, QUICK)
    answers, _ = start(big, QUICK)
    wait_until(lambda: busy.state.pending_controls)
    assert start(idle, QUICK)[0].get(timeout=60) == Answer(None)
    end_reply()
    assert answers.get(timeout=60) == Answer(None)


def test_a_cold_load_gets_its_full_size_though_another_model_is_failing_over(machine):
    first, second = machine.add("first", 60), machine.add("second", 60, least=30)
    end_reply = keep_busy(first)
    machine.stuck.add("first")
    machine.kill("first")
    wait_until(lambda: first.state.phase is Phase.RECOVERING and machine.admission.tickets and first.state.pid)
    answers, _ = start(second, QUICK)
    wait_until(lambda: len(machine.admission.tickets) == 2)
    machine.stuck.clear()
    wait_until(lambda: first.state.pending_controls)
    end_reply()
    assert (answers.get(timeout=60), second.state.ready.plan.context) == (Answer(None), 60)


def test_a_fork_that_would_have_to_unload_its_parents_model_is_refused(machine):
    parents, forks = machine.add("parent's", 60), machine.add("fork's", 60)
    ask(parents, QUICK)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parents, "_process_id", os.getpid() + 1)
        with pytest.raises(EngineError, match="across a fork"):
            ask(forks, QUICK)


def test_a_log_handler_that_calls_the_model_or_raises_costs_no_answer(machine, caplog):
    class Handler(logging.Handler):
        def emit(self, record):
            try:
                supervisor.call(m.GetMemory())
            except BusyError as error:
                refusals.append(error)
                raise

    refusals = []
    supervisor = machine.add("model", 10)
    caplog.set_level(logging.INFO, "llmrun")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("llmrun"), "handlers", [Handler()])
        assert start(supervisor, QUICK)[0].get(timeout=60) == Answer(None)
    assert "own threads" in str(refusals[0])

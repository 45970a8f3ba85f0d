"""Simulates all that surrounds a model's state machine: a clock, files, a worker, engines and callers.

Nothing here has a thread. A test says what happens next, and the world checks the lifecycle's promises at each message.
"""

import collections
import copy
import itertools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

from llmrun.chat.output_parser import Outline
from llmrun.config.sampling_params import SamplingParams
from llmrun.engine import protocol
from llmrun.engine.protocol import Accepted, Answer, Failed, Finish, Generate, Ready, Step
from llmrun.errors import AbsentWorkerError, BusyError, EngineError, ModelError, TemplateError, WorkerError
from llmrun.runtime.lifecycle import effects, state_machine
from llmrun.runtime.lifecycle import messages as m
from llmrun.runtime.lifecycle.state import Phase
from llmrun.runtime.model_spec import LoadHistory

CACHE_BYTES = 1000
WORKER_WAIT_S = 20


@dataclass(frozen=True)
class File:
    """A model file. Its engine draws the token `weights` every time, and its template writes that number."""

    weights: int
    vocabulary: int = 0
    fits: bool = True


@dataclass(eq=False)
class Spec:
    path: str
    file: File
    options: SimpleNamespace

    def has_tokens_of(self, other):
        return self.file.vocabulary == other.file.vocabulary


@dataclass(eq=False)
class Call:
    """A caller's view of one call."""

    id: int
    action: object
    choices: int = 0
    deadline: float = math.inf  # counts from when the lifecycle reads it
    events: list = field(default_factory=list)
    outline: Outline | None = None
    is_cancelled: bool = False
    may_change_weights: bool = False  # its user has paused it and reloaded

    @property
    def steps(self):
        return [event for event in self.events if isinstance(event, Step)]

    @property
    def tokens(self):
        return [step.token for step in self.steps if step.token is not None]

    @property
    def is_answered(self):
        if self.events and isinstance(self.events[-1], Answer | Failed):
            return True
        return self.choices > 0 and sum(step.finish is not None for step in self.steps) == self.choices

    @property
    def error(self):
        return self.events[-1].error if self.events and isinstance(self.events[-1], Failed) else None

    @property
    def value(self):
        assert isinstance(self.events[-1], Answer), self.events
        return self.events[-1].value


class FakeEngine:
    """Keeps the contract of `EngineThread` and of the engine behind it. `step` makes it do its next thing."""

    def __init__(self, world, order):
        self.world = world
        self.spec = order.spec
        self.is_ready = False
        self.is_stopped = False
        self.has_crashed = False
        self.has_process = False
        self.has_cache = True
        self.pause = None
        self.commands = collections.deque()
        self.replies = {}  # by id: the command, and the length of each unfinished choice
        self._life = self._live(order.history)

    def step(self):
        if next(self._life, "ended") == "ended":
            self.world.engine = None

    def _live(self, history):
        world = self.world
        failure = self._obstacle(history)
        if not (failure or self.is_stopped):
            history = LoadHistory(has_planned=True)
            self.has_process = True
            world.post(m.EngineProcess(next(world.pids)))
            yield
            failure = self._obstacle(history)
        if failure or self.is_stopped or self.has_crashed:
            self._exit()
            world.post(failure or m.LoadFailed(EngineError("The engine died while it loaded."), history))
            return
        self.is_ready = True
        world.post(m.EngineReady(Ready(SimpleNamespace(), 512), history))
        yield
        while not (self.is_stopped or self.has_crashed or not world.has_worker):
            world.post(m.EngineEvents(self._events()))
            yield
        lost_worker = not world.has_worker
        self.has_crashed = True
        world.post(m.EngineCrashed(EngineError("The engine crashed.")))
        yield
        self._exit()
        yield
        world.post(m.CrashDiagnosed(EngineError("The engine crashed."), lost_worker, history))

    def _obstacle(self, history):
        world = self.world
        if world.files[self.spec.path] != self.spec.file:
            return m.FilesChanged(ModelError("The file has changed."), world.spec_of(self.spec.path))
        if not self.spec.file.fits:
            return m.LoadFailed(ModelError("It doesn't fit."), history)
        if not world.has_worker:
            return m.LoadFailed(AbsentWorkerError("B is away.", {"B": WorkerError("B is away.")}), history)
        return None

    def _exit(self):
        if self.has_process:
            self.has_process = False
            self.world.post(m.EngineProcess(None))

    def _events(self):
        events = []
        while self.commands:
            events += self._carry_out(*self.commands.popleft())
        if self.pause:
            return events
        for id, (command, lengths) in list(self.replies.items()):
            if command.prompt.startswith("poison"):
                self.has_crashed = True
                return []
            self.has_cache = True
            for choice in list(lengths):
                text = str(lengths[choice])
                lengths[choice] += 1
                finish = None
                if lengths[choice] == command.sampling.max_tokens:
                    finish = Finish("length", 0, 1, 1)
                    del lengths[choice]
                events.append((id, Step(choice, self.spec.file.weights, text, (), finish)))
            if not lengths:
                del self.replies[id]
        return events

    def _carry_out(self, id, command):
        match command:
            case Generate():
                made = command.made or ((),) * command.sampling.n
                if not command.made:
                    assert command.prompt.endswith(f"#{self.spec.file.weights}"), "another file's template"
                lengths = {choice: len(drawn) for choice, drawn in enumerate(made) if drawn is not None}
                self.replies[id] = (command, lengths)
                return [(id, Accepted(len(command.prompt)))]
            case protocol.Cancel():
                self.replies.pop(id, None)
                return []
            case protocol.Tokenize():
                assert command.text.endswith(f"#{self.spec.file.weights}"), "another file's template"
            case protocol.Pause():
                self.pause = command
            case protocol.Resume():
                if self.replies and not self.has_cache and self.world.is_memory_taken:
                    return [(id, Failed(ModelError("The cache's memory is taken.")))]
                self.pause = None
            case protocol.FlushCache():
                assert not self.replies or (self.pause and self.pause.retract), "a flush under running requests"
            case protocol.EmptyDeviceCache():
                assert not self.replies or self.pause, "an emptying under running requests"
                freed_bytes = CACHE_BYTES if self.has_cache else 0
                self.has_cache = False
                return [(id, Answer(freed_bytes))]
        return [(id, Answer(None))]


class World:
    def __init__(self, **options):
        self.options = SimpleNamespace(
            **{"worker_wait": WORKER_WAIT_S, "idle_empty": None, "idle_unload": None, **options}
        )
        self.now = 1000.0
        self.pids = itertools.count(1)
        self.weights = itertools.count(1)
        self.files = {"f.gguf": File(next(self.weights))}
        self.has_worker = True
        self.is_memory_taken = False
        self.new_workers = ()  # that a new plan would use
        self.state = state_machine.initial_state("m", self.spec_of("f.gguf"))
        self.inbox = collections.deque()
        self.engine = None
        self.jobs = []
        self.calls = []
        self.log = []
        self.phases = set()
        self._answered_pause = None  # the call, if no resume has been read since it was
        self._last_pause_or_resume = None

    # What callers and the outside do.

    def spec_of(self, path):
        return Spec(path, self.files[path], self.options)

    def write_file(self, path, **properties):
        self.files[path] = File(next(self.weights), **properties)

    def post(self, message):
        self.inbox.append(message)

    def call(self, action, choices=0):
        call = Call(len(self.calls), action, choices)
        self.calls.append(call)
        self.post(m.Call(call.id, action, lambda event: self._deliver(call, event)))
        return call

    def generate(self, tokens=5, n=1, prompt="prompt", only_for=None):
        """Submits a chat. With `only_for`, the templates of all other weights reject it."""

        def render(spec):
            if only_for not in (None, spec.file.weights):
                raise TemplateError("This template rejects it.")
            command = Generate(f"{prompt}#{spec.file.weights}", SamplingParams(n=n, max_tokens=tokens), 0)
            return m.Rendering(command, Outline(text_lead=str(spec.file.weights)))

        return self.call(m.Submit(render, self.state.spec, render(self.state.spec)), n)

    def count_tokens(self):
        def render(spec):
            return m.Rendering(protocol.Tokenize(f"#{spec.file.weights}"))

        return self.call(m.Submit(render, self.state.spec, render(self.state.spec)))

    def reload(self, timeout_s=math.inf, abort=False, **properties):
        path = f"{len(self.files)}.gguf"
        self.write_file(path, **properties)
        return self.call(m.Reload(timeout_s, self.state.spec, self.spec_of(path), abort))

    def cancel(self, call):
        call.is_cancelled = True
        self.post(m.CancelCall(call.id))

    # What the supervisor and its threads do.

    def read_one(self):
        self._apply(self.inbox.popleft())

    def read_all(self):
        while self.inbox:
            self.read_one()

    def finish_job(self, job):
        self.jobs.remove(job)
        match job:
            case effects.RenderRequests():
                results = {}
                for id, render in job.renders.items():
                    try:
                        results[id] = render(job.spec)
                    except TemplateError as error:
                        results[id] = error
                self.post(m.Rendered(job.spec, results))
            case effects.ProbeAbsentWorkers():
                self.post(m.AbsentWorkersProbed(job.job_id, self.has_worker))
            case effects.ProbeMissingWorkers():
                self.post(m.MissingWorkersProbed(job.job_id, dict.fromkeys(self.new_workers, 0)))
            case effects.Replan():
                self.post(m.Replanned(job.job_id, job.considered, job.considered))
                self.new_workers = ()

    def wait(self, seconds):
        """Lets time pass, with a Timer at each deadline that the state names."""
        end = self.now + seconds
        while (deadline := state_machine.next_deadline(self.state)) <= end:
            self.now = deadline
            self._apply(m.Timer())
        self.now = end

    def run_until(self, condition, limit_s=600):
        """Lets everything go on, a tenth of a second at a time."""
        end = self.now + limit_s
        self.read_all()
        while not condition():
            assert self.now < end, f"It hangs in {self.state.phase}."
            for job in list(self.jobs):
                self.finish_job(job)
            if self.engine:
                self.engine.step()
            self.read_all()
            self.wait(0.1)

    def finish(self, *calls):
        self.run_until(lambda: all(call.is_answered for call in calls))

    def reach(self, phase):
        self.run_until(lambda: self.state.phase is phase)

    def _apply(self, message):
        if isinstance(message, m.Call):
            self._note_call(self.calls[message.id])
        before = self.state
        fields_before = {
            name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(before).items()
        }
        self.state, todo = state_machine.transition(before, message, self.now)
        assert vars(before) == fields_before, "a published state was changed"
        self.phases.add(self.state.phase)
        if self.state.reload and not before.reload:
            self._note_reload()
        for effect in todo:
            self._carry_out(effect)
        self._check()

    def _note_call(self, call):
        call.deadline = self.now + getattr(call.action, "timeout_s", math.inf)
        if isinstance(call.action, m.PauseGeneration | m.ResumeGeneration):
            self._last_pause_or_resume = call
        if isinstance(call.action, m.ResumeGeneration):
            self._answered_pause = None

    def _note_reload(self):
        for id in self.state.queued:
            if self.calls[id].tokens:
                assert self.state.pause, "a reload began in mid-reply"
                self.calls[id].may_change_weights = True

    def _carry_out(self, effect):
        match effect:
            case effects.Deliver():
                effect.sink(effect.event)
            case effects.Send():
                if self.engine:  # else its last message is still in the inbox
                    assert self.engine.is_ready and not self.engine.is_stopped
                    self.engine.commands.append((effect.id, effect.command))
            case effects.StartEngine():
                assert self.engine is None, "two engines at once"
                self.engine = FakeEngine(self, effect)
            case effects.StopEngine():
                if self.engine:
                    self.engine.is_stopped = True
            case effects.Log():
                self.log.append(effect.text)
            case _:
                self.jobs.append(effect)

    def _deliver(self, call, event):
        assert not call.is_answered, f"{call.action} was answered twice"
        if isinstance(event, Outline):
            assert not call.steps
            call.outline = event
            return
        call.events.append(event)
        if isinstance(event, Step) and event.token is not None:
            self._check_token(call, event)
        if isinstance(call.error, BusyError) and "vocabulary" not in str(call.error):
            assert self.now == call.deadline, "a control was refused before or after its time"
        if isinstance(call.action, m.PauseGeneration) and call is self._last_pause_or_resume:
            self._answered_pause = call

    def _check_token(self, call, step):
        assert not self._answered_pause, "a token during a pause"
        texts = [each.text for each in call.steps if each.choice == step.choice]
        assert texts == [str(position) for position in range(len(texts))], "a token was lost or repeated"
        assert call.may_change_weights or len(set(call.tokens)) == 1, "a reply has two sets of weights"
        assert call.outline.text_lead == str(call.tokens[0]), "a reply is parsed by another file's template"

    def _check(self):
        state = self.state
        assert all(self.now < self.calls[id].deadline for id in state.pending_controls), "a timeout has not held"
        assert state_machine.next_deadline(state) > self.now, "the supervisor would spin"
        again, todo = state_machine.transition(state, m.Timer(), self.now)
        assert not todo and again == state, "something that could be done was left undone"
        assert len(state.held | state.queued | state.running) == state.request_count
        if state.phase is Phase.READY and self.engine and not self.engine.is_stopped:
            assert self.engine.spec is state.spec, "the header and the weights are of two files"
        if state.phase is not Phase.READY:
            assert not (state.running or state.sent_controls)

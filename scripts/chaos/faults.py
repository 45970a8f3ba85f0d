"""Injects one fault at a time into a model that is split over a paired and a plain worker, while clients stream."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from benchmarks.machines import Machine, machine, own_home
from benchmarks.workloads import document

import llmrun
from llmrun.engine.pipeline.warm_up import DEPTH_VARIABLE

KINDS = ("kill", "freeze", "cut", "restart", "engine")
PHASES = ("load", "prefill", "decode")
VICTIMS = ("paired", "plain")

_CLIENTS = 3
_REPLY_TOKENS = 24
_HANG_S = 240
_RESTORE_ATTEMPTS = 20
# Another placement rounds differently, which moves each of two tokens' log probabilities by up to a quarter.
_NEAR_TIE_LOGPROB = 0.6
_SETTINGS: dict[str, Any] = {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "temperature": 0}


@dataclass(frozen=True)
class Fault:
    """Describes what goes wrong, when, and to which worker. Its seed decides the prompts and the exact moment."""

    kind: str
    phase: str
    victim: str
    seed: int

    @staticmethod
    def draw(rng: random.Random) -> "Fault":
        return Fault(rng.choice(KINDS), rng.choice(PHASES), rng.choice(VICTIMS), rng.randrange(2**31))

    def __str__(self) -> str:
        what = "kill the engine" if self.kind == "engine" else f"{self.kind} the {self.victim} worker"
        return f"{what} in {self.phase}"


@dataclass
class Outcome:
    """Says how the clients fared in one fault."""

    gap_s: float  # the longest that a client went without a token, from the fault on
    problems: list[str]


class _Client(threading.Thread):
    """Reads one stream on its own thread, which starts at once, and notes when each token arrives."""

    def __init__(self, model: llmrun.Model, prompt: str) -> None:
        super().__init__(daemon=True)
        self.prompt = prompt
        self.stream = model.stream_completion(prompt, **_SETTINGS)
        self.arrivals: list[float] = []
        self.error: llmrun.Error | None = None
        self.start()

    def run(self) -> None:
        try:
            chunks = self.stream.chunks()
            next(chunks)  # the first chunk is empty
            for _ in chunks:
                self.arrivals.append(time.monotonic())
        except llmrun.Error as error:
            self.error = error


class FaultInjector:
    """Runs faults on a loaded model, one at a time and from one thread. It repairs the worker after each.

    `reference` is the same model on an undisturbed local engine, which the replies are checked against.
    """

    def __init__(self, model: llmrun.Model, reference: llmrun.Model, machines: dict[str, Machine]) -> None:
        self._model = model
        self._reference = reference
        self._machines = machines

    def run(self, fault: Fault) -> Outcome:
        """Starts the clients, injects the fault in its phase, and checks every reply."""
        victim = self._machines[fault.victim]
        rng = random.Random(fault.seed)
        prompts = [document(rng.randrange(30, 100), rng, _estimate_tokens) for _ in range(_CLIENTS)]
        self._restore()
        if fault.phase == "load":
            self._model.unload()
        clients = [_Client(self._model, prompt) for prompt in prompts]
        self._wait_for_phase(fault.phase, victim, clients, rng)

        injected_at = time.monotonic()
        engine_pid = self._model.status()["pid"]
        self._inject(fault, victim)
        for client in clients:
            client.join(max(0, injected_at + _HANG_S - time.monotonic()))

        gaps_s: list[float] = []
        problems = []
        for client in clients:
            times = [injected_at, *(each for each in client.arrivals if each > injected_at)]
            gaps_s += (later - earlier for earlier, later in itertools.pairwise(times))
            if problem := self._problem_of(client):
                problems.append(problem)
        if self._model.status()["pid"] == engine_pid:
            problems.append("the fault missed: the same engine finished")
        victim.heal()
        return Outcome(max(gaps_s, default=0), problems)

    def _restore(self) -> None:
        """Puts the model on both workers again, sooner than it would move there by itself."""
        wanted = {each.name for each in self._machines.values()}
        for _ in range(_RESTORE_ATTEMPTS):
            if wanted <= {device.name for device in self._model.load().devices}:
                return
            self._model.unload(timeout=_HANG_S)
        raise llmrun.Error("The model did not go back to both workers.")

    def _wait_for_phase(self, phase: str, victim: Machine, clients: list[_Client], rng: random.Random) -> None:
        """Returns at a random moment within the phase."""
        if phase == "load":  # once the new engine has begun to talk to the victim
            _wait(lambda: bool(self._model.status()["pid"]))
            carried_bytes = victim.cable.carried_bytes + rng.randrange(20_000, 200_000)
            _wait(lambda: victim.cable.carried_bytes > carried_bytes)
        elif phase == "prefill":
            time.sleep(rng.uniform(0.05, 0.6))
        else:
            tokens = rng.randrange(2, _REPLY_TOKENS // 2)
            _wait(lambda: all(len(each.arrivals) >= tokens or not each.is_alive() for each in clients))

    def _inject(self, fault: Fault, victim: Machine) -> None:
        if fault.kind == "engine":
            os.kill(self._model.status()["pid"], signal.SIGKILL)
        elif fault.kind == "freeze":
            victim.send(signal.SIGSTOP)
        elif fault.kind == "cut":
            victim.cable.whole.clear()
        else:
            victim.kill()
            if fault.kind == "restart":
                victim.start()

    def _problem_of(self, client: _Client) -> str | None:
        """Returns what is wrong with the client's reply, if anything."""
        if client.is_alive():
            client.stream.cancel()
            return "a request hung"
        if client.error:
            return f"a request was lost: {client.error}"
        reply = client.stream.reply()
        if not len(client.arrivals) == len(reply.tokens) == _REPLY_TOKENS:
            return f"a reply came in {len(client.arrivals)} pieces, and has {len(reply.tokens)} tokens"
        return self._first_wrong_token(client.prompt, reply.tokens)

    def _first_wrong_token(self, prompt: str, tokens: tuple[int, ...]) -> str | None:
        """Describes the first token that the reference doesn't find the likeliest, or nearly, after those before it."""
        prompt_tokens = self._reference.tokenize(prompt, add_special=True)
        checked = 0
        while checked < _REPLY_TOKENS:
            settings: dict[str, Any] = _SETTINGS | {"max_tokens": _REPLY_TOKENS - checked, "top_logprobs": 5}
            for expected in self._reference.complete([*prompt_tokens, *tokens[:checked]], **settings).logprobs:
                token = tokens[checked]
                checked += 1
                if token == expected.id:
                    continue
                near_ties = [each.id for each in expected.top if expected.logprob - each.logprob < _NEAR_TIE_LOGPROB]
                if token not in near_ties:
                    return f"token {checked} of a reply is not what an undisturbed engine draws"
                break  # the reference went another way, so it starts again after this token
        return None


@contextlib.contextmanager
def fault_injector(path: Path) -> Iterator[FaultInjector]:
    """Starts two workers and splits the model over them. Afterwards, raises if any process is left behind.

    Each client's steps are in flight beside the others', and the paired worker holds the output layer.
    """
    options: dict[str, Any] = {"context": 1024, "threads": 1, "spec": "off"}
    pipelined = mock.patch.dict(os.environ, {DEPTH_VARIABLE: str(_CLIENTS)})
    with pipelined, own_home(), machine("attic") as paired, machine(None) as plain:
        placement: dict[str, Any] = {"devices": [plain.name, paired.name], "tensor_split": [1, 1]}
        with (
            llmrun.load(path, local=True, **options) as reference,
            llmrun.load(path, rpc=[plain.name], ubatch_size=32, **placement, **options) as model,
        ):
            yield FaultInjector(model, reference, {"paired": paired, "plain": plain})
        homes = {os.environ["LLMRUN_HOME"], str(paired.home), str(plain.home)}
    _wait(lambda: not _left_behind(homes), timeout_s=5, failure="Processes were left behind.")


def _estimate_tokens(text: str) -> int:
    return len(text) // 4


def _left_behind(homes: set[str]) -> list[psutil.Process]:
    """Returns the processes with one of these homes. Orphans are no longer our children, but keep their environment."""
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if (each.info["environ"] or {}).get("LLMRUN_HOME") in homes]


def _wait(
    condition: Callable[[], bool],
    timeout_s: float = _HANG_S,
    failure: str = "What the fault waited for never happened.",
) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise llmrun.Error(failure)
        time.sleep(0.005)

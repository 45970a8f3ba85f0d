"""One fault at a time, on a model split over a paired worker and a plain one, while clients stream from it."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from benchmarks.machines import Machine, machine, own_home
from benchmarks.workloads import document

import llmrun
from llmrun.store.gguf_header import read_header

KINDS = ("kill", "freeze", "cut", "restart", "engine")
PHASES = ("load", "prefill", "decode")
VICTIMS = ("paired", "plain")

_CLIENTS, _REPLY_TOKENS = 3, 24
_HANG_S = 240
_NEAR_TIE = 0.6  # in log probability. Another placement rounds differently, by up to a quarter for each of two tokens.
_SETTINGS: dict[str, Any] = {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "temperature": 0, "top_logprobs": 5}


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    victim: str
    seed: int

    @staticmethod
    def drawn(rng: random.Random) -> "Fault":
        return Fault(rng.choice(KINDS), rng.choice(PHASES), rng.choice(VICTIMS), rng.randrange(2**31))

    def __str__(self) -> str:
        what = "kill the engine" if self.kind == "engine" else f"{self.kind} the {self.victim} worker"
        return f"{what} in {self.phase}"


@dataclass
class Outcome:
    gap_s: float  # the longest that a client went without a token, from the fault on
    problems: list[str] = field(default_factory=list)


class _Client(threading.Thread):
    def __init__(self, model: llmrun.Model, prompt: str) -> None:
        super().__init__(daemon=True)
        self.prompt, self.stream = prompt, model.stream_completion(prompt, **_SETTINGS)
        self.arrivals: list[float] = []
        self.error: llmrun.Error | None = None
        self.start()

    def run(self) -> None:
        try:
            next(chunks := self.stream.chunks())
            for _ in chunks:
                self.arrivals.append(time.monotonic())
        except llmrun.Error as error:
            self.error = error


class Drill:
    def __init__(self, model: llmrun.Model, reference: llmrun.Model, machines: dict[str, Machine]) -> None:
        self._model, self._reference, self._machines = model, reference, machines

    def run(self, fault: Fault) -> Outcome:
        model, victim, rng = self._model, self._machines[fault.victim], random.Random(fault.seed)
        prompts = [document(rng.randrange(30, 100), rng, lambda text: len(text) // 4) for _ in range(_CLIENTS)]
        self._restore()
        if fault.phase == "load":
            model.unload()
        clients = [_Client(model, prompt) for prompt in prompts]
        if fault.phase == "load":  # once the engine has reached the victim
            _wait(lambda: bool(model.status()["pid"]))
            carried_bytes = victim.cable.carried_bytes + rng.randrange(20_000, 200_000)
            _wait(lambda: victim.cable.carried_bytes > carried_bytes)
        elif fault.phase == "prefill":
            time.sleep(rng.uniform(0.05, 0.6))
        else:
            tokens = rng.randrange(2, _REPLY_TOKENS // 2)
            _wait(lambda: all(len(each.arrivals) >= tokens or not each.is_alive() for each in clients))
        struck_at, pid = time.monotonic(), model.status()["pid"]
        self._strike(fault, victim)

        outcome = Outcome(0)
        for client in clients:
            client.join(max(0, struck_at + _HANG_S - time.monotonic()))
        for client in clients:
            times = [struck_at, *(each for each in client.arrivals if each > struck_at)]
            outcome.gap_s = max([outcome.gap_s, *(b - a for a, b in itertools.pairwise(times))])
            outcome.problems += filter(None, [self._problem_of(client)])
        if model.status()["pid"] == pid:
            outcome.problems.append("the fault missed: the same engine finished")
        victim.heal()
        return outcome

    def _restore(self) -> None:
        """Puts the model on both workers again, sooner than it would move there by itself."""
        for _ in range(20):
            if {each.name for each in self._machines.values()} <= {each.name for each in self._model.load().devices}:
                return
            self._model.unload(timeout=_HANG_S)
        raise llmrun.Error("The model did not go back to both workers.")

    def _strike(self, fault: Fault, victim: Machine) -> None:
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
        if client.is_alive():
            client.stream.cancel()
            return "a request hung"
        if client.error:
            return f"a request was lost: {client.error}"
        reply = client.stream.reply()
        if not len(client.arrivals) == len(reply.tokens) == _REPLY_TOKENS:
            return f"a reply came in {len(client.arrivals)} pieces, and has {len(reply.tokens)} tokens"
        # An undisturbed engine must find each token the likeliest after those before it, or nearly.
        tokens, done = self._reference.tokenize(client.prompt, add_special=True), 0
        while done < _REPLY_TOKENS:
            settings = _SETTINGS | {"max_tokens": _REPLY_TOKENS - done}
            for expected in self._reference.complete([*tokens, *reply.tokens[:done]], **settings).logprobs:
                token, done = reply.tokens[done], done + 1
                if token != expected.id:
                    if not any(
                        each.id == token and expected.logprob - each.logprob < _NEAR_TIE for each in expected.top
                    ):
                        return f"token {done} of a reply is not what an undisturbed engine draws"
                    break
        return None


@contextlib.contextmanager
def drill(path: Path) -> Iterator[Drill]:
    """The host's cap leaves it too little for the model, so that one worker is always needed."""
    blocks = read_header(path).of_architecture("block_count")
    with own_home(), machine("attic") as paired, machine(None) as plain:
        options: dict[str, Any] = {"context": 1024, "threads": 1, "spec": "off"}
        layers = {plain.name: blocks // 2, paired.name: blocks - blocks // 2}
        with (
            llmrun.load(path, local=True, **options) as reference,
            llmrun.load(
                path, rpc=[plain.name], layers=layers, memory={"CPU": path.stat().st_size * 2 // 3}, **options
            ) as model,
        ):
            yield Drill(model, reference, {"paired": paired, "plain": plain})
        homes = {os.environ["LLMRUN_HOME"], str(paired.home), str(plain.home)}
    _wait(lambda: not _left_behind(homes), 5, "Processes were left behind.")


def _left_behind(homes: set[str]) -> list[psutil.Process]:
    """By their environment, since an orphan is nobody's child."""
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get("LLMRUN_HOME") in homes]


def _wait(condition: Callable[[], bool], seconds: float = _HANG_S, failure: str = "The drill hung.") -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise llmrun.Error(failure)
        time.sleep(0.005)

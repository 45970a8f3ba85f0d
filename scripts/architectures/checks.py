"""Loads one tiny model in up to three ways, and compares all that it writes with cold runs.

A cold run reads a prompt and its reply as one text, with no cache and no drafts, and scores each token. So a near tie
can't make two replies part, and the cold runs themselves are compared with llama-server.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.workers import halves

import llmrun
from architectures.conversations import Turn, cached_turns, first_turn, turn_after_emptying
from architectures.tiny_models import UBATCH, TinyModel
from llmrun.config.sequences import ONE_SEQUENCE
from llmrun.runtime.local_model import LocalModel

CHECKS = {
    "local": "log probabilities are llama-server's",
    "cached": "next turns, a fork and a batch equal cold runs, with default slots and with one",
    "empty": "so does a turn after the device cache was emptied",
    "speculative": "so do replies with accepted and rejected drafts",
    "split": "so does all that over two workers, with three steps in flight",
    "bytes": "each device takes what was planned, within 3%",
}

_CONTEXT = 2048
_BYTES_TOLERANCE = 0.03
_LOG_ROUNDING_BYTES = 2**14  # the real sizes come from llama.cpp's log, which rounds each buffer to 0.01 MiB
_MOST_RECOMPUTED = 64  # of the tokens that a next turn repeats
# Random models differ a thousandfold in how much their context matters, so each gets a tolerance of its own.
_SHARE_OF_A_WRONG_TOKEN = 0.1
_LEAST_TOLERANCE = 5e-6  # a few roundings of a log probability in f32


class Examination:
    """Runs the chosen checks on one model. `problems` then says what failed."""

    def __init__(self, model: TinyModel, checks: Collection[str], workers: Sequence[str]) -> None:
        self._model = model
        self._checks = checks
        self._workers = workers
        self._turns: dict[str, list[Turn]] = {}  # by the load's name
        self._cold_runs: dict[tuple[int, ...], list[float]] = {}
        self.problems: list[str] = []
        self.largest_error = 0.0  # as a share of the tolerance

    def run(self, llama_servers_reply: Sequence[tuple[int, float]]) -> None:
        with self._noting_errors("local"), self._load(devices=[], spec="off") as local:
            self._converse("local", local)
            if "cached" in self._checks:
                self._run_one_slot()
            if "split" in self._checks or "speculative" in self._checks:
                self._run_split_with_drafts()

            if "local" in self._checks:
                tokens, logprobs = zip(*llama_servers_reply, strict=True)
                self._compare(local, "local: llama-server's reply", self._model.long_prompt, tokens, logprobs)
            for load, turns in self._turns.items():
                for turn in turns:
                    self._judge(local, load, turn)

    def _run_one_slot(self) -> None:
        """Runs with no spare sequence, as when memory is short. A recurrent model then makes no drafts."""
        with self._noting_errors("one slot"):
            plan = llmrun.plan(self._model.header.path, **self._options(devices=[], parallel=1, **self._drafts()))
            with llmrun.load(replace(plan, _recipe=replace(plan.recipe, sequences=ONE_SEQUENCE))) as loaded:
                self._converse("one slot", loaded)

    def _run_split_with_drafts(self) -> None:
        """Makes one load serve both checks. The model drafts for itself, beside the n-gram lookup."""
        path = self._model.header.path
        load = " and ".join(name for name in ("split", "speculative") if name in self._checks)
        placement: dict[str, Any] = {"devices": []}
        if "split" in self._checks:
            first, second = halves(path, self._workers).values()
            placement = {"rpc": self._workers, "tensor_split": [first, second + 1]}  # with the output layer
        with self._noting_errors(load), self._load(**placement, **self._drafts(draft_model=path)) as loaded:
            self._converse(load, loaded)
            self._check_drafts(load, loaded)

    def _drafts(self, **options: Any) -> dict[str, Any]:
        return {"draft_tokens": 3, **options} if "speculative" in self._checks else {"spec": "off"}

    def _load(self, **options: Any) -> llmrun.Model:
        return llmrun.load(self._model.header.path, **self._options(**options))

    def _options(self, **options: Any) -> dict[str, Any]:
        common = {"context": _CONTEXT, "ubatch_size": UBATCH, "threads": 1, "metadata_overrides": self._model.overrides}
        return common | options

    def _check_bytes(self, load: str, loaded: llmrun.Model) -> None:
        assert isinstance(loaded, LocalModel)
        plan = loaded._supervisor.state.history.plan  # the public one has the sizes that the load really took
        assert plan
        real_bytes = {each.name: each.used_bytes for each in loaded.load().devices}
        for planned in plan.devices:
            real = real_bytes.get(planned.name, 0)
            if abs(planned.used_bytes - real) > _BYTES_TOLERANCE * real + _LOG_ROUNDING_BYTES:
                self.problems.append(f"{load}: {planned.name} takes {real:,} bytes, not {planned.used_bytes:,}")

    def _converse(self, load: str, loaded: llmrun.Model) -> None:
        if "bytes" in self._checks:
            self._check_bytes(load, loaded)
        turns = self._turns[load] = [first_turn(loaded, self._model)]
        if "cached" in self._checks:
            turns.extend(cached_turns(loaded, self._model, turns[0]))
        if "empty" in self._checks:
            turns.append(turn_after_emptying(loaded, self._model, turns[-1]))
        if crashes := loaded.status()["recoveries"]:
            self.problems.append(f"{load}: the engine crashed {crashes} time(s)")

    def _check_drafts(self, load: str, loaded: llmrun.Model) -> None:
        status = loaded.status()
        drafted = status["draft_tokens"]
        accepted = status["draft_tokens_accepted"]
        if "speculative" in self._checks and not 0 < accepted < drafted:
            self.problems.append(f"{load}: {accepted} of {drafted} drafts were accepted, which tests too little")

    def _judge(self, local: llmrun.Model, load: str, turn: Turn) -> None:
        logprobs = [each.logprob for each in turn.reply.logprobs]
        self._compare(local, f"{load}: {turn.name}", turn.prompt, turn.reply.tokens, logprobs)
        cached = turn.reply.usage.cached_tokens
        if cached < turn.repeated - _MOST_RECOMPUTED:
            self.problems.append(f"{load}: {turn.name} reused {cached} of {turn.repeated} tokens")

    def _compare(
        self, local: llmrun.Model, what: str, prompt: Sequence[int], tokens: Sequence[int], logprobs: Sequence[float]
    ) -> None:
        error = _largest_difference(logprobs, self._cold_run(local, prompt, tokens))
        tolerance = self._tolerance(local)
        self.largest_error = max(self.largest_error, error / tolerance)
        if error > tolerance:
            self.problems.append(f"{what} is {error:.1e} from a cold run, where {tolerance:.1e} is allowed")

    def _tolerance(self, local: llmrun.Model) -> float:
        """Returns a small share of what one wrong token in the cache does to the first reply."""
        first = self._turns["local"][0]
        changed = first.prompt.copy()
        changed[-3] ^= 1
        right, wrong = (self._cold_run(local, prompt, first.reply.tokens) for prompt in (first.prompt, changed))
        return max(_LEAST_TOLERANCE, _SHARE_OF_A_WRONG_TOKEN * _largest_difference(right, wrong))

    def _cold_run(self, local: llmrun.Model, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """Returns the log probabilities of the tokens after the prompt."""
        text = (*prompt, *tokens)
        if text not in self._cold_runs:
            scored = local.complete(text, max_tokens=0, prompt_logprobs=True, cache_prompt=False).prompt_logprobs
            self._cold_runs[text] = [each.logprob for each in scored[len(prompt) :]]
        return self._cold_runs[text]

    @contextlib.contextmanager
    def _noting_errors(self, load: str) -> Iterator[None]:
        try:
            yield
        except llmrun.Error as error:
            self.problems.append(f"{load}: {error}")


def _largest_difference(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))

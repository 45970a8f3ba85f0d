"""The workers that a model may use, which of them answer, and what that leaves of its options."""

import collections
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.peers import Peer, paired_workers
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import is_by_hand
from llmrun.errors import AbsentWorkerError, Error, LostWorkerError, WorkerError
from llmrun.planning.profile.profile_cache import recall_worker, remember_worker
from llmrun.planning.search import absent_workers
from llmrun.rpc.probe import probe_each
from llmrun.types.plans import Plan, Unused
from llmrun.types.workers import Worker

Answers = dict[str, Worker | WorkerError]

_FRESH_S = 2.0
_REMEMBERED_LOSS_S = 3600


@dataclass(frozen=True)
class Availability:
    options: LoadOptions  # for those present
    present: tuple[Worker, ...] = ()  # the plain ones first
    absent: Mapping[str, WorkerError] = field(default_factory=dict)
    fell_back: bool = False  # from a placement by hand

    @property
    def excuses(self) -> str:
        return "\n".join(map(str, self.absent.values()))

    def noted_in(self, plan: Plan) -> Plan:
        notes = [f"{error} The plan does without it." for error in self.absent.values()]
        notes += ["The placement that was set by hand needs that, so llmrun has chosen another."] * self.fell_back
        away = (
            Unused(name, str(error).removeprefix(f"Worker {name} ").rstrip(".")) for name, error in self.absent.items()
        )
        return replace(plan, notes=(*notes, *plan.notes), unused=(*plan.unused, *away))


class WorkerRegistry:
    """A plain worker must answer once, since the user asked for it. After that it may be away, like a paired one."""

    def __init__(self, options: LoadOptions) -> None:
        self._rpc, self._local = options.params.rpc, options.local
        self._plain: dict[str, Worker] = {}  # as each last answered
        self._ever_paired: set[str] = set()
        self._latest: Answers = {}
        self._fresh: tuple[float, Answers] = (0, {})
        self._losses: dict[str, list[float]] = collections.defaultdict(list)
        self.last = Availability(options)  # that a load went by

    def call(self, options: LoadOptions, taken: Collection[str] = (), given: Answers | None = None) -> Availability:
        """The `taken` plain workers hold other models of this process, and answer nobody else."""
        (asked_at, answers), self._fresh = self._fresh, (0, {})
        answers = (answers if time.monotonic() - asked_at < _FRESH_S else {}) | (given or {})
        is_new = not answers
        for name in set(taken).intersection(self._rpc):
            if not (known := recall_worker(name)):
                raise WorkerError(f"Worker {name} holds another model. Unload that one first.")
            answers[name] = known
        availability = self.availability(options, answers)
        if is_new:  # a pool plans twice for one load, and each call would wait for those that are off
            self._fresh = (
                time.monotonic(),
                {name: each for name, each in availability.absent.items() if name not in self._rpc},
            )
        return availability

    def availability(self, options: LoadOptions, answers: Answers) -> Availability:
        """It asks those whose answers aren't given."""
        peers = self._peers()
        self._ever_paired.update(peers)
        unpaired = [name for name in self._ever_paired - peers.keys() if _is_named(name, options)]
        answers = self._ask([*self._rpc, *_wanted(peers, options), *unpaired], peers, answers)
        self._plain |= {name: each for name in self._rpc if isinstance(each := answers[name], Worker)}
        if strangers := [str(answers[name]) for name in self._rpc if name not in self._plain]:
            raise WorkerError("\n".join(strangers))
        fell_back = False
        if absent := _absent(answers):
            options = absent_workers.with_lasting_names(options, [self._plain[name] for name in self._rpc])
            fell_back = absent_workers.is_spoilt(options.params, absent)
            if not (left := absent_workers.without(options, absent)):
                excuses = Availability(options, (), absent).excuses
                raise AbsentWorkerError(f"{excuses}\nNo other device is among those asked for (-dev).", absent)
            options, answers = left, self._ask([*answers, *_wanted(peers, left)], peers, answers)
        present = tuple(each for each in answers.values() if isinstance(each, Worker))
        paired = self._ever_paired | {peer.name for peer in paired_workers().all()}
        unheard = paired - {each.name for each in present}
        return Availability(absent_workers.without_caps(options, unheard), present, _absent(answers), fell_back)

    def missing(self, options: LoadOptions) -> list[str]:
        """Those that were away at the last load, or have been paired since."""
        present = {each.name for each in self.last.present}
        return [name for name in (*self._rpc, *_wanted(self._peers(), options)) if name not in present]

    def answering(self, names: Collection[str]) -> list[str]:
        answers, self._fresh = self._ask(names, self._peers(), {}, briefly=True), (0, {})
        return [name for name, each in answers.items() if isinstance(each, Worker)]

    def wait_for_any(self, names: Collection[str], deadline: float, check: Callable[[], None]) -> bool:
        while time.monotonic() < deadline:
            check()
            time.sleep(0.5)
            if self.answering(names):
                return True
        return False

    def diagnose(self, error: Error, used: Iterable[str]) -> dict[str, WorkerError]:
        """Those of an engine's workers that are gone. llama.cpp aborts when it loses one, and doesn't say which."""
        answers = self._ask(list(used), self._peers(), {})
        self._fresh, lost = (time.monotonic(), answers), _absent(answers)
        for name in {*lost, *([error.worker] if isinstance(error, LostWorkerError) else ())}:
            self._losses[name].append(time.monotonic())
        present = tuple(each for each in self.last.present if each.name not in lost)
        self.last = replace(self.last, present=present, absent={**self.last.absent, **lost})
        return lost

    def unsteady(self, since: float) -> Answers:
        """Those that have been lost twice since then count as away, even if they answer."""
        names = [name for name in list(self._losses) if self.losses(name, time.monotonic() - since) > 1]
        return {name: WorkerError(f"Worker {name} keeps dropping out.") for name in names}

    def status(self, used: Collection[str]) -> list[dict[str, object]]:
        def entry(name: str) -> dict[str, object]:
            answer = self._latest.get(name)
            error = str(answer) if isinstance(answer, WorkerError) and name not in used else None
            state = "in use" if name in used else "away" if error else "spare"
            return {"name": name, "state": state, "error": error, "round_trip_s": getattr(answer, "round_trip_s", None)}

        return list(map(entry, (*(each.name for each in self.last.present), *self.last.absent)))

    def spares(self, used: Collection[str]) -> list[str]:
        """The paired ones. A plain one may hold another model, and would then not answer."""
        return [each.name for each in self.last.present if each.paired and each.name not in used]

    def losses(self, name: str, within_s: float = _REMEMBERED_LOSS_S) -> int:
        return sum(time.monotonic() - each < within_s for each in self._losses[name])

    def _peers(self) -> dict[str, Peer]:
        return {} if self._local else {peer.name: peer for peer in paired_workers().all()}

    def _ask(self, names: Collection[str], peers: Mapping[str, Peer], known: Answers, briefly: bool = False) -> Answers:
        plain = [name for name in names if name in self._rpc and name not in known]
        paired = [name for name in dict.fromkeys(names) if name in peers and name not in known]
        with ThreadPoolExecutor(1, "llmrun_roster") as thread:
            called = thread.submit(probe_paired, [peers[name] for name in paired], briefly)
            answers = known | dict(zip((*plain, *paired), (*probe_each(plain), *called.result()), strict=True))
        for name in plain:
            if isinstance(worker := answers[name], Worker):
                remember_worker(worker)
        answers = {name: answers.get(name) or WorkerError(f"Worker {name} is no longer paired.") for name in names}
        self._latest = self._latest | answers
        return answers


def _wanted(peers: Iterable[str], options: LoadOptions) -> list[str]:
    """A placement by hand means what it does in llama.cpp, so it takes a paired worker only by name."""
    params = options.params
    if params.devices is None and not (params.layers or is_by_hand(params)):
        return list(peers)
    return [name for name in peers if _is_named(name, options)]


def _is_named(worker: str, options: LoadOptions) -> bool:
    return any(absent_workers.is_of(each, [worker]) for each in absent_workers.named_devices(options.params))


def _absent(answers: Answers) -> dict[str, WorkerError]:
    return {name: each for name, each in answers.items() if isinstance(each, WorkerError)}

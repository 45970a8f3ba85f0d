"""Knows the workers that a model may use, which of them answer, and what that leaves of the model's options."""

import collections
import math
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from llmrun.cluster.client import worker_room
from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.peers import Peer, paired_workers
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import is_by_hand
from llmrun.errors import (
    AbsentWorkerError,
    Error,
    FullWorkerError,
    HandOverError,
    LostWorkerError,
    RequiredWorkerError,
    WorkerError,
)
from llmrun.planning.profile.profile_cache import recall_worker, remember_worker
from llmrun.planning.search import absent_workers
from llmrun.rpc.probe import probe_each
from llmrun.types.plans import Plan, Unused
from llmrun.types.workers import Worker, WorkerBusy

Answers = dict[str, Worker | WorkerError]
"""What each worker said of itself, or why it said nothing, by name."""

_REUSE_S = 2.0  # for how long an answer spares the next probe a question
_REMEMBERED_LOSS_S = 3600
_GPU_SURVEY_S = 10.0  # between two askings of a full worker's GPUs, each of which starts a process there


@dataclass(frozen=True)
class Availability:
    """The workers that a load can count on, and the options that are left for them."""

    options: LoadOptions
    present: tuple[Worker, ...] = ()  # the plain ones first
    absent: Mapping[str, WorkerError] = field(default_factory=dict)
    fell_back: bool = False  # a placement by hand needed an absent worker, so the planner chooses

    @property
    def absence_reasons(self) -> str:
        return "\n".join(map(str, self.absent.values()))

    def noted_in(self, plan: Plan) -> Plan:
        """Returns the plan with a note for each absent worker, which it also lists as unused."""
        notes = [f"{error} The plan does without it." for error in self.absent.values()]
        if self.fell_back:
            notes.append("The placement that was set by hand needs that, so llmrun has chosen another.")
        unused = [
            Unused(name, str(error).removeprefix(f"Worker {name} ").rstrip(".")) for name, error in self.absent.items()
        ]
        return replace(plan, notes=(*notes, *plan.notes), unused=(*plan.unused, *unused))


class WorkerRegistry:
    """Probes one model's workers, and remembers their answers and their losses.

    A plain worker must answer once, since the user asked for it. After that it may be away, like a paired one.
    Probing blocks, so the engine thread and background jobs do it. Any thread may read `status`.
    """

    def __init__(self, options: LoadOptions) -> None:
        self.last = Availability(options)  # that a load went by
        self._plain_names = options.params.rpc
        self._is_local = options.local
        self._plain: dict[str, Worker] = {}  # as each last answered
        self._ever_paired: set[str] = set()
        self._latest: Answers = {}
        self._reusable: Answers = {}  # by the next `probe`, if it comes soon
        self._reusable_at = -math.inf
        self._surveyed_at = -math.inf
        self._busy_s: dict[str, float] = {}
        self._lost_at: dict[str, list[float]] = collections.defaultdict(list)

    def probe(self, options: LoadOptions, taken: Collection[str] = (), given: Answers | None = None) -> Availability:
        """Asks the workers for a load, but not those whose answers are `given`.

        The `taken` plain workers hold models of this process and answer nobody else, so they count as last seen.
        """
        answers = self._take_reusable() | (given or {})
        asks_all = not answers
        for name in set(taken).intersection(self._plain_names):
            known = recall_worker(name)
            if not known:
                raise RequiredWorkerError(f"Worker {name} holds another model. Unload that one first.")
            answers[name] = known
        availability = self.availability(options, answers)
        if asks_all:  # a pool plans twice for one load, and each probe would wait for the machines that are off
            absent = availability.absent
            self._keep_for_reuse({name: absent[name] for name in absent if name not in self._plain_names})
        return availability

    def availability(self, options: LoadOptions, answers: Answers) -> Availability:
        """Asks the workers whose answers aren't given, and takes those that are away out of the options."""
        peers = self._peers()
        self._ever_paired.update(peers)
        unpaired = [name for name in self._ever_paired - peers.keys() if _is_named(name, options)]
        answers = self._ask([*self._plain_names, *_wanted(peers, options), *unpaired], peers, answers)
        self._note_plain_workers(answers)
        fell_back = False
        if absent := _absent(answers):
            options = absent_workers.with_lasting_names(options, [self._plain[name] for name in self._plain_names])
            fell_back = absent_workers.is_spoilt(options.params, absent)
            left = absent_workers.without(options, absent)
            if not left:
                reasons = Availability(options, (), absent).absence_reasons
                raise AbsentWorkerError(f"{reasons}\nNo other device is among those asked for (-dev).", absent)
            options = left
            answers = self._ask([*answers, *_wanted(peers, options)], peers, answers)
        present = tuple(answer for answer in answers.values() if isinstance(answer, Worker))
        paired = self._ever_paired | {peer.name for peer in paired_workers().all()}
        unheard = paired - {worker.name for worker in present}
        return Availability(absent_workers.without_caps(options, unheard), present, _absent(answers), fell_back)

    def missing(self, options: LoadOptions) -> list[str]:
        """Returns the workers that were away at the last load, or have been paired or given a higher limit since."""
        present = {worker.name for worker in self.last.present if not self._has_higher_limit(worker)}
        return [name for name in (*self._plain_names, *_wanted(self._peers(), options)) if name not in present]

    def paired_present(self) -> list[str]:
        """Returns the paired workers that answered at the last load. Unlike plain ones, they answer while in use."""
        return [worker.name for worker in self.last.present if worker.paired]

    def accept_limits(self, names: Collection[str]) -> None:
        """Notes that the model has no use for these workers' higher limits, so that only a further rise counts."""
        latest = {name: answer for name in names if isinstance(answer := self._latest.get(name), Worker)}
        self.last = replace(self.last, present=tuple(latest.get(each.name, each) for each in self.last.present))

    def note_busy(self, report: WorkerBusy) -> None:
        self._busy_s[report.worker] = self._busy_s.get(report.worker, 0) + report.seconds

    def answering(self, names: Collection[str], briefly: bool = True) -> dict[str, Worker]:
        """Asks these workers, and returns those that answer. `briefly` accepts old figures for a GPU's memory."""
        answers = self._ask(names, self._peers(), {}, briefly)
        self._keep_for_reuse({})
        return {name: answer for name, answer in answers.items() if isinstance(answer, Worker)}

    def has_any_returned(self, absent: Mapping[str, WorkerError]) -> bool:
        """Says whether a worker that was away answers now, or one that was full has more room."""
        full = {name: error for name, error in absent.items() if isinstance(error, FullWorkerError)}
        surveys_gpus = bool(full) and time.monotonic() - self._surveyed_at > _GPU_SURVEY_S
        if surveys_gpus:
            self._surveyed_at = time.monotonic()
        workers = self.answering(absent, briefly=not surveys_gpus)
        return any(name not in full or worker_room.has_more_room(workers[name], full[name]) for name in workers)

    def full_workers(self, earlier: Plan) -> dict[str, FullWorkerError]:
        """Returns the workers of the last probe whose memory others hold, or has shrunk since the `earlier` plan."""
        before = {worker.name: worker for worker in earlier.recipe.paired}
        errors = {
            worker.name: worker_room.full_worker_error(worker, before.get(worker.name)) for worker in self.last.present
        }
        return {name: error for name, error in errors.items() if error}

    def find_lost(self, error: Error, used: Iterable[str]) -> dict[str, WorkerError]:
        """Returns those of an engine's workers that are gone. The relay names only the first that it lost."""
        answers = self._ask(list(used), self._peers(), {})
        self._keep_for_reuse(answers)
        lost = _absent(answers)
        causes: dict[str, Error] = {error.worker: error} if isinstance(error, LostWorkerError) else {}  # it may be back
        for name, cause in (causes | lost).items():
            if not isinstance(cause, HandOverError):
                self._lost_at[name].append(time.monotonic())
        present = tuple(worker for worker in self.last.present if worker.name not in lost)
        self.last = replace(self.last, present=present, absent={**self.last.absent, **lost})
        return lost

    def losses(self, name: str, within_s: float = _REMEMBERED_LOSS_S) -> int:
        """Returns how often a worker was lost lately."""
        return sum(time.monotonic() - lost_at < within_s for lost_at in self._lost_at[name])

    def unsteady(self, since: float) -> Answers:
        """Returns an error for each worker that was lost twice since then. It counts as away, even if it answers."""
        names = [name for name in list(self._lost_at) if self.losses(name, time.monotonic() - since) > 1]
        return {name: WorkerError(f"Worker {name} keeps dropping out.") for name in names}

    def status(self, used: Collection[str]) -> list[dict[str, object]]:
        """Returns the `workers` of a model's status, from the latest answers."""
        last = self.last
        names = [*(worker.name for worker in last.present), *last.absent]
        return [self._status_of(name, name in used) for name in names]

    def _status_of(self, name: str, is_used: bool) -> dict[str, object]:
        answer = self._latest.get(name)
        error = None
        if is_used:
            state = "in use"
        elif isinstance(answer, WorkerError):
            state = "away"
            error = str(answer)
        else:
            state = "spare"
        round_trip_s = answer.round_trip_s if isinstance(answer, Worker) else None
        return {
            "name": name,
            "state": state,
            "error": error,
            "paused": state == "away" and isinstance(answer, HandOverError),
            "round_trip_s": round_trip_s,
            "busy_s": self._busy_s.get(name, 0),
        }

    def _has_higher_limit(self, worker: Worker) -> bool:
        latest = self._latest.get(worker.name)
        now = latest.paired if isinstance(latest, Worker) else None
        return bool(now and worker.paired and now.limit_bytes > worker.paired.limit_bytes)

    def _note_plain_workers(self, answers: Answers) -> None:
        """Remembers the plain workers that answered, and raises for those that never have."""
        for name in self._plain_names:
            if isinstance(answer := answers[name], Worker):
                self._plain[name] = answer
        if never_seen := [str(answers[name]) for name in self._plain_names if name not in self._plain]:
            raise RequiredWorkerError("\n".join(never_seen))

    def _keep_for_reuse(self, answers: Answers) -> None:
        self._reusable = answers
        self._reusable_at = time.monotonic()

    def _take_reusable(self) -> Answers:
        answers = self._reusable if time.monotonic() - self._reusable_at < _REUSE_S else {}
        self._reusable = {}
        return answers

    def _peers(self) -> dict[str, Peer]:
        return {} if self._is_local else {peer.name: peer for peer in paired_workers().all()}

    def _ask(self, names: Collection[str], peers: Mapping[str, Peer], known: Answers, briefly: bool = False) -> Answers:
        """Returns an answer for each name. Those that aren't `known` are all asked at once."""
        plain = [name for name in names if name in self._plain_names and name not in known]
        paired = [name for name in dict.fromkeys(names) if name in peers and name not in known]
        with ThreadPoolExecutor(1, "llmrun_probe") as thread:
            paired_answers = thread.submit(probe_paired, [peers[name] for name in paired], briefly)
            answers = known | dict(zip(plain, probe_each(plain), strict=True))
            answers |= dict(zip(paired, paired_answers.result(), strict=True))
        for name in plain:
            if isinstance(worker := answers[name], Worker):
                remember_worker(worker)
        answers = {name: answers.get(name) or WorkerError(f"Worker {name} is no longer paired.") for name in names}
        self._latest = self._latest | answers
        return answers


def _wanted(peers: Iterable[str], options: LoadOptions) -> list[str]:
    """Returns the paired workers that a load may use. A placement by hand takes only those that it names."""
    params = options.params
    if params.devices is None and not (params.layers or is_by_hand(params)):
        return list(peers)
    return [name for name in peers if _is_named(name, options)]


def _is_named(worker: str, options: LoadOptions) -> bool:
    return any(absent_workers.is_of(device, [worker]) for device in absent_workers.named_devices(options.params))


def _absent(answers: Answers) -> dict[str, WorkerError]:
    return {name: answer for name, answer in answers.items() if isinstance(answer, WorkerError)}

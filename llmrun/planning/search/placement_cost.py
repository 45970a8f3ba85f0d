"""Predicts how long a placement takes for a turn, with several steps in flight.

A token passes the devices one after another, so one user's decoding takes the sum of their times. A prompt is cut into
pieces. The first takes that sum too, and each further one takes the time of the slowest of these:

- Each worker, whose devices run one after another. Its round trip delays a piece, but doesn't keep it busy.
- The thread that submits the steps. It runs the local devices, and waits for every worker whose result this machine
  computes on.
- A local GPU that comes last. Among several that takes llama.cpp's pipeline parallelism, which costs memory and rules
  out any tensor override.
"""

import enum
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llmrun.config.pieces import piece_sizes
from llmrun.planning.search.memory_cost import MemoryCosts
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, Setup
from llmrun.planning.search.step_time import TimeCosts
from llmrun.planning.search.topology import Cluster, Node

_COMPANY_USERS = 4
_GPU_ALLOC_SIZE_QUERIES = 1  # round trips in which llama.cpp asks a worker for the tensor sizes of a new batch shape


@dataclass(frozen=True)
class Workload:
    """One request, with none of its prompt cached."""

    prompt_tokens: int
    reply_tokens: int

    @staticmethod
    def typical(context: int) -> "Workload":
        """Returns the typical turn, which is shorter in a short context."""
        return Workload(max(1, min(2000, context // 2)), max(1, min(500, context // 8)))

    @staticmethod
    def short_reply(context: int) -> "Workload":
        """Returns the typical turn with a quarter of its reply, as when the model only calls a tool."""
        typical = Workload.typical(context)
        return Workload(typical.prompt_tokens, max(1, typical.reply_tokens // 4))


SHORT_CHAT = Workload(prompt_tokens=32, reply_tokens=128)


class Times(NamedTuple):
    first_token_s: float
    per_token_s: float
    total_s: float


class Company(enum.Enum):
    """How several users write as many tokens again as the reply has."""

    NONE = enum.auto()  # they write nothing
    BATCHED = enum.auto()  # each step has a token of every user, and passes all stages before the next starts
    OVERLAPPED = enum.auto()  # each step has one token, and follows the one before it at the slowest stage's pace


class Schedule(NamedTuple):
    """One way in which the engine may run a workload."""

    piece_tokens: int
    company: Company = Company.NONE


class Share(NamedTuple):
    """What a stage adds to a schedule's time, which is the sum of the paths plus the longest time that one is busy."""

    path_s: Any  # for the steps that nothing overlaps with
    busy_s: Any  # for the steps that follow others closely
    waited_s: Any  # for the same steps, if the submitting thread waits for each


class Costs(MemoryCosts):
    """The cost model for one setup and one workload, which is the typical turn unless another is given."""

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup, workload: Workload | None = None) -> None:
        super().__init__(sizes, cluster, setup)
        self.workload = workload or Workload.typical(setup.context)
        self._steps = TimeCosts(sizes, cluster, setup)
        self._shares: dict[tuple[Schedule, str, int, int, bool], Share] = {}  # placements have most stages in common
        self._reply_depth = self.workload.prompt_tokens + self.workload.reply_tokens / 2

    def times(self, placement: Placement) -> Times:
        """Returns the predicted times of the workload for one user, at the best size of piece."""
        stages = self._stages(placement)
        per_token_s = float(sum(self.decode_s(*stage) for stage in stages)) + self._output_s(stages[-1][0], rows=1)
        total_s = min(self.schedule_s(placement, Schedule(tokens)) for tokens in self._piece_sizes_of(placement))
        return Times(total_s - self.workload.reply_tokens * per_token_s, per_token_s, total_s)

    def in_company_s(self, placement: Placement) -> float:
        """Returns the time of the workload together with other users' tokens, in the fastest schedule."""
        schedules = itertools.product(self._piece_sizes_of(placement), self.companies())
        return min(self.schedule_s(placement, Schedule(*each)) for each in schedules)

    def decode_pace_s(self, placement: Placement) -> float:
        """Returns the time from one token to the next where decode steps overlap."""
        whole_prompt = self.workload.prompt_tokens  # so that no further piece keeps a stage busy
        overlapped_s = self.schedule_s(placement, Schedule(whole_prompt, Company.OVERLAPPED))
        return (overlapped_s - self.schedule_s(placement, Schedule(whole_prompt))) / self.workload.reply_tokens

    def piece_sizes(self) -> list[int]:
        """Returns the sizes of piece, largest first. A placement without a worker has only the first."""
        prompt_tokens = self.workload.prompt_tokens
        return piece_sizes(prompt_tokens, prompt_tokens, min(self.setup.ubatch_size, prompt_tokens))

    def companies(self) -> list[Company]:
        """Returns the ways to serve several users. Their steps overlap only with the output layer on a worker."""
        return [Company.BATCHED] if self.setup.output else [Company.BATCHED, Company.OVERLAPPED]

    def schedule_s(self, placement: Placement, schedule: Schedule) -> float:
        """Returns the time of one schedule, for stages in any order."""
        stages = self._stages(placement)
        waited_count = self._waited_count(stages)
        path_s = 0.0
        submitting_s = 0.0
        busy_s: dict[str, float] = defaultdict(float)
        for index, (node, start, end) in enumerate(stages):
            last = index == len(stages) - 1
            key = (schedule, node.name, start, end, last)
            if key not in self._shares:
                self._shares[key] = self.share(schedule, node, start, end, last)
            share = self._shares[key]
            path_s += share.path_s
            if node.name == self.cluster.host.name and not self.cluster.host_overlaps:
                path_s += share.waited_s
            elif index < waited_count:
                submitting_s += share.waited_s
            else:
                busy_s[node.runner] += share.busy_s
        return float(path_s + max([submitting_s, *busy_s.values()]))

    def share(self, schedule: Schedule, node: Node, start: Any, end: Any, last: bool = False) -> Share:
        """Returns a stage's part in a schedule. The last stage's includes the output layer, wherever that is."""
        prompt_tokens = self.workload.prompt_tokens
        reply_tokens = self.workload.reply_tokens
        round_trip_s = node.link.round_trip_s

        def decode_s(users: int) -> Any:
            return self.decode_s(node, start, end, users) + (self._output_s(node, users) if last else 0)

        piece_s = self._steps.piece_s(node, start, end, schedule.piece_tokens, prompt_tokens / 2, last)
        token_s = decode_s(users=1)
        path_s = piece_s + round_trip_s + self._once_s(node) + reply_tokens * token_s
        if last:
            path_s = path_s + self._output_s(node, rows=1)

        further_pieces = prompt_tokens / schedule.piece_tokens - 1
        busy_s = further_pieces * piece_s
        round_trips = 0 if last else further_pieces
        if schedule.company is Company.BATCHED:
            path_s = path_s + reply_tokens / _COMPANY_USERS * decode_s(_COMPANY_USERS)
        elif schedule.company is Company.OVERLAPPED:
            busy_s = busy_s + reply_tokens * (token_s - round_trip_s)
            round_trips += reply_tokens
        return Share(path_s, busy_s, busy_s + round_trips * round_trip_s)

    def decode_s(self, node: Node, start: Any, end: Any, users: int = 1) -> Any:
        """Returns the time that a stage adds to a step in the middle of the reply, with its round trip."""
        return self._steps.decode_s(node, start, end, users, self._reply_depth) + node.link.round_trip_s

    def overlaps(self, node: Node, start: Any, last: bool) -> Any:
        """Returns whether the node works on while the next step is submitted, if no local stage follows it.

        It can't if the host computes some of its experts. Of the local devices only a last GPU can, and only if it is
        the lone one or is pipelined.
        """
        is_free_gpu = node.name != self.cluster.host.name and (len(self.cluster.local_gpus) < 2 or self.setup.pipelined)
        return (np.asarray(start) >= self.setup.cpu_experts) & (node.remote or (last and is_free_gpu))

    def _stages(self, placement: Placement) -> list[tuple[Node, int, int]]:
        return [(self.cluster.node(name), *span) for name, span in placement.spans().items()]

    def _waited_count(self, stages: list[tuple[Node, int, int]]) -> int:
        """Returns the number of leading stages that the submitting thread runs or waits for."""
        count = 0
        for index, (node, start, _) in enumerate(stages):
            follows_sibling = 0 < count == index and stages[index - 1][0].runner == node.runner
            if follows_sibling or not self.overlaps(node, start, last=index == len(stages) - 1):
                count = index + 1
        return count

    def _piece_sizes_of(self, placement: Placement) -> list[int]:
        has_worker = any(self.cluster.node(name).remote for name, _ in placement.stages)
        return self.piece_sizes() if has_worker else self.piece_sizes()[:1]

    def _once_s(self, node: Node) -> float:
        """Returns the time that using this node adds once to a turn."""
        queries = _GPU_ALLOC_SIZE_QUERIES if node.remote and not node.is_cpu else 0
        return queries * node.link.round_trip_s + node.penalty_s

    def _output_s(self, last: Node, rows: int) -> float:
        return self._steps.output_s(self.cluster.node(self.setup.output) if self.setup.output else last, rows)

"""Describes the rows of the pipeline benchmark: their workers, their requests, and llama-server's best flags."""

import functools
from dataclasses import dataclass, replace

from benchmarks.contests import CONTESTS, MakeBodies
from benchmarks.emulated_link import Link
from benchmarks.pacing import BOUND_BY_ARITHMETIC, LIKE_A_GPU, Pace
from benchmarks.workers import OUTPUT_TENSORS, WIFI, WIRED
from benchmarks.workloads import WORKLOADS, code_edit, document

_SMALL = "smollm2:135m"
_LARGE = "smollm2:360m"

# The small model's blocks take 12 ms a step on it. A shorter step would be faster than one real core.
_FAST_GPU = Pace("paced like a fast GPU", megabytes_per_s=9000, gigaflops=400)

# The host has little to compute, and a second thread would spin on a core that the workers need.
_OUTPUT_ON_HOST = ("-t", "1", "-ot", f"{OUTPUT_TENSORS}=CPU")
_SHORT_NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "16")
# llama-server keeps two workers busy at most, so of four it is fastest when two hold nearly all the blocks.
_ON_TWO_OF_FOUR = "14,1,1,15"


@dataclass(frozen=True)
class Row:
    """Describes one workload on one cluster, and what llmrun is compared with there."""

    title: str
    bodies: MakeBodies  # makes the requests of one lap
    laps: int
    worker_count: int
    link: Link | None  # None is bare loopback
    pace: Pace | None  # None is the real CPU's
    model: str = _SMALL
    draft_model: str | None = None  # for llmrun. At every length that was tried, llama-server gains nothing by it.
    hand_tuned_flags: tuple[str, ...] | None = None  # with None, llama-server doesn't run
    hand_tuned_split: str | None = None  # its best -ts, where that is uneven. It then also runs with an even one.
    against_baseline: bool = False
    in_halves: bool = False  # otherwise llmrun's planner divides the model
    is_edit: bool = False
    to_first_token: bool = False  # the speed is that of reading the prompt

    @property
    def cluster(self) -> str:
        """Returns a description of the workers, which says what is emulated."""
        count = "1 worker" if self.worker_count == 1 else f"{self.worker_count} workers"
        link = f"emulated links ({self.link})" if self.link else "bare loopback"
        return f"{count} {self.pace or 'on one real CPU thread each'}, {link}"


def _requests(workload: str, output_tokens: int) -> MakeBodies:
    return functools.partial(replace(WORKLOADS[workload], output_tokens=output_tokens).bodies, penalties=False)


def _on_wifi(name: str) -> Row:
    """Returns a row that runs the named contest's requests against the baseline."""
    bodies = CONTESTS[name].bodies
    return Row(name, bodies, 3, 2, WIFI, None, against_baseline=True, in_halves=True, is_edit=bodies is code_edit)


_LONG_PROMPT = replace(WORKLOADS["prompt"], prompt=functools.partial(document, 970))  # 1,000 with the template
_SHORT_EDIT = functools.partial(code_edit, shortest=120, longest=180)

_on_gpus = functools.partial(Row, laps=2, worker_count=4, link=WIRED, pace=LIKE_A_GPU)
_on_slow_arithmetic = functools.partial(Row, laps=2, worker_count=4, link=WIRED, pace=BOUND_BY_ARITHMETIC)
_on_real_cpus = functools.partial(
    Row, laps=3, worker_count=2, link=None, pace=None, model=_LARGE, against_baseline=True, in_halves=True
)

ROWS = {
    "prompt": _on_gpus(
        "A 1,000-token prompt",
        functools.partial(_LONG_PROMPT.bodies, penalties=False),
        hand_tuned_flags=("-ub", "64", *_OUTPUT_ON_HOST),
        hand_tuned_split=_ON_TWO_OF_FOUR,
        to_first_token=True,
    ),
    "users": _on_slow_arithmetic(
        "Eight users",
        _requests("crowd", 24),
        hand_tuned_flags=("-ub", "8", *_OUTPUT_ON_HOST),
        hand_tuned_split=_ON_TWO_OF_FOUR,
    ),
    "draft": _on_slow_arithmetic(
        "Prose with a draft model",
        _requests("chat", 40),
        model=_LARGE,
        draft_model=_SMALL,
        hand_tuned_flags=("-ub", "8", *_OUTPUT_ON_HOST),
        hand_tuned_split=_ON_TWO_OF_FOUR,
    ),
    "edit": _on_slow_arithmetic(
        "Code edit",
        _SHORT_EDIT,
        hand_tuned_flags=("-ub", "8", *_OUTPUT_ON_HOST, *_SHORT_NGRAMS),
        hand_tuned_split=_ON_TWO_OF_FOUR,
        is_edit=True,
    ),
    "gpu-users": _on_gpus("Eight users", _requests("crowd", 24), hand_tuned_flags=_OUTPUT_ON_HOST),
    "alone": Row(
        "Prose on one worker",
        _requests("chat", 96),
        laps=6,
        worker_count=1,
        link=WIRED,
        pace=_FAST_GPU,
        hand_tuned_flags=_OUTPUT_ON_HOST,
        against_baseline=True,
    ),
    "cpu-users": _on_real_cpus("Eight users", _requests("crowd", 32)),
    "cpu-edit": _on_real_cpus("Code edit", code_edit, is_edit=True),
    "wifi-prose": _on_wifi("Wi-Fi: prose"),
    "wifi-users": _on_wifi("Wi-Fi: eight users"),
    "wifi-edit": _on_wifi("Wi-Fi: code edit"),
}

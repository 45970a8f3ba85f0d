"""Says how long a worker may take to answer at the very most, going by what it was sent and by its earlier answers."""

import collections
import statistics
from typing import NamedTuple

STEP_GRACE_S = 8.0  # added to every step's deadline
OTHER_WORK_S = 30.0  # for work other than a step

_FIRST_STEP_S = 60.0  # it pages the weights in, and compiles kernels
_LEAST_BYTES_PER_S = 100e6  # at which a device clears a buffer or pages weights in
_SAFETY_FACTOR = 4
_KEPT_SAMPLES = 8


class Work(NamedTuple):
    """What a worker has been sent since the request that it answers before this one."""

    graphs: int = 0
    input_bytes: int = 0  # activations and masks, which grow with a step's tokens and with what they attend to
    fresh_bytes: int = 0  # allocated or restored since the last graph before these, which the device must first take in


class StepDeadline:
    """Learns one worker's pace. One thread calls `observe`, and any may call `deadline_s`."""

    def __init__(self) -> None:
        self._samples: dict[int, collections.deque[tuple[int, float]]] = {}  # by the bit length of their input bytes

    def observe(self, work: Work, seconds: float) -> None:
        """Learns from a step, unless it came after an allocation or a restore, whose time says nothing of others."""
        if work.graphs and not work.fresh_bytes:
            sample = (max(1, work.input_bytes), seconds)
            samples = self._samples.get(work.input_bytes.bit_length(), ())
            # It is replaced whole, so that another thread never sees it empty or changing.
            self._samples[work.input_bytes.bit_length()] = collections.deque([*samples, sample], _KEPT_SAMPLES)

    def deadline_s(self, work: Work) -> float:
        """A step with n times the inputs of the most alike ones takes at most n times as long as they usually do."""
        clearing_s = work.fresh_bytes / _LEAST_BYTES_PER_S
        if not work.graphs:
            return OTHER_WORK_S + clearing_s
        known = self._samples.copy()
        if not known:
            return _FIRST_STEP_S + clearing_s
        nearest = min(known, key=lambda each: abs(each - work.input_bytes.bit_length()))
        expected_s = statistics.median_high(
            seconds * max(1, work.input_bytes / input_bytes) for input_bytes, seconds in known[nearest]
        )
        return STEP_GRACE_S + _SAFETY_FACTOR * expected_s + clearing_s

"""Shows how the weights reach the workers: how many bytes, how fast, and how long the rest will take."""

import logging
import time
from collections.abc import Callable

from llmrun.config.units import duration, size
from llmrun.types.plans import Plan
from llmrun.types.workers import WeightsSent

_LOG_INTERVAL_S = 1.0
_LONG_LOAD_S = 20.0  # after which a line comes less often
_LONG_LOG_INTERVAL_S = 10.0

_log = logging.getLogger("llmrun.progress")


class LoadProgress:
    """Logs a line for each of the workers' devices now and then, and tells `on_share` of every report."""

    def __init__(
        self, plan: Plan, on_share: Callable[[str, float], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._weights_bytes = {device.name: device.weights_bytes for device in plan.devices}
        self._on_share = on_share
        self._clock = clock
        self._first: dict[str, tuple[float, int]] = {}  # the time and the bytes of each device's first report
        self._logged_at: dict[str, float] = {}

    def update(self, sent: WeightsSent) -> None:
        name = sent.worker if sent.worker in self._weights_bytes else f"{sent.worker}/{sent.device}"
        total_bytes = self._weights_bytes.get(name)
        if not total_bytes:
            return
        done_bytes = min(sent.size_bytes, total_bytes)
        self._on_share(name, done_bytes / total_bytes)

        now = self._clock()
        started_at, first_bytes = self._first.setdefault(name, (now, done_bytes))
        line = f"Loading {name}: {size(done_bytes)} of {size(total_bytes)}"
        if done_bytes > first_bytes and now > started_at:
            bytes_per_s = (done_bytes - first_bytes) / (now - started_at)
            line += f", {size(bytes_per_s)}/s, {_time_left((total_bytes - done_bytes) / bytes_per_s)} left"
        interval_s = _LOG_INTERVAL_S if now - started_at < _LONG_LOAD_S else _LONG_LOG_INTERVAL_S
        if name not in self._logged_at or now - self._logged_at[name] > interval_s:
            self._logged_at[name] = now
            _log.info("%s", line)


def _time_left(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 120 else duration(seconds)

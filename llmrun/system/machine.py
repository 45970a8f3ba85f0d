"""Identifies this machine, gives its default number of threads, and tells how busy it is."""

import hashlib
import socket
import time
import uuid
from pathlib import Path

from llmrun.system import cores


def machine_id() -> str:
    """Returns an id that is the same for all processes that share this machine's memory, containers included."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        identity = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def default_threads() -> int:
    """Returns the number of fast cores that this process may use."""
    return cores.threads_for(cores.machine_cores(), cores.affinity(), cores.cpu_quota())


class OthersUse:
    """Measures how much of the machine's processors other processes take, from its making on."""

    def __init__(self) -> None:
        self._start = self._seconds()

    def share(self) -> float:
        """Returns a number from about 0 to 1."""
        others_s, total_s = (now - start for now, start in zip(self._seconds(), self._start, strict=True))
        return others_s / total_s if total_s else 0

    def _seconds(self) -> tuple[float, float]:
        import psutil  # set-up imports this module before any package is installed

        times = psutil.cpu_times()
        busy_s = times.user + times.system + getattr(times, "nice", 0)
        return busy_s - time.process_time(), time.monotonic() * (psutil.cpu_count() or 1)

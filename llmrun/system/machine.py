"""This machine's identity and its processor."""

import hashlib
import os
import socket
import uuid
from pathlib import Path


def machine_id() -> str:
    """The same for all that share this machine's memory, containers included."""
    try:
        mark = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        mark = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(mark.encode()).hexdigest()[:16]


def default_threads() -> int:
    """One per physical core that this process may use: ggml's threads spin, and gain nothing from SMT."""
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores

"""Identifies this machine, and counts its cores."""

import hashlib
import os
import socket
import uuid
from pathlib import Path


def machine_id() -> str:
    """Returns an id that is the same for all processes that share this machine's memory, containers included."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        identity = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def default_threads() -> int:
    """Returns the number of physical cores that this process may use. ggml's threads spin, so SMT gains nothing."""
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores

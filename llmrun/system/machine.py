"""Identifies this machine, and gives its default number of threads."""

import hashlib
import socket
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

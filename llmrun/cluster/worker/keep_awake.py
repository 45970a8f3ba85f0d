"""Keeps this machine from going to sleep by itself, where the platform allows."""

import contextlib
import ctypes
import shutil
import subprocess
import sys

# Each lasts as long as its `cat`, which ends with its input, and so with this process at the latest.
_INHIBITORS = (
    ("systemd-inhibit", "--what=idle:sleep", "--who=llmrun", "--why=A model runs here", "--no-ask-password", "cat"),
    ("caffeinate", "-i", "cat"),
)
_ES_CONTINUOUS, _ES_SYSTEM_REQUIRED = 0x80000000, 1


class KeepAwake:
    """For one thread."""

    def __init__(self) -> None:
        self._inhibitor: subprocess.Popen[bytes] | None = None

    def set(self, wanted: bool) -> None:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetThreadExecutionState(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED * wanted)
        elif wanted and not self._inhibitor:
            if command := next((each for each in _INHIBITORS if shutil.which(each[0])), None):
                with contextlib.suppress(OSError):
                    quiet = subprocess.DEVNULL
                    self._inhibitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        elif wanted and self._inhibitor:
            self._inhibitor.poll()  # one that was refused isn't tried again until the next use
        elif self._inhibitor:
            try:
                self._inhibitor.communicate(timeout=1)
            except subprocess.TimeoutExpired:
                self._inhibitor.kill()
            self._inhibitor = None

"""This module keeps the machine from idle sleep while its worker is in use, where the platform allows."""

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
# These are flags of Windows' SetThreadExecutionState.
_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 1


class KeepAwake:
    """Owns the process that inhibits sleep. Always call it from one thread, since Windows keeps the state by thread."""

    def __init__(self) -> None:
        self._inhibitor: subprocess.Popen[bytes] | None = None

    def set(self, wanted: bool) -> None:
        """Starts or stops inhibiting sleep. It may be called again and again with the same value."""
        if sys.platform == "win32":
            flags = _ES_CONTINUOUS | _ES_SYSTEM_REQUIRED if wanted else _ES_CONTINUOUS
            ctypes.windll.kernel32.SetThreadExecutionState(flags)
        elif wanted:
            self._start()
        else:
            self._stop()

    def _start(self) -> None:
        if self._inhibitor:
            self._inhibitor.poll()  # This reaps one that was refused, which isn't tried again until the next use.
            return
        command = next((each for each in _INHIBITORS if shutil.which(each[0])), None)
        if command:
            with contextlib.suppress(OSError):
                self._inhibitor = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )

    def _stop(self) -> None:
        if not self._inhibitor:
            return
        try:
            self._inhibitor.communicate(timeout=1)
        except subprocess.TimeoutExpired:
            self._inhibitor.kill()
        self._inhibitor = None

"""How `serve` and `worker` end when a service manager tells them to."""

import signal
import sys

from llmrun.config import checks

DEFAULT_DRAIN_S = 30


def drain_seconds(given: float | None) -> float:
    return checks.number("--drain", DEFAULT_DRAIN_S if given is None else given, 0, 86400)


def exit_cleanly_on_request() -> None:
    for name in ("SIGTERM", "SIGBREAK"):  # the latter is Windows'
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: sys.exit(0))

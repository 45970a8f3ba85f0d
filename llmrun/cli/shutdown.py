"""Lets `serve` and `worker` drain and exit cleanly when a service manager tells them to stop."""

import signal
import sys

from llmrun.config import checks
from llmrun.config.server_settings import DEFAULT_DRAIN_S, MAX_DRAIN_S


def drain_seconds(given: float | None) -> float:
    """Returns the checked value of `--drain`, or its default."""
    return checks.number("--drain", DEFAULT_DRAIN_S if given is None else given, 0, MAX_DRAIN_S)


def exit_cleanly_on_request() -> None:
    """Makes SIGTERM raise SystemExit with status 0 in the main thread, so that clean-up runs."""
    for name in ("SIGTERM", "SIGBREAK"):  # the latter is Windows'
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: sys.exit(0))

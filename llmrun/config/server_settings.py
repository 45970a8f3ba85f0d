"""Declares the settings of `llmrun serve` that the `server` table of a file of presets may hold."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from llmrun.config import checks
from llmrun.config.option import Check
from llmrun.errors import ArgumentError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
DEFAULT_DRAIN_S = 30
MAX_DRAIN_S = 24 * 60 * 60


@dataclass(frozen=True)
class ServerSettings:
    """Holds checked values, each under the name of its flag."""

    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    api_key: tuple[str, ...] = ()
    insecure: bool = False
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    drain: float = DEFAULT_DRAIN_S
    log_file: str | None = None

    def with_flags(self, **given: Any) -> Self:
        """Returns a copy with the flags checked and applied. None leaves a setting as it is."""
        checked = {
            name: SERVER_CHECKS[name](f"--{name.replace('_', '-')}", value)
            for name, value in given.items()
            if value is not None
        }
        return replace(self, **checked)


def _keys(name: str, value: object) -> tuple[str, ...]:
    keys = (value,) if isinstance(value, str) else value
    # The value is never quoted, since the error may go to a log.
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"{name} must be a string, or a list of strings.")
    if "" in keys:
        raise ArgumentError(f"{name} has an empty value, perhaps from an unset variable. Give one, or leave it out.")
    return checks.texts(name, keys)


SERVER_CHECKS: dict[str, Check] = {
    "host": checks.text,
    "port": partial(checks.integer, low=0, high=65535),
    "api_key": _keys,
    "insecure": checks.flag,
    "allow_origin": checks.texts,
    "allow_host": checks.texts,
    "drain": partial(checks.number, low=0, high=MAX_DRAIN_S),
    "log_file": checks.c_text,
}

"""This module names the sessions that child processes hold on paired workers, and remembers which have ended."""

import collections
import secrets

from llmrun.types.workers import RelayConfig

_ended_session_ids = collections.deque[str](maxlen=32)


def new_session(purpose: str, patience: float) -> RelayConfig:
    """Returns the settings for the relay of a child that is about to start."""
    return RelayConfig(secrets.token_hex(16), purpose, patience)


def note_ended(session: RelayConfig) -> None:
    """Records that the session's child has been stopped. It may be called again."""
    if session.session_id not in _ended_session_ids:
        _ended_session_ids.append(session.session_id)


def ended_sessions() -> list[str]:
    """Returns the ids of the sessions that ended last, for a probe to pass on.

    A worker that was cut off has not heard of their end, and would hold their memory until its deadline.
    """
    return list(_ended_session_ids)

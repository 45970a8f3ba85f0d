"""Describes the software that a machine runs, as `doctor` and `devices` show it."""

from typing import NamedTuple


class Installation(NamedTuple):
    """A machine's llmrun and llama.cpp. A worker sends these fields, and `devices --json` prints them."""

    llmrun: str  # its version
    commit: str  # of llama.cpp
    backend: str
    origin: str  # of llama.cpp's libraries, in words

    def __str__(self) -> str:
        return f"llmrun {self.llmrun}, llama.cpp {self.commit} for {self.backend}, {self.origin}"

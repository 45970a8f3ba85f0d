"""Ends a code completion at the end of a line, as llama-server's `n_indent` and `t_max_predict_ms` do."""

import time
from collections.abc import Callable


class LineLimits:
    """Watches one choice's text for a line that leaves the cursor's block, or that ends after the time is up."""

    def __init__(self, indent: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._least_indent = indent
        self._seconds = seconds  # from the first token
        self._clock = clock
        self._first_token_at: float | None = None
        self._indent: int | None = None  # of the present line, while it is blank. The first line has none.
        self.is_reached = False

    def feed(self, text: str) -> str:
        """Takes the next token's text, and returns the part of it that is within the limits."""
        now = self._clock()
        if self._first_token_at is None:
            self._first_token_at = now
        if "\n" in text and now - self._first_token_at > self._seconds:
            self.is_reached = True
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:  # an empty line counts too
                self.is_reached = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return text

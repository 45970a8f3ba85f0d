"""Handles a request's stop strings: it ends the text before the first, and lets no part of one be sent.

`Detokenizer` passes each piece of a reply's answer through here. `Request` ends the reply once one has been found.
"""

from collections.abc import Sequence


class StopStrings:
    """Watches one choice's text, and holds back its end for as long as that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None  # the stop string that has ended the text

    def is_stop_token(self, data: bytes) -> bool:
        """Tells whether a control token with these bytes spells a stop string.

        Control tokens are left out of the text, so `feed` never sees them. Such a one ends the reply as an end token.
        """
        return data.decode(errors="replace") in self._stops

    def feed(self, piece: str, last: bool) -> str:
        """Takes the next piece of the text, and returns what may be sent now. After the `last`, nothing is held."""
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if matches:
            end, self.found = min(matches)
        elif last:
            end = len(text)
        else:
            end = self._safe_length(text)
        self._held = text[end:]
        return text[:end]

    def feed_marker(self, marker: str) -> str:
        """Takes a marker between the parts of a reply, and returns it. Only a stop string that is all of it counts."""
        if marker not in self._stops:
            return marker
        self.found = marker
        return ""

    def _safe_length(self, text: str) -> int:
        """Returns the first place from which the text could still become a stop string, or else its length."""
        end = len(text)
        for stop in self._stops:
            earliest = max(0, len(text) - len(stop) + 1)
            place = text.find(stop[0], earliest, end)
            while place >= 0 and not stop.startswith(text[place:]):
                place = text.find(stop[0], place + 1, end)
            if place >= 0:
                end = place
        return end

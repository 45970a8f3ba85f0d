"""Finds the request that keeps crashing the engine, so that it fails alone."""

from collections.abc import Collection, Mapping

from llmrun.runtime.lifecycle.request_state import RequestState

_SUSPICIOUS, GUILTY = 2, 3  # crashes since a request's last token
PATIENCE = 2  # times as many, where a worker was lost. The request may have crashed that too.


class Blame:
    def __init__(self, entries: Mapping[int, RequestState]) -> None:
        self._entries, self._suspects = entries, list[int]()

    @property
    def on_trial(self) -> int | None:
        """Until it has made a token or has ended, no other request is sent."""
        for id in self._suspects:
            if (entry := self._entries.get(id)) and entry.crashes:
                return id
        self._suspects = []
        return None

    def crashed_with(self, ids: Collection[int], lost_worker: bool) -> int | None:
        """Returns the guilty one."""
        present = {id: entry for id in ids if (entry := self._entries.get(id))}
        for entry in present.values():
            entry.crashes += 1 / PATIENCE if lost_worker else 1
        self._suspects = [id for id, entry in list(self._entries.items()) if entry.crashes >= _SUSPICIOUS]
        return next((id for id, entry in present.items() if entry.crashes >= GUILTY and len(ids) == 1), None)

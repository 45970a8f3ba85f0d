"""Reports the fields of a request that llmrun ignored: in a header of the response, and once each in the log."""

import logging
from contextvars import ContextVar
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER = "X-Ignored-Fields"

_MAX_NAME_LENGTH = 80
_MAX_HEADER_LENGTH = 2048  # nginx's default buffer takes 4,096 bytes for all the headers of a response
_MAX_LOGGED_NAMES = 1000
_ELLIPSIS = "..."

_log = logging.getLogger("llmrun")


class _Notes:
    """Holds the names of one request's ignored fields, as many as fit the header. They are safe to print."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}  # in the order in which they were noted
        self.is_cut = False
        self._length = len(_ELLIPSIS)

    def add(self, name: str) -> None:
        if self.is_cut:
            return
        shown = quote(name[:_MAX_NAME_LENGTH], safe="[]$", errors="replace") or '""'
        if len(name) > _MAX_NAME_LENGTH:
            shown += _ELLIPSIS
        if shown in self.names:
            return
        self._length += len(f"{shown}, ")
        self.is_cut = self._length > _MAX_HEADER_LENGTH
        if not self.is_cut:
            self.names[shown] = None

    def header_value(self) -> bytes:
        return ", ".join([*self.names, _ELLIPSIS] if self.is_cut else self.names).encode()


_current: ContextVar[_Notes] = ContextVar("ignored_fields")  # a handler's thread gets a copy of the context


def note_ignored(name: str, where: str = "") -> None:
    """Notes that a field of the current request is ignored. Call it before the handler returns.

    `where` is the path of the object that has the field, with no indexes, such as `options` or `messages[]`.
    """
    if notes := _current.get(None):
        notes.add(f"{where}.{name}" if where else name)


class IgnoredFieldsMiddleware:
    """Collects each request's notes, and reports them as its response starts. It runs on the event loop's thread."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes = _Notes()

        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start" and notes.names:
                self._log_new(list(notes.names))
                header = (HEADER.lower().encode(), notes.header_value())
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        token = _current.set(notes)
        try:
            await self._app(scope, receive, send_with_header)
        finally:
            _current.reset(token)

    def _log_new(self, names: list[str]) -> None:
        new = [name for name in names if name not in self._logged][: _MAX_LOGGED_NAMES - len(self._logged)]
        if not new:
            return
        self._logged.update(new)
        _log.warning("Ignoring these fields of a request, now and from here on: %s", ", ".join(new))
        if len(self._logged) == _MAX_LOGGED_NAMES:
            _log.warning("No more ignored fields will be logged. The header %s still names them.", HEADER)

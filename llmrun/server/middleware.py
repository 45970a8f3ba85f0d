"""Refuses a request before any route sees it: from another site, without the key, too large, or one too many."""

from collections.abc import Collection
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmrun.config.units import size
from llmrun.server import limits
from llmrun.server.access import Access
from llmrun.server.dialects import dialect_of
from llmrun.server.http import json_response

_TOO_LARGE = f"The request's body is larger than {size(limits.BODY_BYTES)}. Send less at a time."


class _Refusal(NamedTuple):
    message: str
    status: int
    code: str | None = None


class AdmissionMiddleware:
    """Counts the open requests and the bytes of their bodies. It runs on the event loop's thread, so it has no lock.

    The `public_paths` need no key. The `control_paths` don't count as open requests, since they must get through to a
    server that is full.
    """

    def __init__(
        self, app: ASGIApp, access: Access, public_paths: Collection[str], control_paths: Collection[str]
    ) -> None:
        self._app = app
        self._access = access
        self._public_paths = public_paths
        self._control_paths = control_paths
        self._open_requests = 0
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        is_counted = scope["method"] == "POST" and scope["path"] not in self._control_paths
        if refusal := self._refusal(scope, is_counted):
            body = dialect_of(scope["path"]).error_body(refusal.message, refusal.status, refusal.code)
            await json_response(body, refusal.status)(scope, receive, send)
            return
        body_bytes = 0

        async def receive_within_limits() -> Message:
            """Counts the body as it comes, since a chunked one doesn't say how long it is."""
            nonlocal body_bytes
            message = await receive()
            new_bytes = len(message.get("body", b""))
            body_bytes += new_bytes
            self._open_bytes += new_bytes
            if body_bytes > limits.BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            if new_bytes and body_bytes > limits.SMALL_BODY_BYTES and self._open_bytes > limits.OPEN_BODY_BYTES:
                raise HTTPException(429, f"Open requests hold {size(limits.OPEN_BODY_BYTES)}. Try again shortly.")
            return message

        if is_counted:
            self._open_requests += 1
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            if is_counted:
                self._open_requests -= 1
            self._open_bytes -= body_bytes

    def _refusal(self, scope: Scope, is_counted: bool) -> _Refusal | None:
        """Returns why the request is refused on its headers alone, or None if it may go on."""
        headers = Headers(scope=scope)
        local_address = scope["server"][0] if scope.get("server") else ""
        if reason := self._access.cross_site_refusal(headers, local_address):
            return _Refusal(reason, 403)
        if scope["path"] not in self._public_paths and not self._access.has_key(headers):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            return _Refusal(message, 401, "invalid_api_key")
        declared_length = headers.get("content-length", "").lstrip("0")  # int() refuses thousands of digits, even zeros
        if int(declared_length or 0) > limits.BODY_BYTES:
            return _Refusal(_TOO_LARGE, 413)
        if is_counted and self._open_requests >= limits.OPEN_REQUESTS:
            return _Refusal(f"The server has {limits.OPEN_REQUESTS} requests open. Try again shortly.", 429)
        return None

"""Refuses a request before any route sees it: from another site, without the key, too large, or one too many."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmrun.config.units import size
from llmrun.server import limits
from llmrun.server.access import Access
from llmrun.server.http import json_response
from llmrun.server.routing import Router, router_of
from llmrun.system.sockets import is_loopback

_TOO_LARGE = f"The request's body is larger than {size(limits.BODY_BYTES)}. Send less at a time."


class _Refusal(NamedTuple):
    message: str
    status: int
    code: str | None = None


class AdmissionMiddleware:
    """Counts the open requests and the bytes of their bodies. It runs on the event loop's thread, so it has no lock.

    It leaves the dialect of the request's router in the scope, as `dialect`.
    """

    def __init__(self, app: ASGIApp, access: Access, routers: Sequence[Router]) -> None:
        self._app = app
        self._access = access
        self._routers = routers
        self._open_requests = 0
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        router = router_of(self._routers, scope)
        scope["dialect"] = router.dialect
        is_counted = scope["method"] == "POST" and not router.is_control
        if refusal := self._refusal(scope, router, is_counted):
            body = router.dialect.error_body(refusal.message, refusal.status, refusal.code)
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

    def _refusal(self, scope: Scope, router: Router, is_counted: bool) -> _Refusal | None:
        """Returns why the request is refused on its headers alone, or None if it may go on."""
        headers = Headers(scope=scope)
        local_address = scope["server"][0] if scope.get("server") else ""
        if reason := self._access.cross_site_refusal(headers, local_address):
            return _Refusal(reason, 403)
        if not router.is_public and not self._access.has_key(headers):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            return _Refusal(message, 401, "invalid_api_key")
        if (
            router.is_control
            and not self._access.keys
            and not (scope.get("client") and is_loopback(scope["client"][0]))
        ):
            return _Refusal("From another machine, this route needs a server with --api-key.", 403)
        declared_length = headers.get("content-length", "").lstrip("0")  # int() refuses thousands of digits, even zeros
        if int(declared_length or 0) > limits.BODY_BYTES:
            return _Refusal(_TOO_LARGE, 413)
        if is_counted and self._open_requests >= limits.OPEN_REQUESTS:
            return _Refusal(f"The server has {limits.OPEN_REQUESTS} requests open. Try again shortly.", 429)
        return None

"""Refuses a request before any route sees it: from another site, without the key, too large, or one too many."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmrun.config.units import size
from llmrun.server import limits
from llmrun.server.access import Access
from llmrun.server.dialects import dialect_of
from llmrun.server.http import json_response

_TOO_LARGE = f"The request's body is larger than {size(limits.BODY_BYTES)}. Send less at a time."


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, access: Access, public: Collection[str], unqueued: Collection[str]) -> None:
        """The `public` paths need no key. The `unqueued` ones must get through to a server that is full."""
        self._app, self._access, self._public, self._unqueued = app, access, public, unqueued
        self._open_requests = self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        is_queued, body_bytes = scope["method"] == "POST" and scope["path"] not in self._unqueued, 0
        if refusal := self._refusal(scope, is_queued):
            message, status, code = refusal
            await json_response(dialect_of(scope["path"]).error(message, status, code), status)(scope, receive, send)
            return

        async def counted() -> Message:
            nonlocal body_bytes
            count = len((message := await receive()).get("body", b""))
            body_bytes, self._open_bytes = body_bytes + count, self._open_bytes + count
            if body_bytes > limits.BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            if count and body_bytes > limits.SMALL_BODY_BYTES and self._open_bytes > limits.OPEN_BODY_BYTES:
                raise HTTPException(429, f"Open requests hold {size(limits.OPEN_BODY_BYTES)}. Try again shortly.")
            return message

        self._open_requests += is_queued
        try:
            await self._app(scope, counted, send)
        finally:
            self._open_requests -= is_queued
            self._open_bytes -= body_bytes

    def _refusal(self, scope: Scope, is_queued: bool) -> tuple[str, int, str | None] | None:
        headers = Headers(scope=scope)
        if reason := self._access.refusal(headers, (scope.get("server") or ("",))[0]):
            return reason, 403, None
        if scope["path"] not in self._public and not self._access.has_key(headers):
            return "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", 401, "invalid_api_key"
        if int(headers.get("content-length", "").lstrip("0") or 0) > limits.BODY_BYTES:
            return _TOO_LARGE, 413, None
        if is_queued and self._open_requests >= limits.OPEN_REQUESTS:
            return f"The server has {limits.OPEN_REQUESTS} requests open. Try again shortly.", 429, None
        return None

"""Writes a line to the log for each request, counts it for /metrics, and remembers who has used each model."""

import contextlib
import json
import logging
import re
import time

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmrun.server.http import Json
from llmrun.server.request_record import RequestRecord, current

# Monitors, the web page and llmrun's own commands ask for these all the time, so only -v shows their usual answers.
_POLLED = re.compile(
    r"/(v1/)?health|/status|/metrics|/page/.*|/llmrun/v1/(find|info|status|context|capabilities|clients)"
)
_USUAL_STATUSES = (200, 503)

_CLIENT_LEFT = 499  # nginx's status for a client that left before the response began
_REMEMBERED_CLIENTS = 256
_REQUEST_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKEN_BUCKETS_S = (0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

_log = logging.getLogger("llmrun.requests")


class RequestLog:
    """Holds the open requests, and the sums over the finished ones. Only the event loop's thread changes it.

    A metric's labels are a route's pattern and a model of the pool's, so no client can make them many.
    """

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.metrics = CollectorRegistry()
        self.open: set[RequestRecord] = set()
        self._last_used: dict[tuple[str, str], float] = {}  # by model and client, the oldest first
        self._requests = Counter(
            "llmrun_requests", "HTTP requests that have ended", ["route", "model", "status"], registry=self.metrics
        )
        self._errors = Counter(
            "llmrun_request_errors",
            "Requests that were refused or failed. Status 200 is a failure in mid-stream",
            ["route", "model", "status"],
            registry=self.metrics,
        )
        self._request_s = self._histogram("llmrun_request_seconds", "Time to a request's end", _REQUEST_BUCKETS_S)
        self._first_token_s = self._histogram(
            "llmrun_time_to_first_token_seconds", "Time to a request's first token", _REQUEST_BUCKETS_S
        )
        self._token_s = self._histogram(
            "llmrun_time_per_output_token_seconds", "A request's mean time between tokens", _TOKEN_BUCKETS_S
        )

    def add(self, record: RequestRecord, route: str) -> None:
        """Logs and counts a request that has ended."""
        seconds = time.monotonic() - record.started_at
        is_poll = _POLLED.fullmatch(record.path) and record.status in _USUAL_STATUSES
        _log.log(logging.DEBUG if is_poll else logging.INFO, "%s", record.line(seconds))
        if is_poll:
            return
        self._requests.labels(route, record.model, record.status).inc()
        if record.reason or record.status >= 500:
            self._errors.labels(route, record.model, record.status).inc()
        elif record.runs_model:
            self._observe(record, route, seconds)

    def clients(self) -> list[Json]:
        """Returns each client of each model, with its open requests and the seconds since its last one ended."""
        now = time.monotonic()
        open_keys = [(record.model, record.client) for record in self.open if record.runs_model]
        return [
            {
                "model": model,
                "address": client,
                "requests": open_keys.count((model, client)),
                "idle_s": 0 if (model, client) in open_keys else now - self._last_used[model, client],
            }
            for model, client in dict.fromkeys([*open_keys, *reversed(self._last_used)])
        ]

    def _observe(self, record: RequestRecord, route: str, seconds: float) -> None:
        self._last_used.pop((record.model, record.client), None)
        self._last_used[record.model, record.client] = time.monotonic()
        if len(self._last_used) > _REMEMBERED_CLIENTS:
            del self._last_used[next(iter(self._last_used))]
        self._request_s.labels(route, record.model).observe(seconds)
        if record.first_token_s is not None:
            self._first_token_s.labels(route, record.model).observe(record.first_token_s)
        for reply in record.replies:
            if reply.timings.decode_tokens_per_s:
                self._token_s.labels(route, record.model).observe(
                    len(reply.choices) / reply.timings.decode_tokens_per_s
                )

    def _histogram(self, name: str, help_text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, help_text, ["route", "model"], buckets=buckets, registry=self.metrics)


class RequestLogMiddleware:
    """Gives each request its record, and adds that to the log however the request ends."""

    def __init__(self, app: ASGIApp, log: RequestLog) -> None:
        self._app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = RequestRecord(scope["client"][0] if scope.get("client") else "-", scope["method"], scope["path"])

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = _CLIENT_LEFT if record.has_client_left else message["status"]
            elif record.status >= 400:
                record.note_reason(_message_in(message.get("body", b"")))
            await send(message)

        token = current.set(record)
        self._log.open.add(record)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            current.reset(token)
            self._log.open.discard(record)
            self._log.add(record, getattr(scope.get("route"), "path", "other"))


def _message_in(body: bytes) -> str:
    """Returns the message of an error's body, in any dialect."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    return body.decode(errors="replace")

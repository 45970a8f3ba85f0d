"""Sends JSON to a running server, and raises what it refuses as the error that the call raised there.

It uses `http.client`, whose socket another thread can shut down to cancel a request, and which never uses a proxy.
"""

import contextlib
import http.client
import json
import re
import socket
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import llmrun
from llmrun.config import checks
from llmrun.config.server_settings import DEFAULT_HOST, DEFAULT_PORT
from llmrun.errors import ArgumentError, BusyError, ContextOverflowError, EngineError, Error
from llmrun.system.running_servers import running_servers

Json = dict[str, Any]

PREFIX = "/llmrun/v1"
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
QUICK_S = 10  # for an answer that waits for no model

_CONNECT_S = 5
_DATA = b"data: "
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1", "localhost": "127.0.0.1"}
_ERRORS_BY_STATUS = {400: ArgumentError, 403: ArgumentError, 413: ArgumentError, 429: BusyError}


class NoServerError(EngineError):
    """Nothing answers at the address, or what answers is not llmrun."""


def url_of(host: str, port: int) -> str:
    """Returns the address at which this machine reaches a server that listens there."""
    host = _LOOPBACK.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True)
class Server:
    """Holds a server's checked address and its key. Each call has a connection of its own, so any thread may call."""

    url: str  # with no slash at its end
    key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: object, key: object = None) -> "Server":
        """Checks an address, which may lack `http://` or end in `/v1`. A server of this user's needs no key."""
        text = checks.text("The server's address", url).strip()
        if "://" not in text:
            text = f"http://{text}" if re.search("[:/]", text) else f"http://{text}:{DEFAULT_PORT}"
        text = text.rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(text)
            port = parts.port
            is_valid = parts.scheme in ("http", "https") and not (parts.username or parts.query or parts.fragment)
        except ValueError:
            is_valid = False
        if not (is_valid and parts.hostname and text.isprintable() and " " not in text):
            raise ArgumentError(f"{checks.brief(url)} is not a server's address. Write it like {DEFAULT_URL}.")
        if key is not None:
            key = checks.text("api_key", key).strip()
            if not key.isprintable():
                raise ArgumentError("api_key has a line break or another control character. Take that out.")
            return cls(text, key)
        is_bare = parts.scheme == "http" and not parts.path
        own = (each for each in cls.own() if is_bare and each.url == url_of(parts.hostname, port or 80))
        return next(own, cls(text))

    @classmethod
    def own(cls) -> list["Server"]:
        """Returns the servers that this user runs on this machine, the oldest first."""
        return [cls(*each) for each in running_servers()]

    def call(self, path: str, body: Json | None = None, timeout_s: float | None = None) -> Json:
        """Returns the answer to a GET, or to a POST if there is a body. Raises an Error for any failure."""
        with Exchange(self, timeout_s).opened(path, body) as response:
            return dict(json.load(response))

    def models(self, timeout_s: float = QUICK_S) -> list[Json]:
        """Returns the entries of /status."""
        models = self.call("/status", timeout_s=timeout_s).get("models")
        if not isinstance(models, list):
            raise self.not_llmrun()
        return models

    def not_llmrun(self) -> Error:
        return NoServerError(f"What answers at {self.url} is not llmrun, or is an older one. Check the address.")


class Exchange:
    """Is one request and its response. One thread reads it, and any thread or finaliser may `interrupt` that."""

    def __init__(self, server: Server, timeout_s: float | None) -> None:
        self._server = server
        self._timeout_s = timeout_s  # of silence
        self._socket: socket.socket | None = None
        self._is_interrupted = False

    def interrupt(self) -> None:
        """Disconnects, upon which the server cancels the request."""
        self._is_interrupted = True
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, whose state is the reader's

    @contextlib.contextmanager
    def opened(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        """Yields a successful response. A failure to send it, or to read it in the block, is raised as an Error."""
        server = self._server
        parts = urlsplit(server.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(parts.netloc, timeout=_CONNECT_S)) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise NoServerError(
                    f"No server answers at {server.url} ({_cause_of(error)}). Start `llmrun serve`, or check the "
                    "address."
                ) from None
            try:
                with self._send(connection, parts.path + path, body) as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
            except Error:
                raise
            except (OSError, http.client.IncompleteRead) as error:
                raise EngineError(
                    f"The server at {server.url} went away ({_cause_of(error)}). Check its log, and try again."
                ) from None
            except (ValueError, KeyError, TypeError, http.client.HTTPException):
                raise server.not_llmrun() from None

    def events(self, path: str, body: Json) -> Generator[Json, None, None]:
        """Yields the server-sent events of a POST, until the caller stops reading. It raises at the stream's end."""
        with self.opened(path, body) as response:
            for line in response:
                if line.startswith(_DATA) and line.endswith(b"\n"):
                    event = json.loads(line.removeprefix(_DATA))
                    if "error" in event:
                        raise error_from(event["error"], EngineError)
                    yield event
            raise ConnectionError("the reply was cut off")

    def _send(self, connection: http.client.HTTPConnection, path: str, body: Json | None) -> http.client.HTTPResponse:
        self._socket = connection.sock
        connection.sock.settimeout(self._timeout_s)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self._is_interrupted:
            raise ConnectionError("it was cancelled")
        headers = {"Content-Type": b"application/json"}
        if self._server.key:
            headers["X-Api-Key"] = self._server.key.encode()
        with contextlib.suppress(ConnectionError):  # the server may refuse a large body before it has all arrived
            if body is None:
                connection.request("GET", path, headers=headers)
            else:
                connection.request("POST", path, json.dumps(body).encode(), headers)
        return connection.getresponse()

    def _refusal(self, response: http.client.HTTPResponse) -> Error:
        error = json.load(response)["error"]
        if response.status == 401:
            problem = "doesn't take that key" if self._server.key else "needs its key"
            return ArgumentError(f"The server at {self._server.url} {problem}. Give it with --api-key, or api_key=.")
        if response.status in (404, 405) and "class" not in error:
            return self._server.not_llmrun()
        return error_from(error, _ERRORS_BY_STATUS.get(response.status, Error))


def error_fields(error: Error) -> Json:
    """Returns what the server adds to an error's message, so that `error_from` makes one of the same public class."""
    name = next(each.__name__ for each in type(error).__mro__ if each.__name__ in llmrun.__all__)
    return {"class": name, "args": error.args} if isinstance(error, ContextOverflowError) else {"class": name}


def error_from(fields: Json, otherwise: type[Error]) -> Error:
    name = fields.get("class")
    if name == ContextOverflowError.__name__:
        return ContextOverflowError(*fields["args"])
    is_known = name in llmrun.__all__ and str(name).endswith("Error")
    kind: type[Error] = getattr(llmrun, str(name)) if is_known else otherwise
    return kind(str(fields["message"]))


def _cause_of(error: Exception) -> str:
    return "the reply was cut off" if isinstance(error, http.client.IncompleteRead) else str(error)

"""Accepts connections in uvicorn's place, and refuses those that would use up the reserve of file descriptors.

An event loop's own server accepts a whole burst before any protocol object sees a connection, and by then the
descriptors are gone.
"""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Set

from llmrun import Error, Pool
from llmrun.server.dialects import DEFAULT_DIALECT
from llmrun.server.http import encode_json, run_in_thread
from llmrun.server.transport import descriptors

_RETRY_S = 0.1  # after accept() has failed, so that a lasting failure doesn't spin
_RECOUNT_S = 5.0  # counting the models may scan their folders
_WARNING_INTERVAL_S = 60.0
_DISCARDED_BYTES = 2**16

_log = logging.getLogger("llmrun")


class Acceptor:
    """Owns the listening socket, and runs on the event loop's thread.

    It admits or closes each connection before it accepts the next, so a burst takes one descriptor beyond the limit at
    most. `connections` is uvicorn's live set of open connections.
    """

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        connections: Set[asyncio.Protocol],
        pool: Pool,
        descriptor_limit: int | None,
    ) -> None:
        self._listener = listener
        self._make_protocol = make_protocol
        self._connections = connections
        self._pool = pool
        self._descriptor_limit = descriptor_limit
        self._attaching: dict[asyncio.Protocol, asyncio.Task[None]] = {}  # admitted, and not yet given a transport
        self._max_connections = 0
        self._counted_at = -math.inf
        self._warned_at = -math.inf

    def start(self, backlog: int) -> None:
        """Starts to accept. Up to `backlog` clients wait in the kernel, where they take no descriptor of ours."""
        self._listener.setblocking(False)
        self._listener.listen(backlog)
        self._accepting = asyncio.create_task(self._accept_forever())

    async def close(self) -> None:
        """Stops listening. Every admitted connection is among uvicorn's by the time that this returns."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._attaching.values()])
        self._listener.close()

    async def _accept_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._update_limit()
            try:
                client, _ = await loop.sock_accept(self._listener)
            except ConnectionError:  # the client left while it was queued
                continue
            except OSError:
                await asyncio.sleep(_RETRY_S)
                continue
            if self._descriptor_limit is not None and self._open_count() >= self._max_connections:
                self._refuse(client)
                await asyncio.sleep(0)  # asyncio's sock_accept doesn't yield while clients are queued
            else:
                protocol = self._make_protocol()
                self._attaching[protocol] = asyncio.create_task(self._attach(client, protocol))

    def _open_count(self) -> int:
        """Counts each admitted connection once. It joins uvicorn's set shortly before its attaching ends."""
        return len(self._connections) + len(set(self._attaching) - self._connections)

    async def _update_limit(self) -> None:
        """Follows the pool, whose models and workers come and go. It is asked only when the answer could matter."""
        if self._descriptor_limit is None:
            return
        guaranteed = descriptors.guaranteed_connections(self._descriptor_limit)
        self._max_connections = max(self._max_connections, guaranteed)
        if self._open_count() < guaranteed or time.monotonic() - self._counted_at < _RECOUNT_S:
            return
        # If the pool can't answer, or there is no thread to ask it on, the last limit still holds.
        with contextlib.suppress(Error, OSError, RuntimeError):
            workers_per_model = [len(status["workers"]) for status in await run_in_thread(self._pool.status)]
            self._max_connections = descriptors.max_connections(self._descriptor_limit, workers_per_model)
        self._counted_at = time.monotonic()

    async def _attach(self, client: socket.socket, protocol: asyncio.Protocol) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, client)
        except OSError:  # the client has left already
            client.close()
        finally:
            del self._attaching[protocol]

    def _refuse(self, client: socket.socket) -> None:
        """Answers 429 and closes, without waiting for the request. So the error has OpenAI's shape on every route."""
        reason = f"The server is at its limit of {self._max_connections:,} connections."
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            _log.warning("%s It refuses more. To allow them, raise the hard limit, `ulimit -Hn`.", reason)
        body = encode_json(DEFAULT_DIALECT.error_body(f"{reason} Try again shortly.", 429))
        response = (
            "HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
            f"connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        )
        with client, contextlib.suppress(OSError):
            client.setblocking(False)
            client.send(response.encode())
            client.recv(_DISCARDED_BYTES)  # closing with unread data resets the connection, which may lose the answer

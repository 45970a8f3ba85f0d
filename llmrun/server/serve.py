"""Runs the server until a signal stops it or a first load fails."""

import asyncio
import logging
import signal
import socket
import threading
import time
from types import FrameType

import uvicorn

from llmrun import Error, Pool
from llmrun.runtime.pool_admin import is_closed, presets_error
from llmrun.server.access import Access
from llmrun.server.app import create_app
from llmrun.server.transport.acceptor import Acceptor
from llmrun.server.transport.connection import Connection
from llmrun.server.transport.descriptors import raise_descriptor_limit

_FLUSH_S = 5  # for the errors that end open requests to be sent
_DRAIN_POLL_S = 0.05
_PRESETS_POLL_S = 1

_log = logging.getLogger("llmrun")


def run(pool: Pool, access: Access, listener: socket.socket, drain_s: float) -> None:
    """Serves the pool, and answers while its first models load. Raises the error of a first load that fails."""
    config = uvicorn.Config(create_app(pool, access), log_level="warning", http=Connection, ws="none", lifespan="off")
    server = _Server(config, pool, listener, drain_s)
    failures: list[Error] = []

    def preload() -> None:
        try:
            pool.preload()
        except Error as error:
            if not server.should_exit:
                failures.append(error)
                server.should_exit = True

    def watch_presets() -> None:
        """Any request would read an edit too. This tells the person who made it at once."""
        while not is_closed(pool):
            presets_error(pool)
            time.sleep(_PRESETS_POLL_S)

    threading.Thread(target=preload, name="llmrun_preload", daemon=True).start()
    threading.Thread(target=watch_presets, name="llmrun_presets", daemon=True).start()
    server.run(sockets=[])  # the acceptor has the listener
    if failures:
        raise failures[0]
    if server.was_interrupted:  # uvicorn raises the signal again, but the process may have been told to ignore it
        raise KeyboardInterrupt


class _Server(uvicorn.Server):
    """Adds to uvicorn's server a limit on connections, and a drain that ends by closing the pool."""

    def __init__(self, config: uvicorn.Config, pool: Pool, listener: socket.socket, drain_s: float) -> None:
        super().__init__(config)
        self._pool = pool
        self._drain_s = drain_s
        self._drain_deadline = 0.0
        connections = self.server_state.connections
        self._acceptor = Acceptor(listener, self._make_connection, connections, pool, raise_descriptor_limit())
        self.was_interrupted = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor.start(self.config.backlog)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Gives open requests time to finish after a first SIGTERM. Ctrl-C and a second signal wait for nothing."""
        if sig == signal.SIGINT:
            self.was_interrupted = True
        if sig == signal.SIGINT or self.should_exit:
            self._drain_deadline = 0.0
        else:
            self._drain_deadline = time.monotonic() + self._drain_s
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops listening and drains. Closing the pool then ends the open requests with an error, not with a cut."""
        await self._acceptor.close()
        open_requests = len(self.server_state.tasks)
        if self._drain_deadline and open_requests:
            _log.warning("Stopping. %d open request(s) may take %g seconds to finish.", open_requests, self._drain_s)
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not stopping.done() and time.monotonic() < self._drain_deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
        self._pool.close()
        await asyncio.wait([stopping], timeout=_FLUSH_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True  # don't wait for a task that is stuck, as in a template that is still running
        await stopping

    def _make_connection(self) -> Connection:
        return Connection(config=self.config, server_state=self.server_state, app_state={})

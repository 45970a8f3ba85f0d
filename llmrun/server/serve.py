"""Runs the server until a signal, or a first load that fails."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import threading
import time
from types import FrameType

import uvicorn

from llmrun import Error, Pool
from llmrun.server import limits
from llmrun.server.access import Access
from llmrun.server.app import create_app
from llmrun.server.connection import Connection

_LAST_WORDS_S = 5  # for the errors that end open requests to be sent

_log = logging.getLogger("llmrun")


def run(pool: Pool, access: Access, listener: socket.socket, drain_s: float) -> None:
    """Answers while the first models load."""
    config = uvicorn.Config(create_app(pool, access), log_level="warning", http=Connection, ws="none", lifespan="off")
    server, failures = _Server(config, pool, drain_s), list[Error]()

    def follow_load() -> None:
        try:
            pool.preload()
        except Error as error:
            if not server.should_exit:
                failures.append(error)
                server.should_exit = True

    _allow_more_descriptors()
    threading.Thread(target=follow_load, daemon=True).start()
    server.run([listener])
    if failures:
        raise failures[0]
    if server.was_interrupted:  # uvicorn raises the signal again, but the process may have been told to ignore it
        raise KeyboardInterrupt


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: Pool, drain_s: float) -> None:
        super().__init__(config)
        self._pool, self._drain_s, self._drained_at = pool, drain_s, 0.0
        self.was_interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C and a second signal wait for nothing."""
        self._drained_at = 0 if sig == signal.SIGINT or self.should_exit else time.monotonic() + self._drain_s
        self.was_interrupted |= sig == signal.SIGINT
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own stops listening and waits. Closing the pool ends the rest with an error, not with a cut."""
        if self._drained_at and (count := len(self.server_state.tasks)):
            _log.warning("Stopping. %d open request(s) may take %g seconds to finish.", count, self._drain_s)
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not stopping.done() and time.monotonic() < self._drained_at:
            await asyncio.sleep(0.05)
        self._pool.close()
        await asyncio.wait([stopping], timeout=_LAST_WORDS_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.force_exit = True  # such as from a template that is still running
        await stopping


def _allow_more_descriptors() -> None:
    """The usual 256 or 1,024 would run out before the queue is full."""
    if sys.platform != "win32":
        import resource

        (soft, hard), wanted = resource.getrlimit(resource.RLIMIT_NOFILE), 8 * limits.OPEN_REQUESTS
        with contextlib.suppress(OSError, ValueError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))

"""uvicorn's HTTP, which by itself takes headers without end, and waits for ever on a client that has gone quiet."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmrun.server import limits


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None while a body is being read
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_client(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_client(False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._expect_client(True)
        was_in_head = self._head_bytes is not None
        before = self._head_bytes = None if self._head_bytes is None else self._head_bytes + len(data)
        super().data_received(data)
        if was_in_head and self._head_bytes == before and (before or 0) > limits.HEAD_BYTES:
            self.send_400_response(f"The request's headers are longer than {limits.HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._expect_client(self.flow.write_paused)
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._expect_client(True)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._expect_client(False)
        super().resume_writing()

    def _expect_client(self, is_its_turn: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(limits.SILENCE_S, self.transport.abort) if is_its_turn else None

"""Serves a folder on loopback as a mirror of the release, which can be made to fail."""

import contextlib
import re
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class MirrorServer(ThreadingHTTPServer):
    """Redirects each request once, as GitHub does, and records what is asked for."""

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.downloads: list[tuple[str, int]] = []  # the file's name and the first byte
        self.stop_at: int | None = None  # no byte from here on is sent
        self.has_ranges = True


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[MirrorServer]:
    with MirrorServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MirrorServer

    def do_GET(self) -> None:
        name = self.path.rpartition("/")[2]
        path = self.server.folder / name
        if not path.is_file():
            self._send(HTTPStatus.NOT_FOUND)
        elif not self.path.startswith("/assets/"):
            self._send(HTTPStatus.FOUND, location=f"/assets/{name}")
        else:
            self._send_file(path)

    def _send_file(self, path: Path) -> None:
        data = path.read_bytes()
        asked = re.match(r"bytes=(\d+)-", self.headers.get("Range", "")) if self.server.has_ranges else None
        first = int(asked[1]) if asked else 0
        self.server.downloads.append((path.name, first))
        if first >= len(data):
            self._send(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            return
        self._send(HTTPStatus.PARTIAL_CONTENT if asked else HTTPStatus.OK, len(data) - first)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[first : self.server.stop_at])

    def _send(self, status: HTTPStatus, size_bytes: int = 0, location: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(size_bytes))
        if location:
            self.send_header("Location", location)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass

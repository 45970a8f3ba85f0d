"""A Hugging Face hub on loopback, and a SOCKS proxy that leads to it."""

import contextlib
import hashlib
import json
import re
import select
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {file -> bytes}
        self.downloads = []  # (file, first byte)
        self.stop_at = None  # no byte from here on is sent
        self.sent_bytes = 0
        self.ranges = True
        self.damage = False
        self.lists_sizes = True
        self.is_slow = False  # until it is cleared, files come a few bytes at a time
        self.hang_ups = 0  # by clients, in the middle of a file


class SocksProxy(socketserver.ThreadingTCPServer):
    """Speaks SOCKS 5, and connects each client to the hub, whatever host it names."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _SocksHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.hub = hub
        self.hosts = []  # that clients have named


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def running_hub():
    return running(Hub())


class _SocksHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        client.recv(256)  # the ways to authenticate
        client.sendall(b"\5\0")
        request = client.recv(512)
        is_name = request[3] == 3
        self.server.hosts.append(request[5:-2].decode() if is_name else socket.inet_ntoa(request[4:-2]))
        with socket.create_connection(self.server.hub.server_address) as hub, contextlib.suppress(OSError):
            client.sendall(b"\5\0\0\1" + bytes(6))
            while True:
                source = select.select([client, hub], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                (hub if source is client else client).sendall(data)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if (match := re.fullmatch(r"/api/models/([^/]+/[^/]+)", path)) and match[1] in self.server.repos:
            siblings = [_sibling(name, data) for name, data in self.server.repos[match[1]].items()]
            if not self.server.lists_sizes:
                siblings = [{"rfilename": each["rfilename"]} for each in siblings]
            return self._send(200, json.dumps({"id": match[1], "sha": COMMIT, "siblings": siblings}).encode())
        match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        if not match or match[2] not in self.server.repos.get(match[1], ()):
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        data = self.server.repos[match[1]][match[2]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._send(200, data, headers, length=0)
        wanted = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.ranges else None
        start = int(wanted[1]) if wanted else 0
        self.server.downloads.append((match[2], start))
        data = data[::-1] if self.server.damage else data
        data = data[: int(wanted[2]) + 1] if wanted and wanted[2] else data
        length = None if self.server.stop_at is None else max(0, self.server.stop_at - start)
        return self._send(206 if wanted else 200, data[start:], headers, length)

    do_HEAD = do_GET

    def _send(self, status, body, headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent_bytes += len(body[:length])
        rest = memoryview(body[:length])
        try:
            while rest and self.server.is_slow and status == 206:
                rest = rest[self.wfile.write(rest[:64]) :]
                time.sleep(0.01)
            self.wfile.write(rest)
        except ConnectionError:
            self.server.hang_ups += 1

    def log_message(self, *_):
        pass


def _sibling(name, data):
    lfs = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return {"rfilename": name, "size": len(data), **({"lfs": lfs} if name.endswith((".gguf", ".safetensors")) else {})}

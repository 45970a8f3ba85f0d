"""Connections are refused before they use up the file descriptors that a load or a failover needs."""

import contextlib
import json
import selectors
import socket
import sys

import httpx
import psutil
import pytest

from llmrun.server.transport.descriptors import max_connections
from llmrun.system.sockets import split_endpoint
from tests.support import processes
from tests.support.processes import running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on descriptors")

LIMIT = 256
IDLE_CONNECTIONS = 300
TOKENS = 3000
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(autouse=True)
def _few_descriptors(monkeypatch):
    """Starts servers with LIMIT as both the soft and the hard limit, and leaves this process room for its clients."""
    import resource

    monkeypatch.setattr(processes, "LLMRUN", ("sh", "-c", f'ulimit -n {LIMIT} && exec "$@"', "sh", *processes.LLMRUN))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1024), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def idle_connections(server):
    """Opens them in a burst, waits until the server has refused the last, and yields how many it has admitted."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(IDLE_CONNECTIONS):
            last = stack.enter_context(socket.create_connection(split_endpoint(server.address), 30))
            selector.register(last, selectors.EVENT_READ)
        with contextlib.suppress(ConnectionError):
            last.recv(1)
        yield IDLE_CONNECTIONS - len(selector.select(0))


def is_served(server):
    with contextlib.suppress(httpx.TransportError):
        return httpx.post(f"{server.url}/v1/completions", json=SHORT, timeout=60).status_code == 200
    return False


def test_a_stream_outlives_its_engine_among_more_connections_than_descriptors(tiny_path):
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": TOKENS}
    with running_server(tiny_path, "-c", 4096, "-t", 1) as server:
        engine = psutil.Process(httpx.get(f"{server.url}/status").json()["models"][0]["pid"])
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
            engine.suspend()  # so that the reply can't end before the kill
            with idle_connections(server) as admitted:
                assert admitted == 184 - 1  # the stream has one
                engine.kill()
                *_, last, _ = filter(None, response.iter_lines())
                assert json.loads(last.removeprefix("data: ")).get("timings", {}).get("predicted_n") == TOKENS, last

                refused = httpx.get(f"{server.url}/health")
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
                assert "limit of 184 connections" in refused.json()["error"]["message"]
        wait_until(lambda: is_served(server))
        assert httpx.get(f"{server.url}/status").json()["models"][0]["recoveries"] == 1


def test_each_model_of_a_full_server_can_still_be_planned_and_loaded(tiny_path, tmp_path):
    names = ("first", "second")
    presets = tmp_path / "presets.toml"
    presets.write_text("".join(f'[presets.{name}]\nmodel = "{tiny_path}"\n' for name in names))
    with (
        running_server("--presets", presets, "-c", 256, "-t", 1) as server,
        socket.create_connection(split_endpoint(server.address), 60) as first,
        socket.create_connection(split_endpoint(server.address), 60) as second,
        idle_connections(server) as admitted,
    ):
        assert admitted < IDLE_CONNECTIONS
        for name, connection in zip(names, (first, second), strict=True):
            data = json.dumps(SHORT | {"model": name})
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall((head + data).encode())
        assert [each.recv(12) for each in (first, second)] == [b"HTTP/1.1 200"] * 2


def test_the_reserve_grows_with_models_and_workers_but_leaves_room_for_clients():
    pools = ([0], [0, 0], [2, 2], [0] * 100)
    assert [max_connections(LIMIT, workers) for workers in pools] == [184, 160, 112, 64]

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from llmrun.system.sockets import split_endpoint
from tests.support.processes import run_cli, running_server, wait_until

KEY = {"X-Api-Key": "first"}


def status(server):
    return httpx.get(f"{server.url}/status", headers=KEY).json()["models"][0]


def complete(server, **body):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1, **body}, timeout=20)


@pytest.mark.parametrize(
    "route",
    [
        "GET /status",
        "GET /memory",
        "POST /flush_cache",
        "POST /update_weights_from_disk",
        "GET /v1/models",
        "GET /models",
        "POST /chat/completions",
        "POST /v2/rerank",
        "POST /tokenize",
        "POST /detokenize",
        "POST /v1/completions",
    ],
)
def test_all_but_health_needs_the_key(server, route):
    method, path = route.split()
    assert httpx.request(method, server.url + path, headers={"Authorization": "Bearer é".encode()}).status_code == 401
    for health in ("/health", "/v1/health"):
        assert httpx.get(server.url + health).json() == {"status": "ok"}


def test_tokens_round_trip(server):
    tokens = httpx.post(f"{server.url}/tokenize", json={"content": "héllo 😀"}, headers=KEY).json()
    assert httpx.post(f"{server.url}/detokenize", json=tokens, headers=KEY).json() == {"content": "héllo 😀"}


def test_status_shows_the_plan(server):
    model = status(server)
    assert (model["name"], model["state"], model["plan"]["context"]) == ("small", "ready", 256)
    assert sum(device["blocks"] for device in model["plan"]["devices"]) == 30
    assert sum(device["kv_bytes"] for device in model["plan"]["devices"]) == pytest.approx(
        256 * 30 * 2 * 192 * 2, rel=0.01
    )


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/v1/chat/completions", b"{", 400),
        ("/v1/chat/completions", b"[]", 400),
        ("/v1/chat/completions", b"\xff", 400),
        ("/v1/chat/completions", b"[" * 100000, 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400),
        ("/v1/completions", b'{"prompt": [[1], null]}', 400),
        ("/v1/completions", b'{"prompt": "a", "n": [2]}', 400),
        ("/detokenize", b'{"tokens": [99999999999]}', 400),
        ("/v1/nothing", b"{}", 404),
        ("/status", b"{}", 405),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_have_openais_shape(server, path, body, code):
    response = httpx.post(server.url + path, content=body, headers=KEY)
    assert (response.status_code, set(response.json()["error"])) == (code, {"message", "type", "param", "code"})


@pytest.fixture(scope="module")
def one_slot(model_path):
    with running_server(model_path, "-np", 1, "-b", 32, "-dev", "none") as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [[100], [100] * 8000], ids=["decoding", "in its prompt"])
def test_the_work_of_clients_that_leave_stops(one_slot, stream, prompt):
    body = json.dumps({"prompt": prompt, "stream": stream, "ignore_eos": True, "cache_prompt": False})
    clients = [socket.create_connection(split_endpoint(one_slot.address)) for _ in ("running", "queued")]
    for client in clients:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
    wait_until(lambda: status(one_slot)["requests"] == 2)
    for client in clients:
        client.close()
    assert complete(one_slot).status_code == 200  # either of the two would hold the slot for minutes
    assert status(one_slot)["requests"] == 0


def test_an_engine_killed_in_its_load_or_in_a_stream_leaves_the_server_truthful(tiny_path):
    def health():
        return httpx.get(f"{server.url}/health").status_code

    with running_server(tiny_path, wait=False) as server, ThreadPoolExecutor(1) as pool:
        (engine := psutil.Process(wait_until(lambda: status(server)["pid"]))).suspend()
        waiting = pool.submit(complete, server)
        wait_until(lambda: status(server)["requests"] == 1)
        assert (health(), status(server)["state"]) == (503, "loading")
        engine.kill()
        assert (waiting.result().status_code, health()) == (200, 200)

        body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 3000}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=20) as response:
            os.kill(first := status(server)["pid"], signal.SIGKILL)
            (engine := psutil.Process(wait_until(lambda: (pid := status(server)["pid"]) != first and pid))).suspend()
            assert (health(), status(server)["state"]) == (503, "recovering") and "SIGKILL" in status(server)["error"]
            lines = response.iter_lines()
            assert ": keep-alive" in lines
            engine.resume()
            *_, last, done = filter(None, lines)
        assert json.loads(last.removeprefix("data: "))["timings"]["predicted_n"] == 3000 and done == "data: [DONE]"
        assert (health(), status(server)["error"], status(server)["recoveries"]) == (200, None, 1)


def test_a_server_that_cannot_start_says_why_and_exits(server, tiny_path):
    for flags, code, message in (
        (["--port", split_endpoint(server.address)[1]], 1, "Can't listen"),
        (["--port", 0, "-dev", "CUDA9"], 2, "no device 'CUDA9'"),
        (["--port", 0, "--host", "0.0.0.0"], 2, "--api-key"),
        (["--port", 0, "--api-key", ""], 2, "empty"),
    ):
        result = run_cli("serve", tiny_path, *flags)
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr

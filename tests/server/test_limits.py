"""What a server refuses, and that it goes on afterwards."""

import asyncio
import contextlib
import json
import socket
import threading

import httpx
import pytest
import uvicorn

import llmrun
from llmrun.server import limits
from llmrun.server.access import Access
from llmrun.server.app import create_app
from llmrun.server.transport.connection import Connection
from llmrun.system.sockets import split_endpoint
from tests.support.processes import wait_until
from tests.support.scripted_server import client_of_server

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ENDLESS = {"prompt": "a", "stream": True, "ignore_eos": True, "n": 8, "logprobs": 100}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def opened(address, body, path="/v1/completions"):
    """A client that sends a request and reads nothing."""
    client, data = socket.socket(), json.dumps(body)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(split_endpoint(address))
    client.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
    return client


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example:80"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "LLM.example"}, 200),
        ({"Origin": "https://friend.example"}, 200),
    ],
)
def test_a_page_on_another_site_can_neither_use_nor_control_it(tiny_server, headers, code):
    for path, body in (("/v1/chat/completions", HI), ("/continue_generation", {}), ("/api/show", {})):
        assert httpx.post(tiny_server.url + path, json=body, headers=headers).status_code == code
    assert httpx.get(f"{tiny_server.url}/status", headers=headers).status_code == code


def test_an_allowed_site_gets_what_a_browser_asks_for(tiny_server):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
        return httpx.options(f"{tiny_server.url}/v1/messages", headers=headers).headers

    assert preflight("https://friend.example")["access-control-allow-origin"] == "https://friend.example"
    assert "access-control-allow-origin" not in preflight("https://evil.example")
    with pytest.raises(llmrun.ArgumentError, match="with no path"):
        Access(origins=["https://friend.example/"])


def test_a_server_that_allows_every_site_names_the_one_that_asks(tiny_path):
    headers = {"Origin": "https://any.example", "Access-Control-Request-Method": "HEAD"}
    with llmrun.Pool(tiny_path) as pool, client_of_server(pool, Access(origins=["*"])) as client:
        response = client.options("/api/version", headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://any.example")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", lambda: {"prompt": "word " * 2**22}, "has about"),
        ("/v1/completions", lambda: {"prompt": [1] * (limits.BODY_COMMAS + 2)}, "commas"),
        ("/v1/completions", lambda: {"prompt": "a", "metadata": [[]] * 2**20}, "brackets"),
        ("/v1/completions", lambda: {"prompt": "a", "metadata": nested(250)}, "recursion limit"),
        ("/v1/completions", lambda: {"prompt": "a", "n": 129}, "from 1 to 128"),
        ("/v1/completions", lambda: {"prompt": ["a"] * 9, "n": 128}, "1152 choices"),
        ("/v1/completions", lambda: {"prompt": "a", "stop": ["a"] * 257}, "256 strings"),
        ("/v1/completions", lambda: {"prompt": "a", "json_schema": nested(70)}, "64 levels"),
        ("/v1/completions", lambda: {"prompt": "a", "json_schema": {"const": "a" * 2**20}}, "characters"),
        ("/v1/chat/completions", lambda: {"messages": HI["messages"] * 20_000}, "16,384 at most"),
        ("/tokenize", lambda: {"content": "a" * (limits.TOKENIZED_LENGTH + 1)}, "at most"),
    ],
)
def test_a_request_past_a_limit_is_refused_by_its_name(tiny_server, path, body, words):
    response = httpx.post(tiny_server.url + path, json=body(), timeout=60)
    assert (response.status_code, words in response.text) == (400, True), response.text[:500]
    assert httpx.post(f"{tiny_server.url}/v1/chat/completions", json=HI, timeout=60).status_code == 200


def test_a_body_is_too_large_whether_or_not_it_says_so(tiny_server):
    def pieces():
        yield from [b" " * 2**20] * 65

    for content in (b"".join(pieces()), pieces()):
        response = httpx.post(f"{tiny_server.url}/v1/messages", content=content, timeout=60)
        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("start", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["headers", "trailers"])
def test_headers_without_end_are_cut_off(tiny_server, start):
    with socket.create_connection(split_endpoint(tiny_server.address), 30) as client, pytest.raises(ConnectionError):
        client.sendall(b"POST /tokenize HTTP/1.1\r\n" + start)
        for _ in range(2**12):
            client.sendall(b"X-More: " + b"a" * 2**14 + b"\r\n")


def test_odd_headers(tiny_server):
    def post(**headers):
        return httpx.post(f"{tiny_server.url}/tokenize", json={"content": "a"}, headers=headers).status_code

    assert (post(Connection="Upgrade", Upgrade="h2c"), post(Cookie="a" * 60_000), post(Cookie="a" * 70_000)) == (
        200,
        200,
        400,
    )


def test_a_text_full_of_markers_gets_the_tokens_of_its_parts(model):
    turns = [f"<|im_start|>user\n<b>{count} [x] </b>  <|im_end|>\n" for count in range(1500)]
    assert model.tokenize("".join(turns)) == [
        token for at in range(0, 1500, 100) for token in model.tokenize("".join(turns[at : at + 100]))
    ]


def test_no_request_names_a_path_or_a_download(tmp_path, tiny_path, model_path):
    async def ask(name):
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.post("/v1/chat/completions", json=HI | {"model": name})).status_code

    (other := tmp_path / "other.gguf").write_bytes(tiny_path.read_bytes())
    with llmrun.Pool([tiny_path, other]) as pool:
        transport = httpx.ASGITransport(create_app(pool, Access()))
        names = (str(model_path), "smollm2:1.7b", "HuggingFaceTB/SmolLM2-360M-Instruct", "../other.gguf")
        assert [asyncio.run(ask(name)) for name in names] == [404] * 4


@pytest.fixture(scope="module")
def in_process(tiny_path):
    """So that a test can lower its limits."""
    with llmrun.Pool(tiny_path, context=32768, threads=1) as pool, socket.create_server(("127.0.0.1", 0)) as port:
        config = uvicorn.Config(create_app(pool, Access()), log_config=None, ws="none", http=Connection, loop="asyncio")
        (thread := threading.Thread(target=(server := uvicorn.Server(config)).run, args=([port],))).start()
        pool.preload()
        yield f"127.0.0.1:{port.getsockname()[1]}", pool.get(), server.server_state.connections
        server.should_exit = server.force_exit = True
        thread.join()


def test_a_full_queue_refuses_requests_but_not_controls(in_process, monkeypatch):
    address, model, _ = in_process
    monkeypatch.setattr(limits, "OPEN_REQUESTS", 3)
    model.pause()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(opened(address, {"prompt": "a", "max_tokens": 1})) for _ in range(3)]
        wait_until(lambda: model.status()["requests"] == 3)
        refused = httpx.post(f"http://{address}/v1/chat/completions", json=HI)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert httpx.post(f"http://{address}/continue_generation").status_code == 200
        assert {each.recv(12) for each in clients} == {b"HTTP/1.1 200"}


def test_large_bodies_share_a_budget(in_process, monkeypatch):
    address, model, _ = in_process
    monkeypatch.setattr(limits, "OPEN_BODY_BYTES", 150_000)
    large = HI | {"user": "a" * 100_000}
    model.pause()
    with opened(address, large, "/v1/chat/completions") as first:
        wait_until(lambda: model.status()["requests"])
        assert httpx.post(f"http://{address}/v1/chat/completions", json=large).status_code == 429
        model.resume()
        assert first.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: httpx.post(f"http://{address}/v1/chat/completions", json=large).status_code == 200)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nobody_and_is_left_behind(in_process, monkeypatch):
    address, model, _ = in_process
    monkeypatch.setattr(limits, "BACKLOG_TOKENS", 5000)
    with opened(address, ENDLESS | {"n": 2}) as client:
        wait_until(lambda: model.status()["requests"])
        assert httpx.post(f"http://{address}/v1/chat/completions", json=HI, timeout=60).status_code == 200
        wait_until(lambda: not model.status()["requests"], 60)
        events = iter(client.makefile("rb").readline, b"data: [DONE]\n")
        assert b"fell too far behind" in [line for line in events if line.startswith(b"data: ")][-1]


def test_a_reply_without_end_is_stopped(in_process, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_TOKENS", 5000)
    response = httpx.post(f"http://{in_process[0]}/v1/completions", json=ENDLESS | {"stream": False}, timeout=60)
    assert (response.status_code, "5,000 tokens and log probabilities" in response.text) == (400, True)


def test_silent_clients_are_dropped(in_process, monkeypatch):
    address, model, connections = in_process
    monkeypatch.setattr(limits, "SILENCE_S", 0.5)
    monkeypatch.setattr(limits, "BACKLOG_TOKENS", 2**40)
    with opened(address, ENDLESS), socket.create_connection(split_endpoint(address)) as mute:
        mute.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 5\r\n\r\n{")
        wait_until(lambda: model.status()["requests"])
        wait_until(lambda: not connections and not model.status()["requests"], 60)
    model.pause()  # a client that waits for the server is not silent
    threading.Timer(1.5, model.resume).start()
    assert httpx.post(f"http://{address}/v1/chat/completions", json=HI, timeout=60).status_code == 200

import asyncio
import json

import httpx
import pytest

import llmrun
from llmrun.server.access import Access
from llmrun.server.app import create_app
from tests.support import tiny
from tests.support.processes import run_cli, running_server

pytestmark = pytest.mark.slow

PROMPT = "The quick brown fox jumps over the lazy dog"


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [tiny.write("llama", folder / f"{name}.gguf", seed=seed) for seed, name in enumerate("ab")]
    with running_server(*paths) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


def complete(client, model="a"):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return client.post("/v1/completions", json=body).json()


def cached(client):
    return complete(client)["usage"]["prompt_tokens_details"]["cached_tokens"]


def endless(client):
    return client.stream(
        "POST", "/v1/completions", json={"model": "a", "prompt": "a", "stream": True, "ignore_eos": True}
    )


def post_in_process(pool, path, client="127.0.0.1", headers=None, keys=()):
    async def post():
        transport = httpx.ASGITransport(create_app(pool, Access(keys)), client=(client, 1))
        async with httpx.AsyncClient(transport=transport) as in_process:
            return await in_process.post(f"http://localhost{path}", headers=headers)

    return asyncio.run(post())


def test_a_requests_model_chooses(two):
    assert [each["id"] for each in two.get("/v1/models").json()["data"]] == ["a", "b"]
    a, b = complete(two, "a"), complete(two, "b")
    assert (a["model"], b["model"]) == ("a", "b") and a["choices"] != b["choices"]
    assert complete(two, "c")["error"]["code"] == "model_not_found"
    assert two.post("/flush_cache?model=c").status_code == 404
    assert "Say which" in two.post("/flush_cache").json()["message"]


def test_flush_empty_and_memory(two):
    assert cached(two) or cached(two)
    (*_, before) = two.get("/memory?model=a").json()["devices"]
    assert two.post("/empty_device_cache", json={"model": "a"}).json()["freed_bytes"] > before["kv_bytes"] > 0
    assert two.get("/memory?model=a").json()["devices"][-1]["kv_bytes"] == 0
    assert cached(two)
    assert two.post("/flush_cache?model=a&timeout=5").json()["success"]
    assert not cached(two)


def test_a_stream_stays_open_through_a_pause_and_ends_at_an_abort(two):
    with endless(two) as response:
        refusal = two.post("/flush_cache?model=a")
        assert (refusal.status_code, refusal.json()["success"]) == (400, False)
        assert two.post("/pause_generation", json={"model": "a", "empty_device_cache": True}).json()["freed_bytes"]
        assert two.post("/update_weights_from_disk", json={"model": "a"}).json()["num_paused_requests"] == 1
        assert two.get("/health").status_code == 200
        two.post("/continue_generation?model=a").raise_for_status()
        two.post("/pause_generation", json={"model": "a", "mode": "abort"}).raise_for_status()
        *_, last, _ = filter(None, response.iter_lines())
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "cancelled"
    two.post("/continue_generation?model=a").raise_for_status()


def test_weights_are_swapped_under_the_same_name_and_a_bad_file_is_refused(two, tmp_path):
    def update(path):
        return two.post("/update_weights_from_disk", json={"model": "b", "model_path": str(path)})

    old = complete(two, "b")["choices"]
    (tmp_path / "bad.gguf").write_text("<html>")
    assert [update(tmp_path / name).status_code for name in ("bad.gguf", "missing.gguf")] == [400, 400]
    assert complete(two, "b")["choices"] == old
    assert update(tiny.write("moe", tmp_path / "moe.gguf")).json()["success"]
    assert complete(two, "b")["model"] == "b" and complete(two, "b")["choices"] != old


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/flush_cache?timeout=soon", {}),
        ("/flush_cache?timeout=nan", {}),
        ("/flush_cache", {"timeout": -1}),
        ("/pause_generation", {"mode": "keep"}),
        ("/update_weights_from_disk", {"flush_cache": False}),
    ],
)
def test_what_is_not_honoured_is_refused(two, path, body):
    assert two.post(path, json={"model": "a", **body}).status_code == 400


def test_what_is_unknown_is_ignored_and_named(two):
    response = two.post("/continue_generation?wait=1", json={"model": "A:latest", "weight_version": "2"})
    assert (response.status_code, response.headers["X-Ignored-Fields"]) == (200, "wait, weight_version")


def test_ps_and_unload(two):
    def run(*args):
        return run_cli(*args, "--port", two.base_url.port)

    assert [line.split()[:2] for line in run("ps").stdout.splitlines()[1:]] == [["a", "ready"], ["b", "ready"]]
    with endless(two):
        result = run("unload")
    assert (result.returncode, "Unloaded b." in result.stderr, "a is busy" in result.stderr) == (1, True, True)
    assert two.post("/flush_cache?timeout=30").json()["success"]  # only one is loaded now
    assert (run("unload", "c").returncode, run("unload", "a").returncode, run("ps").stdout) == (2, 0, "")
    assert two.get("/health").status_code == 200 and complete(two)["choices"]


def test_ps_says_what_is_missing_for_another_users_server(server, own_home):
    assert "--api-key" in run_cli("ps", "--port", server.address.partition(":")[2]).stderr
    assert "small" in run_cli("ps", "--port", server.address.partition(":")[2], "--api-key", "first").stdout


@pytest.mark.parametrize(
    ("client", "headers", "keys", "status"),
    [
        ("127.0.0.1", {}, [], 200),
        ("127.0.0.1", {"Origin": "http://localhost"}, [], 200),
        ("127.0.0.1", {"Origin": "https://example.org"}, [], 403),
        ("192.0.2.1", {}, [], 403),
        ("unknown", {}, [], 403),
        ("192.0.2.1", {"X-Api-Key": "k"}, ["k"], 200),
    ],
)
def test_controls_are_for_this_machine_or_for_a_key(tiny_path, client, headers, keys, status):
    with llmrun.Pool(tiny_path) as pool:
        assert post_in_process(pool, "/flush_cache", client, headers, keys).status_code == status


def test_a_misspelt_name_does_not_reach_the_default(tiny_path, tmp_path):
    text = "".join(f"[presets.{name}]\nmodel = '{tiny_path}'\n" for name in "ab")
    (tmp_path / "presets.toml").write_text(f'default = "a"\n{text}')
    with llmrun.Pool(presets=tmp_path / "presets.toml") as pool:
        assert [post_in_process(pool, f"/unload?model={name}").status_code for name in ("a", "typo")] == [200, 404]

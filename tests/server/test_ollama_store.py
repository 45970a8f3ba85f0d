"""Checks /api/pull and /api/delete, against a hub on loopback."""

import asyncio
import contextlib
import hashlib
import signal

import httpx
import ollama
import pytest

import llmrun
from llmrun.server.access import Access
from llmrun.server.app import create_app
from tests.support import tiny
from tests.support.hub import running_hub
from tests.support.processes import running_server, wait_until

ONE_TOKEN = {"num_predict": 1, "logit_bias": {"97": 100}}


@pytest.fixture(scope="module")
def hub(tiny_path):
    with running_hub() as hub:
        for name in ("run", "slow", "preset", "first", "second"):
            hub.repos[f"me/{name}"] = {"t-Q4_K_M.gguf": tiny_path.read_bytes(), "t-Q8_0.gguf": tiny_path.read_bytes()}
        hub.repos["me/damaged"] = {"t-Q4_K_M.gguf": b"<html>"}
        yield hub


@contextlib.contextmanager
def serving(hub, folder, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": folder / "hf",
            "HF_HUB_CACHE": folder / "hf/hub",
            "LLMRUN_HOME": folder,
        }.items():
            patch.setenv(name, str(value))
        with running_server(*args, "-c", 32768, "-t", 1, "--local") as server:
            patch.undo()
            yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The server's home and working folder, which has a model where a repository's name could lead."""
    folder = tmp_path_factory.mktemp("store")
    for name in ("config", "shelf", "me/local"):
        (folder / name).mkdir(parents=True)
    (folder / "config/presets.toml").write_text("[presets.later]\nmodel = 'me/preset'\n")
    tiny.write("llama", folder / "shelf/theirs.gguf")
    tiny.write("llama", folder / "me/local/private.gguf")
    return folder


@pytest.fixture(scope="module")
def url(hub, folder):
    with serving(hub, folder, "--models-dir", folder / "shelf") as server:
        yield server.url


@pytest.fixture
def client(url):
    return ollama.Client(url)


def listed(client):
    return [each.model for each in client.list().models]


def refusal(ask, *args, **keywords):
    with pytest.raises(ollama.ResponseError) as error:
        ask(*args, **keywords)
    return error.value.status_code, error.value.error


def test_a_model_is_pulled_run_and_deleted_as_the_cli_does_it(hub, folder, url, client, tiny_path):
    name = "hf.co/me/run:latest"
    assert refusal(client.show, name)[0] == 404
    first, *bars, last = client.pull(name, stream=True)
    weights = tiny_path.read_bytes()
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert bars[-1].digest == f"sha256:{hashlib.sha256(weights).hexdigest()}"
    assert bars[-1].completed == bars[-1].total == len(weights)
    assert client.show(name).details.quantization_level == "Q4_K_M" and "me/run:Q4_K_M" in listed(client)

    downloads = len(hub.downloads)
    assert client.pull("ME/Run:q4_k_m").status == "success" and len(hub.downloads) == downloads

    endless = client.generate(name, "Hi", stream=True, options=ONE_TOKEN | {"num_predict": -1})
    assert next(each.response for each in endless if each.response).startswith("a")  # a heartbeat has no text
    status, message = refusal(client.delete, name)
    assert status == 400 and "requests open" in message and next(endless).response
    endless.close()

    wait_until(lambda: httpx.request("DELETE", f"{url}/api/delete", json={"name": name}).is_success)
    assert not client.ps().models and "me/run:Q4_K_M" not in listed(client)
    assert not [path for path in (folder / "hf/hub/models--me--run").rglob("*") if not path.is_dir()]
    assert refusal(client.generate, name, "Hi")[0] == refusal(client.delete, name)[0] == 404


def test_a_pull_stops_when_its_client_leaves_and_the_next_resumes(hub, client):
    hub.is_slow = True
    pulling = client.pull("me/slow", stream=True)
    arrived_bytes = next(each.completed for each in pulling if each.completed)
    assert "a pull is running" in refusal(client.delete, "me/slow")[1]
    pulling.close()
    wait_until(lambda: hub.hang_ups)
    hub.is_slow = False
    assert "me/slow:Q4_K_M" not in listed(client)
    assert client.pull("me/slow").status == "success" and hub.downloads[-1][1] >= arrived_bytes


def test_a_preset_is_pulled_by_its_name_and_outlasts_its_file(client):
    assert refusal(client.show, "later")[0] == 404
    assert client.pull("later:latest").status == "success" and "later" in listed(client)
    assert refusal(client.delete, "later")[0] == 400
    assert client.delete("me/preset").status == "success" and "later" not in listed(client)
    assert client.pull("later").status == "success"


@pytest.mark.parametrize(
    ("name", "words"),
    [("gemma3", "Did you mean 'gemma3:"), ("me/none", "no such repository"), ("me/run:Q2_K", "It has: Q4_K_M, Q8_0")],
)
def test_a_pull_that_fails_says_why(client, name, words):
    assert words in refusal(lambda: list(client.pull(name, stream=True)))[1]
    status, message = refusal(client.pull, name)
    assert status in (400, 404) and words in message


def test_a_file_that_is_no_model_fails_the_pull_and_can_be_deleted(client):
    assert "HTML page" in refusal(client.pull, "me/damaged")[1]
    assert client.delete("me/damaged").status == "success"


def test_a_name_is_never_a_path(folder, client):
    private = folder / "me/local/private.gguf"
    for name in (private, private.parent, "me/local", "me/local/private.gguf", "./me/local", "~", "me/../me/local"):
        assert refusal(client.pull, str(name))[0] in (400, 404)
        assert refusal(client.delete, str(name))[0] == refusal(client.show, str(name))[0] == 404
    assert client.pull("theirs").status == "success"
    status, message = refusal(client.delete, "theirs")
    assert status == 400 and "nothing was deleted" in message
    assert private.exists() and (folder / "shelf/theirs.gguf").exists()


@pytest.mark.posix
def test_a_server_with_one_model_offers_what_is_pulled_until_it_stops(hub, tmp_path, monkeypatch):
    with serving(hub, tmp_path, "me/first") as server:
        client = ollama.Client(server.url)
        assert client.pull("me/second:Q8_0").status == "success"
        assert sorted(listed(client)) == ["me/first", "me/second:Q8_0"]
        assert client.show("me/second:q8_0").details.quantization_level == "Q8_0"
        assert client.show("any-other").details.quantization_level == "Q4_K_M"
        assert refusal(client.generate, "any-other", keep_alive=0)[0] == 404
        assert "started with me/first" in refusal(client.delete, "me/first")[1]
        assert client.delete("me/second:Q8_0").status == "success" and listed(client) == ["me/first"]
        assert client.generate("me/first", "Hi", options=ONE_TOKEN).response == "a"

        monkeypatch.setattr(hub, "is_slow", True)
        pulling = client.pull("me/second", stream=True)
        next(pulling)
        server.process.send_signal(signal.SIGINT)
        assert "server is stopping" in refusal(list, pulling)[1]


@pytest.mark.parametrize(("method", "path"), [("POST", "/api/pull"), ("DELETE", "/api/delete")])
def test_another_machine_needs_the_key(method, path):
    async def status(pool, keys=(), headers=None):
        transport = httpx.ASGITransport(create_app(pool, Access(keys)), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as in_process:
            response = await in_process.request(method, path, json={"model": "unknown"}, headers=headers)
        assert isinstance(response.json()["error"], str)
        return response.status_code

    with llmrun.Pool() as pool:
        assert asyncio.run(status(pool)) == 403
        assert asyncio.run(status(pool, ["key"])) == 401
        assert asyncio.run(status(pool, ["key"], {"X-Api-Key": "key", "Origin": "https://other.example"})) == 403
        assert asyncio.run(status(pool, ["key"], {"Authorization": "Bearer key"})) == 404

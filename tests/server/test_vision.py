"""SmolVLM, converted anew, answers about an image in the terminal and through each API's official client."""

import base64
import shutil
import struct

import anthropic
import httpx
import ollama
import openai
import pytest
from benchmarks.pictures import png
from PIL import Image, ImageDraw

from tests.conftest import pulled
from tests.support.processes import run_cli, running_server

pytestmark = pytest.mark.slow

QUESTION = "What colour is the circle?"


def circle(colour):
    picture = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(picture).ellipse((100, 50, 300, 250), fill=colour)
    return png(picture)


DATA = base64.b64encode(circle("red")).decode()
URL = f"data:image/png;base64,{DATA}"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


@pytest.fixture(scope="module")
def path(home, pulled_home, tmp_path_factory):
    """The model beside a copy of its projector that makes 2 tiles of an image, in place of up to 17."""
    converted = pulled(pulled_home, "smolvlm:256m")
    folder = tmp_path_factory.mktemp("smolvlm")
    key = b"preproc_image_size" + struct.pack("<I", 4)
    data = converted.with_suffix(".mmproj.gguf").read_bytes()
    (folder / "mmproj.gguf").write_bytes(data.replace(key + struct.pack("<I", 2048), key + struct.pack("<I", 512), 1))
    return shutil.copy(converted, folder / "sees.gguf")


@pytest.fixture(scope="module")
def url(path, tiny_path, tmp_path_factory):
    presets = tmp_path_factory.mktemp("presets") / "presets.toml"
    presets.write_text(f"[presets.sees]\nmodel = '{path}'\n[presets.blind]\nmodel = '{tiny_path}'\n")
    with running_server("sees", "--presets", presets, "-c", 1024, "--local") as server:
        yield server.url


def test_the_command_answers(path, tmp_path):
    (tmp_path / "photo.png").write_bytes(circle("green"))
    result = run_cli("chat", path, "--image", tmp_path / "photo.png", "-p", QUESTION, "--temp", 0, "-n", 12, "--local")
    assert "green" in result.stdout.lower(), result.stderr


def test_openais_client(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    settings = {"model": "sees", "temperature": 0}
    content = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": QUESTION}]
    chat = client.chat.completions.create(messages=[{"role": "user", "content": content}], max_tokens=12, **settings)
    assert "red" in chat.choices[0].message.content.lower()

    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    asked = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    response = client.responses.create(input=asked, max_output_tokens=12, **settings)
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens_details.cached_tokens == response.usage.input_tokens - 1

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": [image]}
    items = [{"role": "user", "content": "Look."}, call, result, {"role": "user", "content": QUESTION}]
    assert "red" in client.responses.create(input=items, max_output_tokens=12, **settings).output_text.lower()

    modalities = {each.id: each.architecture["input_modalities"] for each in client.models.list()}
    assert (modalities["sees"], modalities["blind"]) == (["text", "image"], ["text"])


def test_anthropics_client(url):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    settings = {"max_tokens": 12, "extra_body": {"temperature": 0}}
    asked = [{"role": "user", "content": [BLOCK, {"type": "text", "text": QUESTION}]}]
    reply = client.messages.create(model="sees", messages=asked, **settings)
    assert "red" in reply.content[0].text.lower()
    prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert client.messages.count_tokens(model="sees", messages=asked).input_tokens == prompt_tokens

    result = {"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [result, {"type": "text", "text": QUESTION}]},
    ]
    assert "red" in client.messages.create(model="sees", messages=messages, **settings).content[0].text.lower()
    with pytest.raises(anthropic.BadRequestError, match="no vision"):
        client.messages.create(model="blind", messages=messages, **settings)
    assert [client.models.retrieve(name).capabilities.image_input.supported for name in ("sees", "blind")] == [1, 0]


def test_ollamas_client(url):
    client = ollama.Client(url)
    options = {"temperature": 0, "num_predict": 12}
    chat = client.chat("sees", [{"role": "user", "content": QUESTION, "images": [circle("red")]}], options=options)
    assert "red" in chat.message.content.lower()
    generated = client.generate("sees", QUESTION, images=[circle("red")], options=options)
    assert generated.response == chat.message.content
    assert client.generate("sees", "And?", context=generated.context, options=options).done
    assert ["vision" in client.show(name).capabilities for name in ("sees", "blind")] == [True, False]


def test_no_request_makes_the_server_open_a_path(url, tmp_path):
    private = tmp_path / "private.png"
    private.write_bytes(circle("red"))
    question = {"role": "user", "content": QUESTION}
    part = {"type": "image_url", "image_url": {"url": private.as_uri()}}
    for route, body in {
        "/v1/chat/completions": {"messages": [question | {"content": [part]}]},
        "/api/chat": {"messages": [question | {"images": [str(private)]}]},
        "/api/generate": {"prompt": QUESTION, "images": [str(private)]},
    }.items():
        response = httpx.post(url + route, json=body | {"model": "sees"})
        assert response.status_code == 400 and "opens no path" in response.text
    body = {"model": "sees", "messages": [question], "images": [str(private)], "max_tokens": 1}
    assert httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["usage"]["prompt_tokens"] < 30
    assert httpx.get(f"{url}/props?model=sees").json()["modalities"]["vision"] is True

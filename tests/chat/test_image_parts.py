"""A conversation's images reach the prompt in their places, and no text can stand for one or name a file."""

import base64

import pytest
from benchmarks.pictures import image_part, png

from llmrun import ArgumentError
from llmrun.chat.chat_request import chat_request_of
from llmrun.chat.images import markers
from llmrun.config.load_options import load_options
from llmrun.runtime.model_spec import model_spec_of
from tests.support import tiny_vision
from tests.support.tiny_vision import picture

DATA = base64.b64encode(png(picture(1))).decode()
URL = f"data:image/png;base64,{DATA}"
REPLY = {"role": "assistant", "content": "A"}


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    spec = model_spec_of(tiny_vision.write("gemma3", tmp_path_factory.mktemp("sees")), load_options(None, {}), {})
    return lambda messages, images=None: spec.chat_prompt(chat_request_of(messages, None, {}, images)).prompt


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL, "detail": "high"}},
        {"type": "image_url", "image_url": URL.replace("image/png", "image/jpeg;charset=utf-8")},
        {"type": "input_image", "image_url": URL.rstrip("="), "file_id": None},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "image", "data": base64.encodebytes(png(picture(1))).decode()},
        {"type": "image", "image": picture(1)},
        {"type": "image", "image": png(picture(1))},
    ],
)
def test_each_form_of_a_part_gives_the_same_prompt(prompt_of, part):
    assert prompt_of([user(part, "Hi")]).parts == prompt_of("Hi", [picture(1)]).parts


def test_images_keep_their_places_and_only_texts_are_joined_by_line_breaks(prompt_of):
    first, second = image_part(picture(1)), image_part(picture(2, (8, 9)))
    prompt = prompt_of([user("a", "b\n", first, second, "\nc <__media__>")])
    before, one, two, after = prompt.parts
    assert (before, two[1:], after) == ("user: a\nb\n", (8, 9), "\nc <__media__>\nassistant:")
    assert prompt.readers[one]() == picture(1).tobytes()
    assert prompt_of([user("a"), REPLY, user("b"), REPLY], [picture(1)]).text.count("user: <__media__>b") == 1


def test_an_image_in_a_tools_result_stays_in_that_result(prompt_of):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {}}}]}
    result = user(image_part(picture(1)), "seen") | {"role": "tool", "tool_call_id": "1"}
    assert "<tool_response>\n<__media__>seen\n</tool_response>" in prompt_of([user("Look."), call, result]).text


def test_a_string_in_a_part_is_never_opened_or_fetched(prompt_of, tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(png(picture(1)))
    for text in (str(path), path.as_uri(), "http://127.0.0.1:9/a.png"):
        for key in ("image", "image_url", "path", "url"):
            with pytest.raises(ArgumentError, match="fetches no URL and opens no path"):
                prompt_of([user({"type": "image", key: text}, "Hi")])
    assert prompt_of([user({"type": "image", "image": path}, "Hi")]).readers


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "input_audio", "input_audio": {"data": "AA"}}, r"content\[0\] is audio"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, r"content\[0\] is video"),
        ({"type": "image_url", "image_url": "data:video/mp4;base64,AAAA"}, r"content\[0\] is video"),
        ({"type": "input_image", "file_id": "file-1"}, "holds no image"),
        ({"type": "image_url", "image_url": {"url": 7}}, "holds no image"),
        ({"type": "image_url", "image_url": "data:image/png;base64,é"}, "not an image's base64"),
    ],
)
def test_what_is_no_image_is_refused_by_name(prompt_of, part, message):
    with pytest.raises(ArgumentError, match=message):
        prompt_of([user(part, "Hi")])


def test_a_broken_image_is_refused_until_the_assistant_has_answered_since(prompt_of, caplog):
    broken = user({"type": "image_url", "image_url": "https://example.org/a.png"})
    with pytest.raises(ArgumentError, match="fetches no URL"):
        prompt_of([user("Hi"), REPLY, broken, user("So?")])
    assert markers.UNREADABLE_PLACEHOLDER in prompt_of([broken, REPLY, user("So?")]) and "left out" in caplog.text


def test_the_limits_on_count_and_pixels_hold_before_anything_is_decoded(prompt_of, monkeypatch):
    with pytest.raises(ArgumentError, match=r"513 images\. Give 512"):
        prompt_of("Hi", [b"not read"] * 513)
    monkeypatch.setattr(markers, "MAX_TOTAL_PIXELS", 72 * 40)
    with pytest.raises(ArgumentError, match="pixels together"):
        prompt_of("Hi", [png(picture(1))[:100]] * 2)

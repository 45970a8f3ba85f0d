"""Checks a conversation, and brings it into the form that templates expect."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llmrun.chat.images.markers import IMAGE_PLACEHOLDER, ConversationImages
from llmrun.chat.images.parts import IMAGE_TYPES, ImagePart
from llmrun.chat.tool_calls.history import MAX_CALLS, checked_call, with_results_paired
from llmrun.config import checks
from llmrun.errors import ArgumentError

Message = dict[str, Any]
Conversation = str | Iterable[Mapping[str, Any]]

MAX_MESSAGES = 2**14

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_KEYS = ("name", "reasoning_content", "tool_call_id")
_OUTPUT_KEYS = ("annotations", "parsed", "provider_specific_fields", "cache_control")  # that clients add to a reply


def normalise(
    conversation: Conversation, system: str | None = None, images: ConversationImages | None = None
) -> list[Message]:
    """Returns checked copies of the messages, each with plain text as its content. A string is one user message.

    Their images go into `images`, and leave markers in the text. Without that, they are as for a model without vision.
    """
    if images is None:
        images = ConversationImages()
        return images.as_placeholders(normalise(conversation, system, images))
    given = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    entries = checks.items("messages", given)
    if len(entries) > MAX_MESSAGES:
        raise ArgumentError(f"There are {len(entries):,} messages. Give {MAX_MESSAGES:,} at most.")
    last = len(entries) - 1
    messages = [_message(f"messages[{index}]", each, index == last, images) for index, each in enumerate(entries)]
    if not messages:
        raise ArgumentError("messages is empty. Give at least one.")
    messages = with_results_paired(messages)
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise ArgumentError("The messages start with a system message, and `system` is given too. Leave one out.")
    return [{"role": "system", "content": checks.text("system", system)}, *messages]


def with_images(messages: Sequence[Message], sources: object, images: ConversationImages) -> list[Message]:
    """Returns the messages with the images of `images=` at the start of the user's last one."""
    entries = image_sources(sources)
    markers = [images.add(ImagePart.of_argument(f"images[{index}]", each)) for index, each in enumerate(entries)]
    last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
    if not markers:
        return list(messages)
    if last is None:
        raise ArgumentError("images go with the user's last message, and there is none. Add one.")
    content = "\n".join([*markers, messages[last]["content"]])
    return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def image_sources(given: object) -> Sequence[object]:
    """Returns the entries of `images=`, which may be one image alone."""
    is_one = isinstance(given, str | bytes | bytearray | memoryview) or not isinstance(given, Iterable)
    return [given] if is_one else checks.items("images", given)


def parts_of(name: str, content: object, *, is_newest: bool) -> list[str | ImagePart]:
    """Returns the texts and images of a message's content, which may be one text. `name` is for errors."""
    if not isinstance(content, list | tuple):
        return [checks.text(name, content)]
    return [_part(f"{name}[{index}]", part, is_newest) for index, part in enumerate(content)]


def text_of(name: str, content: object) -> str:
    """Returns content that is only text, such as reasoning, as one text. An image in it becomes a placeholder."""
    parts = parts_of(name, content, is_newest=False)
    return "\n".join(part if isinstance(part, str) else IMAGE_PLACEHOLDER for part in parts)


def _message(name: str, message: object, is_newest: bool, images: ConversationImages) -> Message:
    if not isinstance(message, Mapping):
        raise ArgumentError(f"{name} must have a role and content, but is {checks.brief(message)}.")
    # Clients send a reply back as they got it, with its unused fields empty.
    extra = {
        str(key): value for key, value in message.items() if key not in ("role", "content", *_OUTPUT_KEYS) and value
    }
    role = _ROLES[checks.one_of(f"{name}.role", message.get("role"), _ROLES)]
    if "reasoning" in extra:
        extra["reasoning_content"] = extra.pop("reasoning")
    calls = checks.items(f"{name}.tool_calls", extra.pop("tool_calls", ())) if role == "assistant" else ()
    if len(calls) > MAX_CALLS:
        raise ArgumentError(f"{name} has {len(calls):,} tool calls. Give {MAX_CALLS} at most in one message.")
    checks.known_names(f"field of {name}", extra, ("role", "content", *_TEXT_KEYS))
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    parts = parts_of(f"{name}.content", content, is_newest=is_newest)
    text = "\n".join(part if isinstance(part, str) else images.add(part) for part in parts)
    result: Message = {"role": role, "content": text}
    result |= {key: checks.text(f"{name}.{key}", value) for key, value in extra.items()}
    if calls:
        result["tool_calls"] = [checked_call(f"{name}.tool_calls[{index}]", each) for index, each in enumerate(calls)]
    return result


def _part(name: str, part: object, is_newest: bool) -> str | ImagePart:
    if isinstance(part, ImagePart):  # a server's dialect has read it already
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and kind in IMAGE_TYPES:
        return ImagePart.of_part(name, part, is_newest)
    if isinstance(kind, str) and (medium := re.search("audio|video", kind)):
        raise ArgumentError(f"{name} is {medium[0]} ({checks.brief(kind)}), which llmrun doesn't take. Leave it out.")
    if not isinstance(part, Mapping) or kind not in ("text", "input_text", "output_text"):
        raise ArgumentError(f"{name} has type {checks.brief(kind)}, and llmrun reads only parts of text and images.")
    return checks.text(f"{name}.text", part.get("text"))

"""Keeps a conversation's images while a marker stands for each in the text, and cuts the rendered prompt at those."""

import logging
import re
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llmrun.chat.images.parts import ImagePart
from llmrun.errors import ArgumentError
from llmrun.types.images import Image, ImagePrompt

if TYPE_CHECKING:
    from llmrun.chat.images.files import ImageFile

IMAGE_PLACEHOLDER = "[An image was here. This model can't see images.]"
UNREADABLE_PLACEHOLDER = "[An image was here, which could not be read.]"
NO_PROJECTOR = "no projector (mmproj) was found for it."

MAX_IMAGES = 512  # in one conversation
MAX_TOTAL_PIXELS = 2**30  # of their files together

_log = logging.getLogger("llmrun")

_Message = dict[str, Any]


class ConversationImages:
    """Holds the images of one request. Their markers have a random part, so that no text can forge one."""

    def __init__(self) -> None:
        self._parts: list[ImagePart] = []
        self._prefix = f"<__image_{secrets.token_hex(8)}_"

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, part: ImagePart) -> str:
        """Returns the marker that stands for the image."""
        self._parts.append(part)
        return f"{self._prefix}{len(self._parts) - 1}__>"

    def as_placeholders(self, messages: Sequence[_Message], why: str = NO_PROJECTOR) -> list[_Message]:
        """Returns the messages for a model without vision. `why` ends a sentence on why it has none.

        An image in the newest message is refused. An earlier one becomes a placeholder, since its client would send it
        again with every later message, and the conversation could never go on.
        """
        if newest := next((part for part in self._parts if part.is_newest), None):
            raise ArgumentError(
                f"{newest.name} is an image ({newest.kind}), and this model has no vision: {why} Send text instead, or "
                "load a model with its projector (--mmproj)."
            )
        return [self._replaced(message, lambda _: IMAGE_PLACEHOLDER) for message in messages]

    def checked(self, messages: Sequence[_Message]) -> list[_Message]:
        """Returns the messages for a model with vision, once all their images have been found sound.

        One that is not is refused, unless the assistant has answered since. That one becomes a placeholder, for the
        same reason as above.
        """
        if len(self._parts) > MAX_IMAGES:
            raise ArgumentError(f"There are {len(self._parts):,} images. Give {MAX_IMAGES} at most.")
        replies = [index for index, message in enumerate(messages[:-1]) if message["role"] == "assistant"]
        answered = {
            int(number)
            for message in messages[: max(replies, default=0)]
            for number in re.findall(self._pattern, message["content"])
        }
        sound = dict(enumerate(self._parts))
        total_pixels = 0

        def count_pixels(file: "ImageFile") -> None:
            nonlocal total_pixels
            total_pixels += file.header_pixels()

        for check in (count_pixels, lambda file: file.image()):  # all headers come first, since decoding takes time
            for number, part in reversed(list(sound.items())):  # the newest are the likeliest to be at fault
                try:
                    check(part.file)
                except ArgumentError as error:
                    if part.is_newest or number not in answered:
                        raise
                    _log.warning("An earlier image is left out of the prompt. %s", error)
                    del sound[number]
            if total_pixels > MAX_TOTAL_PIXELS:
                raise ArgumentError(f"The images have more than {MAX_TOTAL_PIXELS:,} pixels together. Give fewer.")

        def marker_or_placeholder(match: re.Match[str]) -> str:
            return match[0] if int(match[1]) in sound else UNREADABLE_PLACEHOLDER

        return [self._closed_up(self._replaced(message, marker_or_placeholder)) for message in messages]

    def cut(self, prompt: str) -> str | ImagePrompt:
        """Returns a prompt that was rendered from `checked` messages, with its images in their markers' places."""
        first, *rest = re.split(self._pattern, prompt)
        parts: list[str | Image] = [first]
        readers = {}
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            file = self._parts[int(number)].file
            parts += [file.image(), text]
            readers[file.image()] = file.pixels
        placeholder = None if any(part.is_newest for part in self._parts) else IMAGE_PLACEHOLDER
        return ImagePrompt(tuple(filter(None, parts)), readers, placeholder) if readers else prompt

    @property
    def _pattern(self) -> str:
        return rf"{self._prefix}(\d+)__>"

    def _replaced(self, message: _Message, replacement: Callable[[re.Match[str]], str]) -> _Message:
        return message | {"content": re.sub(self._pattern, replacement, message["content"])}

    def _closed_up(self, message: _Message) -> _Message:
        """Takes out the line breaks that join an image to the parts beside it. llama-server has none there."""
        return message | {"content": re.sub(rf"\n?({self._pattern})\n?", r"\1", message["content"])}

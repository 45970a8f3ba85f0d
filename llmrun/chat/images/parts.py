"""Reads the image of a message's part, in OpenAI's forms, Anthropic's and transformers'.

A string in a part is only ever the image's own data. So no message that came as JSON can name a file or a host.
"""

import base64
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from llmrun.config import checks
from llmrun.errors import ArgumentError

if TYPE_CHECKING:
    import PIL.Image

    from llmrun.chat.images.files import ImageFile

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | PIL.Image.Image"

IMAGE_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("image", "image_url", "source", "url", "data", "path")  # that hold the image, or an object that does

_DATA_URL = re.compile(r"data:(?P<type>[^;,]{0,100})[^,]{0,200};base64,", re.IGNORECASE)
_SEND_THE_DATA = "Send the image itself, as base64 in a data: URL."


class ImagePart:
    """One image of a conversation. It is read only for a model that sees, and only once."""

    def __init__(self, name: str, kind: str, source: object, is_newest: bool) -> None:
        self.name = name  # for errors
        self.kind = kind
        self._source = source
        self.is_newest = is_newest  # whether it is in the conversation's last message

    @classmethod
    def of_part(cls, name: str, part: Mapping[str, Any], is_newest: bool) -> "ImagePart":
        source: object = part
        while isinstance(source, Mapping):
            source = next((source[key] for key in SOURCE_KEYS if source.get(key) is not None), None)
        return cls(name, part["type"], source, is_newest)

    @classmethod
    def of_argument(cls, name: str, source: object) -> "ImagePart":
        """Takes an entry of `images=`, where a string is a path unless it is a URL."""
        if isinstance(source, str) and not re.match(r"data:|https?://", source):
            source = Path(source)
        return cls(os.fspath(source) if isinstance(source, Path) else name, "images=", source, is_newest=True)

    @property
    def is_text(self) -> bool:
        """Says whether its source is a string, which JSON can carry as it is."""
        return isinstance(self._source, str)

    @functools.cached_property
    def file(self) -> "ImageFile":
        """Raises ArgumentError if the part holds no file."""
        import PIL.Image  # It is slow to import.

        from llmrun.chat.images.files import MAX_FILE_BYTES, ImageFile, file_of_picture

        source = self._source
        if isinstance(source, PIL.Image.Image):
            return file_of_picture(self.name, source)
        if isinstance(source, bytes | bytearray | memoryview):
            return ImageFile.of(self.name, bytes(source))
        if isinstance(source, str):
            return ImageFile.of(self.name, _decoded_text(self.name, source))
        if not isinstance(source, os.PathLike):
            kinds = "In Python, it may also be a pathlib.Path, bytes or a Pillow image."
            raise ArgumentError(f"{self.name} holds no image's data. {_SEND_THE_DATA} {kinds}")
        path = checks.file("An image", source)
        try:
            with path.open("rb") as opened:
                return ImageFile.of(self.name, opened.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1))
        except OSError as error:
            raise ArgumentError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None


def data_url_part(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns a part in OpenAI's form that holds the file, once that has been found to be a sound image."""
    file = ImagePart.of_argument("The image", Path(path)).file
    file.image()
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def data_url(file: "ImageFile") -> str:
    return f"data:{file.media_type()};base64,{base64.b64encode(file.data).decode()}"


def _decoded_text(name: str, text: str) -> bytes:
    """Returns the bytes of a data: URL, or of bare base64."""
    if url := _DATA_URL.match(text):
        if (medium := url["type"].partition("/")[0].lower()) in ("audio", "video"):
            raise ArgumentError(f"{name} is {medium}, which llmrun doesn't take. Send text or images.")
        text = text[url.end() :]
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ArgumentError(
            f"{name} is not an image's base64: llmrun fetches no URL and opens no path that a message names. "
            f"{_SEND_THE_DATA}"
        ) from None

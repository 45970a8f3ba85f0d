"""Defines a prompt with images, as the user's process describes it to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Image(NamedTuple):
    """Names an image by its content. That and its size are all that a cached one needs."""

    digest: str  # of its pixels
    width: int
    height: int


@dataclass(frozen=True)
class ImagePrompt:
    """A rendered prompt, cut into texts and the images between them.

    Its pixels stay in the user's process. The engine asks for those of an image that it has to encode.
    """

    parts: tuple[str | Image, ...]
    readers: Mapping[Image, Callable[[], bytes]] = field(default_factory=dict)  # each returns rows of RGB bytes
    # For a model whose projector proves unusable, what stands for each image. It is None if the last message has one.
    placeholder: str | None = None

    @property
    def text(self) -> str:
        """Returns the prompt with llama.cpp's marker in place of each image."""
        return self.text_with("<__media__>")

    def text_with(self, placeholder: str) -> str:
        return "".join(part if isinstance(part, str) else placeholder for part in self.parts)

    def __reduce__(self) -> tuple[type["ImagePrompt"], tuple[object, ...]]:
        return ImagePrompt, (self.parts, {}, self.placeholder)

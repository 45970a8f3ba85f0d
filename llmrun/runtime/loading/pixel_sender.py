"""Sends an engine the pixels of the images that it asks for."""

import threading
import weakref
from collections.abc import Callable

from llmrun.engine.protocol import Command, Generate, NeedPixels, Pixels
from llmrun.errors import EngineError, Error
from llmrun.types.images import Image, ImagePrompt


class PixelSender:
    """Knows the prompts that one engine has been sent, for as long as their requests are open."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._prompts = weakref.WeakValueDictionary[int, ImagePrompt]()

    def note(self, id: int, command: Command) -> None:
        """Call it with each command, before that is sent."""
        if isinstance(command, Generate) and isinstance(command.prompt, ImagePrompt):
            self._prompts[id] = command.prompt

    def answer(self, need: NeedPixels) -> None:
        """Decodes the image on a thread of its own, since the caller passes on other requests' tokens."""
        if prompt := self._prompts.get(need.request_id):
            threading.Thread(target=self._send_pixels, args=(prompt, need), name="llmrun_pixels", daemon=True).start()

    def _send_pixels(self, prompt: ImagePrompt, need: NeedPixels) -> None:
        image = prompt.parts[need.part]
        assert isinstance(image, Image)
        try:
            data: bytes | Error = prompt.readers[image]()
        except Error as error:
            data = error
        except Exception as error:  # without an answer, the request would wait for ever
            data = EngineError(f"An image could not be decoded again: {error!r}. Send the request again.")
        self._send((need.request_id, Pixels(need.part, data)))

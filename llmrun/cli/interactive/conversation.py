"""Holds a chat's messages and settings, trims them to the context, and saves and loads them."""

import json
from pathlib import Path
from typing import Any

from llmrun.chat.images.markers import ConversationImages
from llmrun.chat.images.parts import data_url_part
from llmrun.chat.messages import Message, normalise
from llmrun.config import checks
from llmrun.config.sampling_params import DEFAULTABLE, SETTINGS, STRING_SETTINGS
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.runtime.info import spec_of
from llmrun.runtime.model import Model
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1


class Conversation:
    """One chat's system prompt, messages and sampling settings. Only the main thread uses it.

    `settings` holds checked values, but as the user gave them, so that they can be saved as JSON. Messages that no
    longer fit the context are left out of the prompt, and stay in `messages`.
    """

    def __init__(self, system: str | None = None) -> None:
        self.system = None if system is None else checks.text("system", system)
        self.messages: list[Message] = []
        self.settings: dict[str, Any] = {}
        self.attached: list[dict[str, Any]] = []  # the parts with the images for the next question
        self._first_in_prompt = 0  # the index of the first message that the model still sees

    def set(self, name: str, value: object) -> None:
        """Checks and changes a sampling setting. None restores its default."""
        checks.known_names("setting", [name], DEFAULTABLE)
        if value is None:
            self.settings.pop(name, None)
        else:
            SETTINGS[name](name, value)
            self.settings[name] = value

    def set_from_text(self, name: str, text: str) -> None:
        """Changes a setting to a typed value, which is JSON, bare text, or `default`."""
        try:
            value = None if text == "default" else json.loads(text)
        except ValueError:
            value = text
        if name in STRING_SETTINGS and not isinstance(value, str | list | None):
            value = text  # `stop=42` means the string
        self.set(name.replace("-", "_"), value)

    def attach(self, path: str | Path) -> None:
        """Reads an image for the next question. The chat keeps a copy, so the file may change or go."""
        self.attached.append(data_url_part(path))

    def message_of(self, question: str) -> Message:
        """Returns the user's message for a question, with the attached images."""
        content = [*self.attached, {"type": "text", "text": question}] if self.attached else question
        return {"role": "user", "content": content}

    def clear(self) -> None:
        """Forgets the messages. The system prompt and the settings stay."""
        self.messages = []
        self.attached = []
        self._first_in_prompt = 0

    def fit(self, model: Model, question: str) -> tuple[list[Message], int]:
        """Returns the messages to send for a new question, and how many more of the oldest turns had to be dropped.

        A turn is a user's message with what follows it. Raises ContextOverflowError if the question alone is too long.
        """
        messages = [*self.messages, self.message_of(question)]
        later = range(self._first_in_prompt + 1, len(messages))
        turn_starts = [self._first_in_prompt, *(index for index in later if messages[index]["role"] == "user")]
        # A quarter of the context is kept for the reply, unless max_tokens says that it needs less.
        reply_tokens = max(1, min(self.settings.get("max_tokens", model.context), model.context // 4))
        max_prompt_tokens = model.context - reply_tokens

        def prompt_tokens(dropped: int) -> int:
            return model.count_tokens(messages[turn_starts[dropped] :], system=self.system)

        dropped = 0
        if prompt_tokens(0) > max_prompt_tokens:
            most_dropped = len(turn_starts) - 1
            fewest_tokens = prompt_tokens(most_dropped)
            if fewest_tokens >= model.context:
                raise ContextOverflowError(fewest_tokens, model.context)
            # Dropping a turn loses the prefix cache for all the rest, so drop enough to last for a while.
            target_tokens = max_prompt_tokens * 2 // 3
            while dropped < most_dropped and prompt_tokens(dropped) > target_tokens:
                dropped += 1
        self._first_in_prompt = turn_starts[dropped]
        return messages[self._first_in_prompt :], dropped

    def add_turn(self, question: str, answer: str) -> None:
        self.messages += [self.message_of(question), {"role": "assistant", "content": answer}]
        self.attached = []

    def save(self, path: Path) -> None:
        """Writes the chat to a file. It may replace an earlier chat, but raises ArgumentError for any other file."""
        try:
            if path.exists() and path.stat().st_size:
                self.load(path)
        except (ArgumentError, OSError):
            raise ArgumentError(f"{path} exists and is not a saved chat, so it stays. Pick another name.") from None
        try:
            write_json(
                path, FORMAT_VERSION, {"system": self.system, "settings": self.settings, "messages": self.messages}
            )
        except OSError as error:
            raise ArgumentError(f"{path} can't be written: {error.strerror}. Pick another place.") from None

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        """Returns the chat that `save` wrote to a file. Raises ArgumentError for anything else."""
        try:
            saved = read_json(path, FORMAT_VERSION)
        except OSError as error:
            raise ArgumentError(f"{path} can't be read: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise ArgumentError(f"{path} {error}. Give a file that /save wrote.") from None
        try:
            checks.known_names("field of a saved chat", saved, ("system", "settings", "messages"))
            messages = checks.items("messages", saved.get("messages"))
            conversation = cls(saved.get("system"))
            images = ConversationImages()
            checked = normalise(messages, None, images) if messages else []
            conversation.messages = list(messages) if images else checked
            for name, value in checks.pairs("settings", saved.get("settings", {})):
                conversation.set(checks.text("A setting's name", name), value)
        except ArgumentError as error:
            raise ArgumentError(f"In {path}: {error}") from None
        return conversation


def check_sees(model: Model) -> None:
    """Raises ArgumentError if the model has no vision. It loads nothing."""
    vision = spec_of(model.info()).vision
    if not vision.projector:
        raise ArgumentError(
            f"{model.name} has no vision: {vision.why_none} Give its projector with --mmproj, or take a model that "
            "sees, such as gemma3:4b."
        )

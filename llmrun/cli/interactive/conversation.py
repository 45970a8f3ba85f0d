"""The state of a chat: its messages and settings, what of it fits the context, and its file."""

import json
from pathlib import Path
from typing import Any

from llmrun.chat.messages import Message, normalise
from llmrun.config import checks
from llmrun.config.sampling_params import DEFAULTABLE, SETTINGS
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.runtime.model import Model
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1

_TEXT_SETTINGS = ("stop", "dry_sequence_breakers")


class Conversation:
    def __init__(self, system: str | None = None) -> None:
        self.system = None if system is None else checks.text("system", system)
        self.messages: list[Message] = []
        self.settings: dict[str, Any] = {}
        self._forgotten = 0  # leading messages that the model no longer sees; they are still saved

    def set(self, name: str, value: object) -> None:
        """None goes back to the default."""
        checks.known_names("setting", [name], DEFAULTABLE)
        if value is None:
            self.settings.pop(name, None)
        else:
            SETTINGS[name](name, value)
            self.settings[name] = value

    def set_from_text(self, name: str, text: str) -> None:
        """The value is JSON, or bare text."""
        try:
            value = None if text == "default" else json.loads(text)
        except ValueError:
            value = text
        is_text = name in _TEXT_SETTINGS and not isinstance(value, str | list | None)
        self.set(name.replace("-", "_"), text if is_text else value)

    def clear(self) -> None:
        self.messages, self._forgotten = [], 0

    def fit(self, model: Model, question: str) -> tuple[list[Message], int]:
        """The messages to send for a new question, and how many more turns had to be dropped to leave room."""
        messages = [*self.messages, {"role": "user", "content": question}]
        starts = [self._forgotten]
        starts += [index for index in range(self._forgotten + 1, len(messages)) if messages[index]["role"] == "user"]
        room = model.context - max(1, min(self.settings.get("max_tokens", model.context), model.context // 4))

        def length(dropped: int) -> int:
            return model.count_tokens(messages[starts[dropped] :], system=self.system)

        dropped = 0
        if length(0) > room:
            if (shortest := length(-1)) >= model.context:
                raise ContextOverflowError(shortest, model.context)
            # Dropping a turn makes the model read all the rest again, so drop enough to last for a while.
            dropped = next((count for count in range(len(starts)) if length(count) <= room * 2 // 3), len(starts) - 1)
        self._forgotten = starts[dropped]
        return messages[self._forgotten :], dropped

    def add_turn(self, question: str, answer: str) -> None:
        self.messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def save(self, path: Path) -> None:
        """Replaces an earlier chat, but no other file."""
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
            conversation.messages = normalise(messages) if messages else []
            for name, value in checks.pairs("settings", saved.get("settings", {})):
                conversation.set(checks.text("A setting's name", name), value)
        except ArgumentError as error:
            raise ArgumentError(f"In {path}: {error}") from None
        return conversation

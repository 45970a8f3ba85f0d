"""Holds a chat's messages and settings, trims them to the context, and saves and loads them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmrun.chat.images.markers import ConversationImages
from llmrun.chat.images.parts import data_url_part
from llmrun.chat.messages import Message, normalise
from llmrun.config import checks
from llmrun.config.flag_parsers import setting_value
from llmrun.config.sampling_params import DEFAULTABLE, SETTINGS
from llmrun.config.template_options import TEMPLATE_OPTIONS, template_options_of
from llmrun.errors import ArgumentError, ContextOverflowError
from llmrun.runtime.model import Model
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1

# A file has the last four only where they hold something.
_FIELDS = ("system", "settings", "messages", "template_options", "unanswered", "model", "server")


class Conversation:
    """One chat's system prompt, messages and settings. Only the main thread uses it.

    `settings` holds checked values, but as the user gave them, so that they can be saved as JSON. Messages that no
    longer fit the context are left out of the prompt, and stay in `messages`.
    """

    def __init__(self, system: str | None = None) -> None:
        self.system = None if system is None else checks.text("system", system)
        self.messages: list[Message] = []
        self.settings: dict[str, Any] = {}
        self.template_options: dict[str, Any] = {}  # such as `reasoning`
        self.attached: list[dict[str, Any]] = []  # the parts with the images and files for the next question
        self.unanswered: Message | None = None  # the question that is being answered, or whose reply failed
        self.model: str | None = None  # as the user named it
        self.server: str | None = None  # likewise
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
        name = name.replace("-", "_")
        self.set(name, setting_value(name, text))

    def set_template_option(self, name: str, value: object) -> None:
        """Checks and changes an option for the template. None restores its default."""
        checks.known_names("option for the template", [name], TEMPLATE_OPTIONS)
        checked = vars(template_options_of(self.template_options | {name: value}))
        self.template_options = {each: value for each, value in checked.items() if value is not None}

    def attach(self, path: str | Path) -> None:
        """Reads an image for the next question. The chat keeps a copy, so the file may change or go."""
        self.attached.append(data_url_part(path))

    def attach_text(self, name: str, text: str) -> None:
        """Adds a file's text to the next question."""
        self.attached.append({"type": "text", "text": f"File: {name}\n{text}\n"})

    def ask(self, text: str) -> None:
        """Makes a text with all that is attached the `unanswered` question."""
        self.unanswered = question_of(self.attached, text)
        self.attached = []

    def answer(self, text: str) -> None:
        """Adds the unanswered question and its answer to the messages."""
        assert self.unanswered
        self.messages = [*self.messages, self.unanswered, {"role": "assistant", "content": text}]
        self.unanswered = None

    @property
    def last_question(self) -> Message:
        """Raises ArgumentError if there is none."""
        question = self.unanswered or next((each for each in reversed(self.messages) if each["role"] == "user"), None)
        if not question:
            raise ArgumentError("You have sent no message yet.")
        return question

    def undo(self) -> None:
        """Takes back the last question, with its answer if it has one. Raises ArgumentError if there is none."""
        question = self.last_question
        if self.unanswered:
            self.unanswered = None
            return
        index = max(index for index, each in enumerate(self.messages) if each is question)
        self.messages = self.messages[:index]
        self._first_in_prompt = min(self._first_in_prompt, index)

    def clear(self) -> None:
        """Forgets the messages. The system prompt and the settings stay."""
        self.messages = []
        self.attached = []
        self.unanswered = None
        self.show_all()

    def show_all(self) -> None:
        """Lets the next prompt have the turns that didn't fit, as for a model with another context."""
        self._first_in_prompt = 0

    def fit(self, model: Model, **options: Any) -> tuple[list[Message], int]:
        """Returns the messages to send for the unanswered question, and how many more of the oldest turns were dropped.

        A turn is a user's message with what follows it. Raises ContextOverflowError if the question alone is too long.
        """
        assert self.unanswered
        messages = [*self.messages, self.unanswered]
        later = range(self._first_in_prompt + 1, len(messages))
        turn_starts = [self._first_in_prompt, *(index for index in later if messages[index]["role"] == "user")]
        # A quarter of the context is kept for the reply, unless max_tokens says that it needs less.
        context = model.context
        reply_tokens = max(1, min(self.settings.get("max_tokens", context), context // 4))
        max_prompt_tokens = context - reply_tokens

        def prompt_tokens(dropped: int) -> int:
            return model.count_tokens(messages[turn_starts[dropped] :], system=self.system, **options)

        dropped = 0
        if prompt_tokens(0) > max_prompt_tokens:
            most_dropped = len(turn_starts) - 1
            fewest_tokens = prompt_tokens(most_dropped)
            if fewest_tokens >= context:
                raise ContextOverflowError(fewest_tokens, context)
            # Dropping a turn loses the prefix cache for all the rest, so drop enough to last for a while.
            target_tokens = max_prompt_tokens * 2 // 3
            while dropped < most_dropped and prompt_tokens(dropped) > target_tokens:
                dropped += 1
        self._first_in_prompt = turn_starts[dropped]
        return messages[self._first_in_prompt :], dropped

    def save(self, path: Path) -> None:
        """Writes the chat to a file. It may replace an earlier chat, but raises ArgumentError for any other file."""
        try:
            if path.exists() and path.stat().st_size:
                self.load(path)
        except (ArgumentError, OSError):
            raise ArgumentError(f"{path} exists and is not a saved chat, so it stays. Pick another name.") from None
        try:
            self.write(path)
        except OSError as error:
            raise ArgumentError(f"{path} can't be written: {error.strerror}. Pick another place.") from None

    def write(self, path: Path, private: bool = False) -> None:
        """Replaces a file with the chat, or raises OSError."""
        content = {name: getattr(self, name) for name in _FIELDS if name in _FIELDS[:3] or getattr(self, name)}
        write_json(path, FORMAT_VERSION, content, private)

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
            checks.known_names("field of a saved chat", saved, _FIELDS)
            conversation = cls(saved.get("system"))
            conversation.messages = _checked(checks.items("messages", saved.get("messages")))
            if saved.get("unanswered"):
                (conversation.unanswered,) = _checked([saved["unanswered"]])
            for name, value in checks.pairs("settings", saved.get("settings", {})):
                conversation.set(checks.text("A setting's name", name), value)
            for name, value in checks.pairs("template_options", saved.get("template_options", {})):
                conversation.set_template_option(checks.text("An option's name", name), value)
            for name in ("model", "server"):
                if saved.get(name):
                    setattr(conversation, name, checks.text(name, saved[name]))
        except ArgumentError as error:
            raise ArgumentError(f"In {path}: {error}") from None
        return conversation


def question_of(attached: Sequence[dict[str, Any]], text: str) -> Message:
    return {"role": "user", "content": [*attached, {"type": "text", "text": text}] if attached else text}


def split_question(message: Message) -> tuple[list[dict[str, Any]], str]:
    """Returns what was attached to a message, and the text that was typed."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return [], content
    return (content[:-1], content[-1]["text"]) if "text" in content[-1] else (content, "")


def _checked(messages: Sequence[Any]) -> list[Message]:
    """Returns the messages in the form that templates expect, but for those whose content is in parts."""
    checked = normalise(messages, None, ConversationImages()) if messages else []
    return list(messages) if any(isinstance(each.get("content"), list) for each in messages) else checked

"""Saves each chat as it goes, in a file of its own, and finds the last one for `--continue`."""

import sys
import time
import uuid
from pathlib import Path

from llmrun.cli.interactive.conversation import Conversation
from llmrun.cli.output import say
from llmrun.errors import ArgumentError
from llmrun.system.paths import data_folder

# A loop may ask for thousands of single replies, so each replaces the last.
_ONE_REPLY = "last-reply.json"
_SCRIPTS_REPLY = "last-reply-of-a-script.json"


class AutoSaver:
    """Writes one chat to its file, unless it `is_off`. A disk that fails costs one warning, and not the chat."""

    def __init__(self, is_off: bool) -> None:
        self.is_off = is_off
        self._path: Path | None = None
        self._written_at = 0  # the file's time, as this process left it
        self._has_warned = False

    def resume_last(self) -> Conversation:
        """Returns the chat that was saved last, whose file it then goes on with. Raises ArgumentError without one.

        In a terminal, a script's reply counts only if there is no other chat.
        """
        paths = list(_folder().glob("*.json"))
        own = [each for each in paths if each.name != _SCRIPTS_REPLY or not sys.stderr.isatty()]
        path = max(own or paths, key=_modified_at, default=None)
        if not path:
            raise ArgumentError("There is no saved chat to continue. Start one with `llmrun chat`.")
        if path.name not in (_ONE_REPLY, _SCRIPTS_REPLY):
            self._path = path
            self._written_at = _modified_at(path)
        return Conversation.load(path)

    def start_new(self) -> None:
        """Leaves the present file as it is, so that the next save makes another."""
        self._path = None

    def save(self, conversation: Conversation) -> None:
        """Writes the chat, once it has a message. If another terminal has gone on with its file, it takes a new one."""
        if not (self._path or conversation.messages or conversation.unanswered):
            return
        if not self._path or _modified_at(self._path) != self._written_at:
            self._path = _folder() / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        self._write(conversation, self._path)

    def save_one_reply(self, conversation: Conversation) -> None:
        self._write(conversation, _folder() / (_ONE_REPLY if sys.stderr.isatty() else _SCRIPTS_REPLY))

    def _write(self, conversation: Conversation, path: Path) -> None:
        if self.is_off:
            return
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            conversation.write(path, private=True)
            self._written_at = _modified_at(path)
        except OSError as error:
            if not self._has_warned:
                say(f"This chat is not being saved: {path} can't be written ({error.strerror}).")
            self._has_warned = True


def _folder() -> Path:
    return data_folder() / "chats"


def _modified_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0

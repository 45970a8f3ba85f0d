"""Reads the user's messages, with line editing, history and input of several lines."""

from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from llmrun.system.paths import data_folder

_QUOTES = '"""'


class LineEditor:
    """The REPL's prompt. It completes the slash commands in `commands`, and after each the words that it maps to."""

    def __init__(self, commands: dict[str, Iterable[str]]) -> None:
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            history=_history(),
            key_bindings=_bindings(),
            completer=NestedCompleter.from_nested_dict({name: set(words) or None for name, words in commands.items()}),
            complete_while_typing=False,
        )

    def read(self) -> str:
        """Returns the next message. Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
        text = self._session.prompt().strip()
        unopened = text.removeprefix(_QUOTES)
        if text.startswith(_QUOTES) and unopened.endswith(_QUOTES):
            return unopened.removesuffix(_QUOTES).strip("\n")
        return text


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def send_unless_continued(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        text = buffer.text.strip()
        if text.startswith(_QUOTES) and _QUOTES not in text.removeprefix(_QUOTES):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


def _history() -> History:
    """Returns the history of earlier chats, or one that lasts for this chat if its file can't be written."""
    path = data_folder() / "chat-history-v1"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)

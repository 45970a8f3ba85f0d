"""Reads the user's messages, with line editing, history and input of several lines."""

from collections.abc import Iterator, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from llmrun.system.paths import data_folder
from llmrun.system.terminal import printable

_QUOTES = '"""'


class _SlashCompleter(Completer):
    """Completes a command's name, and then its argument with that command's own completer. A message is left alone."""

    def __init__(self, commands: Mapping[str, Completer | None]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not space and name.startswith("/"):
            yield from (Completion(each, -len(name)) for each in self._commands if each.startswith(name))
        elif completer := self._commands.get(name):
            for completion in completer.get_completions(Document(argument.lstrip().lstrip("\"'")), complete_event):
                is_folder = completion.display_text.endswith("/")
                text = completion.text + "/" * is_folder
                yield Completion(text, completion.start_position, printable(completion.display_text))


class LineEditor:
    """The REPL's prompt. Tab completes the slash commands in `commands`, and after each what its completer offers."""

    def __init__(self, commands: Mapping[str, Completer | None], keeps_history: bool) -> None:
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            history=_history() if keeps_history else InMemoryHistory(),
            key_bindings=_bindings(),
            completer=_SlashCompleter(commands),
            complete_while_typing=False,
        )

    def read(self, start: str = "") -> str:
        """Returns the next message, edited from `start`. Ctrl-D raises EOFError, and Ctrl-C KeyboardInterrupt."""
        text = self._session.prompt(default=start).strip()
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

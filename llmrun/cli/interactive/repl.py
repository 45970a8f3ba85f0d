"""Runs the interactive chat: it reads a message or a slash command, and shows the reply."""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path

from rich.console import Console

from llmrun import ArgumentError, Error, Model, Reply, Stream
from llmrun.cli.interactive.conversation import Conversation, check_sees
from llmrun.cli.interactive.line_editor import LineEditor
from llmrun.cli.interactive.markdown import show_markdown
from llmrun.cli.interactive.reasoning_view import answer_after_reasoning
from llmrun.cli.output import table_lines
from llmrun.config.sampling_params import DEFAULTABLE
from llmrun.config.units import size
from llmrun.errors import did_you_mean
from llmrun.system.terminal import printable

_HELP = '''\
/help             Show this.
/clear            Forget the conversation. The system prompt and the settings stay.
/system [TEXT]    Show the system prompt, or set it. `/system none` removes it.
/set [NAME VALUE] Show the settings, or change one, such as `/set temperature 0.2`. `default` resets it.
/image FILE       Send an image with the next message. `/image none` takes it back.
/save FILE        Write the conversation to a file.
/load FILE        Go on with a saved one.
/flush            Forget the cached prompts. The conversation stays.
/memory           Show what the model holds on each device.
/exit             Leave, as Ctrl-D does.

Ctrl-C stops a reply. For a new line, press Alt-Enter, end a line with \\, or put """ around the message.'''


class Repl:
    """The read-reply loop of `llmrun chat`. It must run on the main thread, since it handles SIGINT.

    Replies go to standard output, and notes to standard error. A slash command's method takes the text after the
    command, and returns the note to show.
    """

    def __init__(self, model: Model, conversation: Conversation) -> None:
        self._model = model
        self._conversation = conversation
        self._replies = Console()
        self._notes = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._commands: dict[str, Callable[[str], str]] = {
            "/help": lambda _: _HELP,
            "/clear": self._clear,
            "/system": self._system,
            "/set": self._set,
            "/image": self._image,
            "/save": self._save,
            "/load": self._load,
            "/flush": self._flush,
            "/memory": self._memory,
            "/exit": self._exit,
        }

    def run(self) -> None:
        """Returns when the user leaves. An error of llmrun's is shown, and the chat goes on."""
        editor = LineEditor({name: DEFAULTABLE if name == "/set" else () for name in self._commands})
        self._note("/help lists the commands; Ctrl-D leaves.")
        while True:
            try:
                self._handle(editor.read())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._note("Ctrl-D leaves.")
            except Error as error:
                self._note(f"error: {error}", style="red")

    def _handle(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line, re.DOTALL):  # a path such as /etc/hosts is text
            name = command[1]
            if name not in self._commands:
                raise ArgumentError(
                    f"There is no command {name}.{did_you_mean(name, self._commands)} /help lists them."
                )
            result = self._commands[name](command[2] or "")
            self._note(result, style="")
        elif line:
            self._answer(line)

    def _answer(self, question: str) -> None:
        conversation = self._conversation
        messages, dropped = conversation.fit(self._model, question)
        if dropped:
            self._note(
                f"The conversation has outgrown the context of {self._model.context} tokens: dropping the oldest "
                f"{dropped} turn(s). /save still keeps them.",
                style="yellow",
            )
        stream = self._model.stream(messages, system=conversation.system, **conversation.settings)
        with _interrupt_cancels(stream), _no_echo():
            answer = answer_after_reasoning(stream, partial(self._notes.print, style="dim", end="", soft_wrap=True))
            show_markdown(self._replies, answer)
        reply = stream.reply()
        if reply.text or reply.finish_reason != "cancelled":
            conversation.add_turn(question, reply.text)
        self._note(_summary(reply) + "\n")

    def _note(self, text: str, style: str = "dim") -> None:
        self._notes.print(printable(text), style=style)

    def _clear(self, _: str) -> str:
        self._conversation.clear()
        return "The conversation is cleared."

    def _system(self, text: str) -> str:
        if text:
            self._conversation.system = None if text == "none" else text
        system = self._conversation.system
        return "No system prompt is set." if system is None else f"System prompt: {system}"

    def _set(self, text: str) -> str:
        if text:
            match = re.fullmatch(r"([^\s=]+)[\s=]+(.+)", text, re.DOTALL)
            if not match:
                raise ArgumentError("/set needs a name and a value, such as `/set temperature 0.2`.")
            self._conversation.set_from_text(match[1], match[2])
        changed = ", ".join(f"{name} = {json.dumps(value)}" for name, value in self._conversation.settings.items())
        note = changed or "All settings are at their defaults."
        if not text:
            note += f"\nNames: {', '.join(DEFAULTABLE)}"
        return note

    def _image(self, text: str) -> str:
        if text == "none":
            self._conversation.attached = []
        else:
            check_sees(self._model)
            self._conversation.attach(_path("/image", text, "photo.jpg"))
        return f"The next message will have {len(self._conversation.attached)} image(s)."

    def _save(self, text: str) -> str:
        path = _path("/save", text)
        self._conversation.save(path)
        return f"Saved {len(self._conversation.messages)} messages to {path}."

    def _load(self, text: str) -> str:
        path = _path("/load", text)
        self._conversation = Conversation.load(path)
        return f"Loaded {len(self._conversation.messages)} messages from {path}."

    def _flush(self, _: str) -> str:
        self._model.flush_cache()
        return "The cache is flushed, so the next reply reads the conversation again."

    def _memory(self, _: str) -> str:
        rows = [(name, *map(size, astuple(device))) for name, device in self._model.memory().items()]
        header = ("DEVICE", "WEIGHTS", "KV", "COMPUTE", "USED", "AVAILABLE")
        return "\n".join(table_lines(header, rows)) if rows else "The model is unloaded until the next message."

    def _exit(self, _: str) -> str:
        raise EOFError


@contextlib.contextmanager
def _interrupt_cancels(stream: Stream) -> Iterator[None]:
    """Makes Ctrl-C cancel the stream, so that the reply ends like any other and what was shown of it is kept."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def _no_echo() -> Iterator[None]:
    """Stops the terminal from echoing keys, which would move the cursor during a redraw. The next prompt gets them."""
    if sys.platform == "win32":  # Windows echoes only while a program reads
        yield
    else:
        import termios
        import tty

        before = termios.tcgetattr(sys.stdin)
        silent = list(before)
        silent[tty.LFLAG] &= ~termios.ECHO
        termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
        try:
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _path(command: str, text: str, example: str = "chat.json") -> Path:
    if not text:
        raise ArgumentError(f"{command} needs a file's name, such as `{command} {example}`.")
    path = Path(text.strip("\"'"))
    if sys.platform != "win32" and not os.path.lexists(path):  # a terminal escapes the name of a dropped file
        path = Path(re.sub(r"\\(.)", r"\1", str(path)))
    with contextlib.suppress(RuntimeError):  # there is no such user
        return path.expanduser()
    return path


def _summary(reply: Reply) -> str:
    """Returns the line of counts and speeds that follows a reply."""
    usage = reply.usage
    timings = reply.timings
    if reply.finish_reason == "cancelled":
        return f"Stopped after {usage.completion_tokens} tokens."
    parts = [
        f"{usage.completion_tokens} tokens at {timings.decode_tokens_per_s:.1f} tok/s",
        f"first after {timings.prefill_s:.2f} s, with {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens "
        "cached",
    ]
    if timings.draft_tokens:
        parts.append(f"{timings.draft_tokens_accepted} of {timings.draft_tokens} drafted tokens accepted")
    if reply.finish_reason == "length":
        parts.append("cut off by the length limit")
    return "; ".join(parts) + "."

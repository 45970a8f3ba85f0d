"""Runs the interactive chat: it reads a message or a slash command, and shows the reply."""

import contextlib
import copy
import re
import signal
import sys
from collections.abc import Iterator
from functools import partial

from rich.console import Console

from llmrun import ArgumentError, Error, Reply, Stream
from llmrun.chat.messages import Message
from llmrun.cli.interactive.conversation import question_of, split_question
from llmrun.cli.interactive.line_editor import LineEditor
from llmrun.cli.interactive.markdown import show_markdown
from llmrun.cli.interactive.reasoning_view import answer_after_reasoning
from llmrun.cli.interactive.session import ChatSession
from llmrun.cli.interactive.slash_commands import Command, SettingCommands
from llmrun.errors import did_you_mean
from llmrun.system.terminal import printable

_HELP = '''\
/retry            Answer your last message anew.
/edit [TEXT]      Change your last message, and send it again.
/undo             Take back your last message and its reply.
/clear            Start a new conversation. The system prompt and the settings stay.
/file FILE        Send a text file with the next message. `/file none` takes back all that is attached.
/image FILE       Send an image with the next message. `/image none` takes it back.
/model [NAME]     List the models, or go on with another.
/think [LEVEL]    Show the reasoning, or set it: on, off, default, or an effort such as low.
/system [TEXT]    Show the system prompt, or set it. `/system none` removes it.
/set [NAME VALUE] Show the settings, or change one, such as `/set temperature 0.2`. `default` resets it.
/save FILE        Write the conversation to a file.
/load FILE        Go on with a saved one.
/flush            Forget the cached prompts. The conversation stays.
/memory           Show what the model holds on each device.
/help, /?         Show this.
/bye, /exit       Leave, as Ctrl-D does. `llmrun chat --continue` comes back.

Tab completes commands and paths. Ctrl-C stops a reply.
For a new line, press Alt-Enter, end a line with \\, or put """ around the message.'''

_SHOWN_MESSAGES = 4  # of a chat that is continued


class Repl:
    """The read-reply loop of `llmrun chat`. It must run on the main thread, since it handles SIGINT.

    Replies go to standard output, and notes to standard error.
    """

    def __init__(self, session: ChatSession) -> None:
        self._session = session
        self._replies = Console()
        self._notes = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._commands = {
            "/retry": Command(self._retry),
            "/edit": Command(self._edit),
            **SettingCommands(session).by_name(),
            **dict.fromkeys(("/help", "/?"), Command(lambda _: _HELP)),
            **dict.fromkeys(("/bye", "/exit"), Command(self._exit)),
        }
        completers = {name: command.completer for name, command in self._commands.items()}
        self._editor = LineEditor(completers, keeps_history=not session.saver.is_off)

    def run(self) -> None:
        """Returns when the user leaves. An error of llmrun's is shown, and the chat goes on."""
        self._show_end()
        self._note("/help lists the commands; Ctrl-D leaves.")
        while True:
            try:
                self._handle(self._editor.read())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._note("Ctrl-D leaves.")
            except Error as error:
                self._note(f"error: {error}", style="red")

    def _handle(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+|/\?)(?:\s+(.*))?", line, re.DOTALL):  # a path such as /etc/hosts is text
            name = command[1]
            if name not in self._commands:
                raise ArgumentError(
                    f"There is no command {name}.{did_you_mean(name, self._commands)} /help lists them."
                )
            if result := self._commands[name].run(command[2] or ""):
                self._note(result, style="")
            self._session.save()
        elif line:
            self._session.conversation.ask(line)
            self._session.save()  # so that the question outlasts a terminal that is closed in mid-reply
            self._reply()
            self._session.save()

    def _reply(self) -> Reply:
        reply = self._session.reply(self._show)
        self._note(_summary(reply) + "\n")
        return reply

    def _show(self, stream: Stream) -> None:
        with _interrupt_cancels(stream), _no_echo():
            answer = answer_after_reasoning(stream, partial(self._notes.print, style="dim", end="", soft_wrap=True))
            show_markdown(self._replies, answer)

    def _show_end(self) -> None:
        """Shows the last messages of a chat that is continued."""
        conversation = self._session.conversation
        messages = [*conversation.messages, *filter(None, [conversation.unanswered])]
        if len(messages) > _SHOWN_MESSAGES:
            self._note(f"({len(messages) - _SHOWN_MESSAGES} earlier messages)")
        for message in messages[-_SHOWN_MESSAGES:]:
            attached, text = split_question(message)
            if message["role"] == "assistant":
                show_markdown(self._replies, [text])
                self._replies.print()
            else:
                self._note(f">>> {text}" + (f" [with {len(attached)} attached]" if attached else ""), style="")
        if conversation.unanswered:
            self._note("That got no reply. /retry asks again.")

    def _note(self, text: str, style: str = "dim") -> None:
        self._notes.print(printable(text), style=style, soft_wrap=True)

    def _retry(self, _: str) -> str:
        return self._ask_again(self._session.conversation.last_question)

    def _edit(self, text: str) -> str:
        conversation = self._session.conversation
        attached, typed = split_question(conversation.last_question)
        edited = text or self._editor.read(typed)
        if not edited:
            return "The message stays as it was."
        parts = [*attached, *conversation.attached]
        conversation.attached = []
        return self._ask_again(question_of(parts, edited))

    def _ask_again(self, question: Message) -> str:
        """Answers a question in place of the last one. The old reply stays unless the new one comes to its end."""
        session = self._session
        before = copy.copy(session.conversation)
        is_replaced = False
        session.conversation.undo()
        session.conversation.unanswered = question
        try:
            is_replaced = self._reply().finish_reason != "cancelled"
        finally:
            if not (is_replaced or before.unanswered):
                session.conversation = before
        return "The earlier reply stays." if session.conversation is before else ""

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

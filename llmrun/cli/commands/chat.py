"""Implements `llmrun chat`, which prints one reply or starts the interactive REPL."""

import contextlib
import os
import re
import stat
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.commands.running_server import Key, first_key
from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.output import say
from llmrun.cli.parameters import ModelName, value_flag
from llmrun.cli.sampling_flags import with_sampling_flags
from llmrun.config.template_options import TEMPLATE_OPTIONS
from llmrun.errors import ArgumentError, ModelError
from llmrun.system.terminal import printable

if TYPE_CHECKING:
    from llmrun import Stream
    from llmrun.cli.interactive.session import ChatSession

_STDIN_REMINDER_S = 3


@with_load_flags
@with_sampling_flags
def chat(
    keywords: dict[str, Any],
    settings: dict[str, Any],
    model: ModelName = None,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="The same as -p.", show_default=False)
    ] = None,
    prompt: Annotated[
        str | None,
        value_flag("-p", "--prompt", metavar="TEXT", help="Answer this and exit. Piped text is added to it."),
    ] = None,
    images: Annotated[
        list[str] | None, value_flag("--image", metavar="FILE", help="An image for the first message. Repeat for more.")
    ] = None,
    resumes: Annotated[bool, typer.Option("--continue", help="Go on with the last chat.")] = False,
    no_save: Annotated[bool, typer.Option("--no-save", help="Don't save this chat as it goes.")] = False,
    server: Annotated[
        str | None,
        value_flag("--server", metavar="URL|none", help="By default your running server, if that has the model."),
    ] = None,
    api_key: Key = None,
) -> None:
    """Talk to a model. With a prompt or a pipe, print one plain reply."""
    from llmrun.cli.interactive.conversation import Conversation
    from llmrun.cli.interactive.model_source import ModelSource, check_sees, load
    from llmrun.cli.interactive.saved_chats import AutoSaver
    from llmrun.cli.interactive.session import ChatSession

    saver = AutoSaver(is_off=no_save)
    conversation = saver.resume_last() if resumes else Conversation()
    conversation.server = server or conversation.server
    source = ModelSource(keywords, conversation.server, first_key(api_key))
    if words and prompt is not None:
        raise ArgumentError(f"There are two prompts: that of -p, and {' '.join(words)!r}. Give one.")
    if words:
        prompt = " ".join(words)
    elif model and prompt is None and _may_be_prompt(model, resumes) and not source.is_model(model):
        prompt = model
        model = None
    conversation.model = conversation.model if model is None else model
    if keywords["system"] is not None:
        conversation.system = keywords["system"]
    for name, value in settings.items():
        conversation.set(name, value)
    for name in TEMPLATE_OPTIONS:
        if keywords[name] is not None:
            conversation.set_template_option(name, keywords[name])
    for path in images or ():
        conversation.attach(path)
    is_interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    question = "" if is_interactive else _question(prompt)

    try:
        session = ChatSession(source, conversation, saver, resumes)
    except ModelError as error:
        if is_interactive and str(error).startswith("There is no model"):
            raise ModelError(f"{error} If that was a prompt, give it with -p.") from None
        raise
    with contextlib.closing(session):
        if images:
            check_sees(session.model)
        load(session.model)
        if is_interactive:
            from llmrun.cli.interactive.repl import Repl

            Repl(session).run()
            return
        _reply_once(session, question)
        if resumes:
            saver.save(conversation)
        else:
            saver.save_one_reply(conversation)


def _may_be_prompt(argument: str, resumes: bool) -> bool:
    """Says whether a lone argument looks like no model's name or path, even a mistyped one.

    A chat that is continued has its model already, so there even a plain word is a prompt.
    """
    if argument.endswith(".gguf") or re.fullmatch(r"\S*[/\\]\S*|[\w.-]+:[\w.-]+", argument):
        return False
    is_path_with_spaces = re.match(r"[~.]*/|[A-Za-z]:\\", argument)
    return resumes or not (is_path_with_spaces or re.fullmatch(r"[\w.+@-]*", argument, re.ASCII))


def _reply_once(session: "ChatSession", question: str) -> None:
    session.conversation.ask(question)
    reply = session.reply(_print_plainly)
    if reply.finish_reason == "length" and reply.usage.total_tokens >= (context := session.model.context):
        say(f"The reply was cut off: with the prompt, it fills the context of {context} tokens (-c).")


def _print_plainly(stream: "Stream") -> None:
    from llmrun.cli.interactive.reasoning_view import answer_after_reasoning

    on_terminal = sys.stdout.isatty()
    for text in answer_after_reasoning(stream, lambda text: print(text, end="", file=sys.stderr, flush=True)):
        print(printable(text) if on_terminal else text, end="", flush=True)
    print()


def _question(prompt: str | None) -> str:
    """Returns the given prompt followed by any piped text. Raises ArgumentError if both are empty."""
    parts = [prompt or ""]
    if sys.stdin is not None and (prompt is None or _is_redirected()):
        parts.append(_read_piped())
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise ArgumentError(
            "There is no prompt. Give one after the model or with -p, pipe one in, or run this in a terminal."
        )
    return question


def _is_redirected() -> bool:
    """Returns whether standard input is a pipe or a file. A terminal or a socket might never end."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _read_piped() -> str:
    """Returns all of standard input, which may be in UTF-8, UTF-16 or UTF-32."""
    import threading

    from llmrun.cli.interactive.typed_files import decoded

    reminder = threading.Timer(
        _STDIN_REMINDER_S, say, ["Waiting for standard input to end. If it has nothing to add, use </dev/null."]
    )
    reminder.daemon = True
    reminder.start()
    data = sys.stdin.buffer.read()
    reminder.cancel()
    return decoded("Standard input", data)

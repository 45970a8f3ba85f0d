"""Implements `llmrun chat`, which prints one reply or starts the interactive REPL."""

import io
import os
import stat
import sys
from typing import Annotated, Any

from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.output import say
from llmrun.cli.parameters import ModelName, value_flag
from llmrun.errors import ArgumentError
from llmrun.system.terminal import printable

_STDIN_REMINDER_S = 3


@with_load_flags
def chat(
    keywords: dict[str, Any],
    model: ModelName = None,
    prompt: Annotated[
        str | None,
        value_flag("-p", "--prompt", metavar="TEXT", help="Answer this and exit. Piped text is added to it."),
    ] = None,
    images: Annotated[
        list[str] | None, value_flag("--image", metavar="FILE", help="An image for the first message. Repeat for more.")
    ] = None,
    temperature: Annotated[
        float | None, value_flag("--temperature", "--temp", help="0 takes the likeliest token.")
    ] = None,
    max_tokens: Annotated[int | None, value_flag("-n", "--max-tokens", help="The longest reply.")] = None,
    seed: Annotated[int | None, value_flag("--seed", help="Makes replies repeatable.")] = None,
    assignments: Annotated[
        list[str] | None, value_flag("--set", metavar="NAME=VALUE", help="Any sampling setting, such as top_k=20.")
    ] = None,
) -> None:
    """Talk to a model. With -p or a pipe, print one plain reply."""
    from llmrun.cli.interactive.conversation import Conversation, check_sees
    from llmrun.cli.interactive.reasoning_view import answer_after_reasoning
    from llmrun.runtime.api import unloaded
    from llmrun.store.library import Library

    preset = Library(keywords["presets"], keywords["models_dir"]).preset_named(model)
    from_preset = preset.load if preset else {}
    conversation = Conversation(from_preset.get("system") if keywords["system"] is None else keywords["system"])
    keywords = keywords | {"system": ""}  # the conversation holds it instead, where /system can change or remove it
    for assignment in assignments or ():
        name, _, text = assignment.partition("=")
        conversation.set_from_text(name, text)
    for name, value in (("temperature", temperature), ("max_tokens", max_tokens), ("seed", seed)):
        if value is not None:
            conversation.set(name, value)
    for path in images or ():
        conversation.attach(path)
    interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    question = "" if interactive else _question(prompt)

    if keywords.get("parallel") is None and "parallel" not in from_preset:
        keywords = keywords | {"parallel": 1}  # a chat sends one request at a time
    with unloaded(model, **keywords) as loaded:
        if images:
            check_sees(loaded)
        say(f"Loading {loaded.name}...")
        say(f"{loaded.load()}.")
        if interactive:
            from llmrun.cli.interactive.repl import Repl

            Repl(loaded, conversation).run()
            return
        stream = loaded.stream([conversation.message_of(question)], system=conversation.system, **conversation.settings)
        on_terminal = sys.stdout.isatty()
        for text in answer_after_reasoning(stream, lambda text: print(text, end="", file=sys.stderr, flush=True)):
            print(printable(text) if on_terminal else text, end="", flush=True)
        print()
        if stream.reply().finish_reason == "length" and stream.reply().usage.total_tokens >= loaded.context:
            say(f"The reply was cut off: with the prompt, it fills the context of {loaded.context} tokens (-c).")


def _question(prompt: str | None) -> str:
    """Returns the prompt of `-p` followed by any piped text. Raises ArgumentError if both are empty."""
    parts = [prompt or ""]
    if sys.stdin is not None and (prompt is None or _is_redirected()):
        parts.append(_read_piped())
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise ArgumentError("There is no prompt. Give one with -p, pipe one in, or run this in a terminal.")
    return question


def _is_redirected() -> bool:
    """Returns whether standard input is a pipe or a file. A terminal or a socket might never end."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _read_piped() -> str:
    """Returns all of standard input, which may be in UTF-8, UTF-16 or UTF-32."""
    import json
    import threading

    reminder = threading.Timer(
        _STDIN_REMINDER_S, say, ["Waiting for standard input to end. If it has nothing to add, use </dev/null."]
    )
    reminder.daemon = True
    reminder.start()
    data = sys.stdin.buffer.read()
    reminder.cancel()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().rstrip("\n")
    except UnicodeError as error:
        raise ArgumentError(f"Standard input is not UTF-8 text ({error}). Convert it, with iconv for one.") from None

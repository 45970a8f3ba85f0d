"""Implements the slash commands that change a chat's settings, attachments and model. None of them sends a message."""

import json
import mimetypes
import re
from collections.abc import Callable
from dataclasses import astuple
from typing import NamedTuple

from prompt_toolkit.completion import Completer, PathCompleter, WordCompleter

from llmrun import ArgumentError
from llmrun.cli.interactive.conversation import Conversation
from llmrun.cli.interactive.model_source import check_sees
from llmrun.cli.interactive.session import ChatSession
from llmrun.cli.interactive.typed_files import text_in, typed_path
from llmrun.cli.output import table_lines
from llmrun.config.sampling_params import DEFAULTABLE
from llmrun.config.template_options import EFFORTS
from llmrun.config.units import size


class Command(NamedTuple):
    """Is one slash command. `run` takes the text after its name, and returns the note to show."""

    run: Callable[[str], str]
    completer: Completer | None = None


class SettingCommands:
    """Acts on a session, whose conversation and model it may replace."""

    def __init__(self, session: ChatSession) -> None:
        self._session = session

    def by_name(self) -> dict[str, Command]:
        paths = PathCompleter(expanduser=True)
        return {
            "/undo": Command(self._undo),
            "/clear": Command(self._clear),
            "/file": Command(self._file, paths),
            "/image": Command(self._image, paths),
            "/model": Command(self._model, WordCompleter(self._session.source.names, sentence=True)),
            "/think": Command(self._think, WordCompleter(["on", "off", *EFFORTS, "default"], sentence=True)),
            "/system": Command(self._system),
            "/set": Command(self._set, WordCompleter(DEFAULTABLE, sentence=True)),
            "/save": Command(self._save, paths),
            "/load": Command(self._load, paths),
            "/flush": Command(self._flush),
            "/memory": Command(self._memory),
        }

    @property
    def _conversation(self) -> Conversation:
        return self._session.conversation

    def _undo(self, _: str) -> str:
        self._conversation.undo()
        return f"Your last message and its reply are taken back. {len(self._conversation.messages)} messages are left."

    def _clear(self, _: str) -> str:
        self._conversation.clear()
        self._session.saver.start_new()
        return "The conversation is cleared."

    def _file(self, text: str) -> str:
        if text == "none":
            self._conversation.attached = []
            return "The next message will have no file."
        path = typed_path("/file", text, "notes.txt")
        kind = mimetypes.guess_type(path.name)[0] or ""
        if kind.startswith("image/") and not kind.endswith("+xml"):
            return self._image(text)
        content = text_in(path)
        self._conversation.attach_text(path.name, content)
        return f"The next message will have {path.name}, of {len(content):,} characters."

    def _image(self, text: str) -> str:
        conversation = self._conversation
        if text == "none":
            conversation.attached = [part for part in conversation.attached if "text" in part]
        else:
            check_sees(self._session.model)
            conversation.attach(typed_path("/image", text, "photo.jpg"))
        return f"The next message will have {sum('text' not in part for part in conversation.attached)} image(s)."

    def _model(self, text: str) -> str:
        session = self._session
        if not text:
            return f"The model is {session.model.name}. There are: {', '.join(session.source.names()) or 'no others'}."
        session.switch_model(text.strip("\"'"))
        return f"The conversation goes on with {session.model.name}."

    def _think(self, text: str) -> str:
        model = self._session.model
        if "thinking" not in model.info().capabilities:
            raise ArgumentError(f"{model.name}'s chat template has no reasoning. /model takes another model.")
        if text:
            self._conversation.set_template_option("reasoning", None if text == "default" else text)
        reasoning = self._conversation.template_options.get("reasoning")
        words = {None: "as the model's default says", True: "on", False: "off"}.get(reasoning, reasoning)
        choices = "" if text else f" /think takes on, off, default, or an effort: {', '.join(EFFORTS)}."
        return f"Reasoning is {words}.{choices}"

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

    def _save(self, text: str) -> str:
        path = typed_path("/save", text, "chat.json")
        self._conversation.save(path)
        return f"Saved {len(self._conversation.messages)} messages to {path}."

    def _load(self, text: str) -> str:
        path = typed_path("/load", text, "chat.json")
        loaded = Conversation.load(path)
        # A file from someone else must not choose where --continue later sends the chat.
        loaded.model = self._conversation.model
        loaded.server = self._conversation.server
        self._session.conversation = loaded
        self._session.saver.start_new()
        return f"Loaded {len(loaded.messages)} messages from {path}."

    def _flush(self, _: str) -> str:
        self._session.model.flush_cache()
        return "The cache is flushed, so the next reply reads the conversation again."

    def _memory(self, _: str) -> str:
        rows = [(name, *map(size, astuple(device))) for name, device in self._session.model.memory().items()]
        header = ("DEVICE", "WEIGHTS", "KV", "COMPUTE", "USED", "AVAILABLE")
        return "\n".join(table_lines(header, rows)) if rows else "The model is unloaded until the next message."

"""A model's chat template, run in jinja's sandbox: it is a program that came with a download."""

import copy
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llmrun.chat import sandbox
from llmrun.chat.messages import Message
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.config import checks
from llmrun.errors import ArgumentError, RunawayError, TemplateError

_REPLACE_IT = "Give a working one with --chat-template-file (chat_template_file= in Python)."
# Some real templates look through all messages for each one, and take 5 seconds for a thousand.
_RENDER_S, _PARTS_IN_A_SECOND, _LONGEST_S = 1.0, 200, 60.0


class ChatTemplate:
    def __init__(
        self, source: object, special_tokens: Mapping[str, str], origin: str = "The model's chat template"
    ) -> None:
        """A missing or broken source fails only when it is rendered, since plain completion needs none."""
        self.source = source if isinstance(source, str) else ""
        self._special_tokens, self._origin = special_tokens, origin
        self.fault: str | None = None  # that every rendering would meet

    @classmethod
    def from_file(cls, path: Path, special_tokens: Mapping[str, str]) -> "ChatTemplate":
        try:
            data = path.read_bytes()
            source = data.decode(json.detect_encoding(data))  # UTF-8, or the UTF-16 that Windows' tools write
        except (OSError, UnicodeError) as error:
            raise ArgumentError(f"The chat template {path} can't be read: {error}. Save it as UTF-8.") from None
        return cls(source, special_tokens, f"The chat template {path}")

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: object) -> str:
        if self.fault:
            raise RunawayError(self.fault)
        seconds = min(_LONGEST_S, _RENDER_S + ((len(messages) + len(tools)) / _PARTS_IN_A_SECOND) ** 2)
        given = {"messages": messages, **({"tools": [each.for_template() for each in tools]} if tools else {})}
        variables = {"add_generation_prompt": True, **self._special_tokens, **variables}
        try:
            # A copy, because some templates change the lists that they are given.
            text = sandbox.render(self._compiled, copy.deepcopy(given) | variables, seconds)
        except RunawayError as error:
            raise RunawayError(f"{self._origin} was stopped: {error}. {_REPLACE_IT}") from None
        except TemplateError:
            raise
        except Exception as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TemplateError(f"{self._origin} is broken{line}: {error}. {_REPLACE_IT}") from None
        return checks.text("The rendered prompt", text)

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        if not self.source.strip():
            raise TemplateError(f"{self._origin} is missing or empty, so it can only complete text. {_REPLACE_IT}")
        environment = sandbox.Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_reject, strftime_now=_strftime_now)
        return environment.bounded(self.source)


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _reject(reason: object) -> NoReturn:
    raise TemplateError(f"The chat template rejects this conversation: {reason}")


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)

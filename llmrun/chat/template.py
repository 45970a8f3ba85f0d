"""Renders a model's chat template. It runs in a sandbox, since it is a program that came with a download."""

import copy
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llmrun.chat import sandbox
from llmrun.chat.messages import Message
from llmrun.chat.template_quirks import Adaptation, find_adaptations
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.config import checks
from llmrun.errors import ArgumentError, RunawayError, TemplateError

_REPLACE_IT = "Give a working one with --chat-template-file (chat_template_file= in Python)."
# Some real templates look through all messages for each one, and take 5 seconds for a thousand.
# So the time allowed grows with the square of the number of messages and tools.
_BASE_RENDER_S = 1.0
_ITEMS_FOR_ONE_MORE_S = 200
_MAX_RENDER_S = 60.0


class ChatTemplate:
    """Holds one jinja template, which is compiled on first use. Several threads may render it at once."""

    def __init__(
        self, source: object, special_tokens: Mapping[str, str], origin: str = "The model's chat template"
    ) -> None:
        """Keeps the source unchecked.

        A missing or broken one fails only in `render`, since plain completion needs none.
        """
        self.source = source if isinstance(source, str) else ""
        self._special_tokens = special_tokens
        self._origin = origin  # how errors name it
        self.fault: str | None = None  # once this is set, every rendering fails with it at once

    @classmethod
    def from_file(cls, path: Path, special_tokens: Mapping[str, str]) -> "ChatTemplate":
        try:
            data = path.read_bytes()
            source = data.decode(json.detect_encoding(data))  # UTF-8, or the UTF-16 that Windows' tools write
        except (OSError, UnicodeError) as error:
            raise ArgumentError(f"The chat template {path} can't be read: {error}. Save it as UTF-8.") from None
        return cls(source, special_tokens, f"The chat template {path}")

    def render(self, /, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: object) -> str:
        """Returns the prompt. Raises TemplateError if the template is broken or rejects the conversation.

        RunawayError is the kind for a template that exceeds the sandbox's limits, and another form of the conversation
        must not be tried then.
        """
        if self.fault:
            raise RunawayError(self.fault)
        return self._render(messages, self._adaptations, tools, variables)

    def try_out(self, reply: Message | None = None, /, **variables: object) -> str:
        """Renders a greeting with the assistant's reply, or else with the generation prompt. Returns "" if it fails."""
        messages = [{"role": "user", "content": "Hi"}, *([{"role": "assistant", **reply}] if reply else [])]
        try:
            return self.render(messages, (), **{"add_generation_prompt": not reply} | variables)
        except RunawayError:
            raise
        except TemplateError:
            return ""

    def _render(
        self,
        messages: Sequence[Message],
        adaptations: Sequence[Adaptation],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, object] | None = None,
    ) -> str:
        items = len(messages) + len(tools)
        limit_s = min(_MAX_RENDER_S, _BASE_RENDER_S + (items / _ITEMS_FOR_ONE_MORE_S) ** 2)
        try:
            # Copies, because adaptations and some templates change what they are given.
            given: dict[str, Any] = copy.deepcopy(self._usual_variables(tools) | dict(variables or {}))
            given["messages"] = [copy.deepcopy(each) for each in messages]
            for adapt in adaptations:
                adapt(given["messages"], given)
            text = sandbox.render(self._compiled, given, limit_s)
        except RunawayError as error:
            raise RunawayError(f"{self._origin} was stopped: {error}. {_REPLACE_IT}") from error
        except TemplateError:
            raise
        except Exception as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TemplateError(f"{self._origin} is broken{line}: {error}. {_REPLACE_IT}") from error
        return checks.text("The rendered prompt", text)

    def _usual_variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """Returns what a template gets unless a keyword says otherwise. The dates are in llama-server's formats."""
        variables: dict[str, Any] = {
            "add_generation_prompt": True,
            "date_string": _strftime_now("%d %b %Y"),
            "datetime": _strftime_now("%b %d %Y"),
            **self._special_tokens,
        }
        listed = [each.for_template() for each in tools]
        if listed:
            variables["tools"] = listed
        if self._takes_tools_as_text:
            variables["functions"] = _to_json([each["function"] for each in listed], indent=4) if listed else ""
        return variables

    @functools.cached_property
    def _takes_tools_as_text(self) -> bool:
        """FireFunction's template knows no `tools`, and joins `functions` to its system prompt."""
        return "+ functions" in self.source and not re.search(r"\btools\b", self.source)

    @functools.cached_property
    def _adaptations(self) -> tuple[Adaptation, ...]:
        return find_adaptations(self.source, self._render)

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        if not self.source.strip():
            raise TemplateError(f"{self._origin} is missing or empty, so it can only complete text. {_REPLACE_IT}")
        environment = sandbox.Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.filters["safe"] = _unchanged
        environment.globals.update(raise_exception=_reject, strftime_now=_strftime_now)
        return environment.compile_with_limits(self.source)


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces jinja's own `tojson`, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _unchanged(value: object) -> object:
    """Replaces jinja's own `safe`, whose result escapes the HTML in any text that is added to it."""
    return value


def _reject(reason: object) -> NoReturn:
    raise TemplateError(f"The chat template rejects this conversation: {reason}")


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)

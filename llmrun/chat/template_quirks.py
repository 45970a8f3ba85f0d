"""Adapts messages to a template that wants another form of them than OpenAI's, which it finds out by trial."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from llmrun.chat.messages import Message
from llmrun.errors import RunawayError, TemplateError

# An adaptation changes a copy of the messages in place. It also gets the template's other variables.
Adaptation = Callable[[list[Message], Mapping[str, Any]], None]

_SHORT_ID_LENGTH = 9
_KIMI_SIGNATURE = "<|tool_call_argument_begin|>"
_STEPFUN_SIGNATURE = "You have access to the following functions in JSONSchema format"
_CHANNEL_HEADER = re.compile(r"<\|channel\|>(analysis|final)<\|message\|>")
_TEXT_KEYS = ("content", "reasoning_content", "thinking")
_LANGUAGE_KEYS = ("source_lang_code", "target_lang_code")
_DEFAULT_LANGUAGE = "en-GB"  # as in llama-server


def find_adaptations(
    source: str, render: Callable[[Sequence[Message], Sequence[Adaptation]], str]
) -> tuple[Adaptation, ...]:
    """Returns the fewest adaptations with which the template prints each kind of message. Most need none."""
    found: tuple[Adaptation, ...] = (_trimmed,) if _STEPFUN_SIGNATURE in source else ()
    for trial in (*_TRIALS, _KIMI_TRIAL) if _KIMI_SIGNATURE in source else _TRIALS:
        for remedy in ((), *trial.remedies):
            try:
                printed = render(trial.messages, (*found, *remedy))
            except RunawayError:
                raise
            except TemplateError:
                continue
            if trial.is_right(printed):
                found += remedy
                break
    return found


def _trimmed(messages: list[Message], _: object) -> None:
    """For StepFun's models, whose reasoning goes in circles after a line break too many. llama-server trims too."""
    _change_texts(messages, str.strip)


def _without_channel_headers(messages: list[Message], _: object) -> None:
    """For gpt-oss, whose template would refuse the rest of a conversation once a reply has had one in its text."""
    _change_texts([each for each in messages if each["role"] == "assistant"], partial(_CHANNEL_HEADER.sub, " "))


def _change_texts(messages: list[Message], change: Callable[[str], str]) -> None:
    for message in messages:
        message.update({key: change(message[key]) for key in _TEXT_KEYS if isinstance(message.get(key), str)})


def _content_as_parts(role: str, messages: list[Message], variables: Mapping[str, Any]) -> None:
    """For templates of models that also see images. TranslateGemma's reads its two languages from the part."""
    languages = {key: variables.get(key, _DEFAULT_LANGUAGE) for key in _LANGUAGE_KEYS}
    for message in messages:
        if message["role"] == role:
            message["content"] = [{"type": "text", "text": message["content"], **languages}]


def _reasoning_as_part(messages: list[Message], _: object) -> None:
    """For Mistral's reasoning models."""
    for message in messages:
        if thought := message.get("reasoning_content"):
            parts = message["content"]
            if isinstance(parts, str):
                parts = [{"type": "text", "text": parts}]
            message["content"] = [{"type": "thinking", "thinking": thought}, *parts]


def _reasoning_in_every_reply(messages: list[Message], _: object) -> None:
    """For K2 Horizon."""
    for message in messages:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def _arguments_as_text(messages: list[Message], _: object) -> None:
    """For templates from before transformers parsed them, such as Functionary's."""
    for call in _calls(messages):
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _short_ids(messages: list[Message], _: object) -> None:
    """For Mistral's templates, which insist on nine letters and digits."""

    def shortened(id: str) -> str:
        is_short = len(id) == _SHORT_ID_LENGTH and id.isalnum()
        return id if is_short else hashlib.sha256(id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    _rename_calls(messages, lambda call, _: shortened(call["id"]))


def _ids_counted_in_conversation(messages: list[Message], _: object) -> None:
    """For Kimi K2, which writes a tool's name only as part of the id, and copies the form of the ids that it sees."""
    numbers = itertools.count()
    _rename_calls(messages, lambda call, _: f"functions.{call['function']['name']}:{next(numbers)}")


def _ids_counted_in_message(messages: list[Message], _: object) -> None:
    """For Kimi K2's first template, which numbers the calls itself, but not their results."""
    _rename_calls(messages, lambda call, position: f"functions.{call['function']['name']}:{position}")


def _rename_calls(messages: list[Message], new_id: Callable[[Message, int], str]) -> None:
    """Gives each call, and its result, the id that follows from the call and its position in its message."""
    new_ids: dict[str, str] = {}
    for message in messages:
        for position, call in enumerate(message.get("tool_calls", ())):
            old_id = call["id"]
            call["id"] = new_ids[old_id] = new_id(call, position)
        if message.get("tool_call_id") in new_ids:
            message["tool_call_id"] = new_ids[message["tool_call_id"]]


def _calls(messages: list[Message]) -> list[Message]:
    return [call for message in messages for call in message.get("tool_calls", ())]


class _Trial(NamedTuple):
    """Holds a conversation, and the sets of adaptations to try in turn if the template doesn't print it rightly."""

    messages: Sequence[Message]
    is_right: Callable[[str], bool]
    remedies: Sequence[tuple[Adaptation, ...]]


# Sentinels. A list of parts that was printed whole would have the line break escaped.
_TEXT = "zq\nText"
_KEY = "zqKey"

_QUESTION = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}


def _round(id: str, name: str = "zqTool") -> list[Message]:
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": {_KEY: 1}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done", "tool_call_id": id, "name": name},
    ]


def _has_text(printed: str) -> bool:
    return _TEXT in printed


def _has_arguments(printed: str) -> bool:
    return _KEY in printed


def _pairs_kimi_ids(printed: str) -> bool:
    return any(printed.count(f"functions.zqSecond:{number}") == 2 for number in (0, 1))


_TRIALS = (
    _Trial([_QUESTION | {"content": _TEXT}], _has_text, [(partial(_content_as_parts, "user"),)]),
    _Trial([{"role": "system", "content": _TEXT}, _QUESTION], _has_text, [(partial(_content_as_parts, "system"),)]),
    _Trial(
        [_QUESTION, _REPLY | {"content": _TEXT}],
        _has_text,
        [(partial(_content_as_parts, "assistant"),), (_reasoning_in_every_reply,)],
    ),
    _Trial([_QUESTION, _REPLY | {"reasoning_content": _TEXT, "thinking": _TEXT}], _has_text, [(_reasoning_as_part,)]),
    _Trial(
        [_QUESTION, _REPLY | {"content": f"<|channel|>final<|message|>{_TEXT}"}],
        _has_text,
        [(_without_channel_headers,)],
    ),
    _Trial([_QUESTION, *_round("call_with_a_long_id")], _has_arguments, [(_short_ids,), (_arguments_as_text,)]),
)
_KIMI_TRIAL = _Trial(
    [_QUESTION, *_round("call_1"), *_round("call_2", "zqSecond")],
    _pairs_kimi_ids,
    [(_ids_counted_in_conversation,), (_ids_counted_in_message,)],
)

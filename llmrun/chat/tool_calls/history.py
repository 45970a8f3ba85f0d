"""Checks the tool calls that a conversation already holds, and pairs each tool result with its call."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from llmrun.chat.schemas import plain_json
from llmrun.config import checks
from llmrun.errors import ArgumentError

_Json = dict[str, Any]

MAX_CALLS = 512  # in one message

# A result belongs to a call by its id, or else by its name, or else in order.
_MATCHES: tuple[Callable[[_Json, _Json], bool], ...] = (
    lambda result, call: result.get("tool_call_id") == call["id"],
    lambda result, call: result.get("name") == call["function"]["name"],
    lambda result, call: True,
)


def checked_call(name: str, call: object) -> _Json:
    """Returns a copy of a call in OpenAI's form, with its arguments parsed. `name` is for errors."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise ArgumentError(f"{name} must have a function with a name and arguments, but is {checks.brief(call)}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # a call that was cut off must not end the conversation
            arguments = {"unfinished_arguments": arguments}
    if not isinstance(arguments, Mapping):
        raise ArgumentError(f"{name}.function.arguments must be a JSON object, not {checks.brief(arguments)}.")
    checked = {
        "name": checks.text(f"{name}.function.name", function.get("name")),
        "arguments": plain_json(f"{name}.function.arguments", arguments),
    }
    return {"id": checks.text(f"{name}.id", call.get("id") or ""), "type": "function", "function": checked}


def with_results_paired(messages: Sequence[_Json]) -> list[_Json]:
    """Returns the messages with each tool result given its call's id and name, and in the order of the calls.

    Many templates print no ids, so that only the order pairs them. A call gets an id if it has none of its own.
    """
    paired: list[_Json] = []
    unanswered: list[_Json] = []
    for are_results, run in itertools.groupby(_with_split_calls_joined(messages), lambda each: each["role"] == "tool"):
        if are_results:
            results, unanswered = _in_order_of_calls(list(run), unanswered)
            paired += results
            continue
        for message in run:
            if "tool_calls" in message:
                unanswered = _with_distinct_ids(message["tool_calls"], len(paired))
                message = message | {"tool_calls": unanswered}
            paired.append(message)
    return paired


def _with_split_calls_joined(messages: Sequence[_Json]) -> Iterator[_Json]:
    """Yields the messages, with those of the assistant joined whose calls the same run of results answers.

    Some clients give each parallel call a message of its own, and templates look for a result's call only in the last.
    """
    runs = [list(run) for _, run in itertools.groupby(messages, lambda each: each["role"])]
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        first = _first_answered(run, [each for each in following if each["role"] == "tool"])
        yield from run[:first]
        yield _joined(run[first:])


def _first_answered(messages: Sequence[_Json], results: Sequence[_Json]) -> int:
    """Returns the latest index from which the messages have the calls for these results, by their ids and number."""
    ids = {each["tool_call_id"] for each in results if "tool_call_id" in each}
    first = len(messages) - 1
    later_calls = 0
    for index in reversed(range(len(messages))):
        calls = messages[index].get("tool_calls", ())
        own_ids = {call["id"] for call in calls}
        if calls and (later_calls < len(results) or ids & own_ids):
            first = index
        later_calls += len(calls)
        ids -= own_ids
    return first


def _joined(messages: Sequence[_Json]) -> _Json:
    if len(messages) == 1:
        return messages[0]
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    if len(calls) > MAX_CALLS:
        raise ArgumentError(f"The assistant makes {len(calls):,} tool calls at once. Give {MAX_CALLS} at most.")
    joined = messages[0] | {"tool_calls": calls}
    for key in ("reasoning_content", "content"):
        if texts := [each[key] for each in messages if each.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined


def _with_distinct_ids(calls: Sequence[_Json], message_index: int) -> list[_Json]:
    by_id: dict[str, _Json] = {}
    for position, call in enumerate(calls):
        id = call["id"]
        while not id or id in by_id:
            id = f"{id or 'call'}_{message_index}_{position}"
        by_id[id] = call | {"id": id}
    return list(by_id.values())


def _in_order_of_calls(results: list[_Json], calls: Sequence[_Json]) -> tuple[list[_Json], list[_Json]]:
    """Returns the results in the order of their calls, and the calls that are still unanswered.

    A result whose call has been trimmed from the history becomes a user's message, after the others.
    """
    by_position: dict[int, _Json] = {}
    for is_match in _MATCHES:
        for position, call in enumerate(calls):
            matches = (at for at, result in enumerate(results) if is_match(result, call))
            if position not in by_position and (at := next(matches, None)) is not None:
                by_position[position] = results.pop(at) | {"tool_call_id": call["id"], "name": call["function"]["name"]}
    ordered = [by_position[position] for position in sorted(by_position)]
    orphans = [{"role": "user", "content": f"A tool returned:\n{each['content']}"} for each in results]
    return ordered + orphans, [call for position, call in enumerate(calls) if position not in by_position]

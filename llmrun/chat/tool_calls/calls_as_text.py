"""Writes tools and calls into the messages' text, for a template that can't list the one or print the other."""

import json
from collections.abc import Mapping, Sequence

from llmrun.chat.messages import Message
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.printed_format import PrintedFormat

# For a model with no format of its own. It is the commonest, which even such models have often met.
PROMPTED = PrintedFormat(
    lead='<tool_call>\n{"name": "',
    head='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    tail="}\n</tool_call>",
)
EXAMPLE = {"id": "example01", "type": "function", "function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}


def with_tools_described(messages: Sequence[Message], tools: Sequence[Tool], example: str) -> list[Message]:
    """Returns the messages with the tools, and an example of a call, added to the system message."""
    listed = "\n".join(json.dumps(each.for_template()["function"], ensure_ascii=False) for each in tools)
    text = (
        f"You have these tools:\n<tools>\n{listed}\n</tools>\n\nTo use one, write this and wait for its result:\n"
        f"{example}\n\nIf no tool helps, or you have its result, answer in your own words."
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with each run of results as one user message."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":
                text = f"{result.pop()['content']}\n{text}"
            result.append({"role": "user", "content": text})
        else:
            result.append(message)
        previous_role = message["role"]
    return result


def with_calls_as_text(message: Message, format: PrintedFormat) -> Message:
    """Returns the message with its calls after its text."""
    if "tool_calls" not in message:
        return message
    texts = filter(None, (message["content"], calls_as_text(message["tool_calls"], format)))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(texts)}


def calls_as_text(calls: Sequence[Message], format: PrintedFormat) -> str:
    """Returns calls in a format whose arguments are JSON, or are written as in Python."""

    def arguments(given: Mapping[str, object]) -> str:
        if not format.pairs:
            return json.dumps(given, ensure_ascii=False)
        return format.pairs.next.join(f"{key}={json.dumps(each, ensure_ascii=False)}" for key, each in given.items())

    functions = (each["function"] for each in calls)
    written = (f"{each['name']}{format.head}{arguments(each['arguments'])}{format.close}" for each in functions)
    return format.lead + (format.separator or "").join(written) + format.tail

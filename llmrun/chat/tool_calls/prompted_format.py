"""Gives tool calling to a model whose template has none, by describing the tools and the format in the prompt."""

import json
from collections.abc import Sequence

from llmrun.chat.messages import Message
from llmrun.chat.tool_calls.call_format import CallFormat
from llmrun.chat.tool_calls.definitions import Tool

# The commonest format, which even models without a template for tools have often met.
PROMPTED = CallFormat(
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


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with calls as text in the PROMPTED format, and each run of results as one user message."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":
                text = f"{result.pop()['content']}\n{text}"
            result.append({"role": "user", "content": text})
        else:
            texts = filter(None, [message["content"], *map(call_as_text, message.get("tool_calls", ()))])
            without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append(without_calls | {"content": "\n".join(texts)})
        previous_role = message["role"]
    return result


def call_as_text(call: Message) -> str:
    """Returns one call in the PROMPTED format."""
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"

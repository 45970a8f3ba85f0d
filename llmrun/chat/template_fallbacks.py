"""Rewrites a conversation for a template that lacks something: tools, several calls at once, or a system role."""

import json
from collections.abc import Iterator, Sequence

from llmrun.chat.messages import Message
from llmrun.chat.tool_calls.call_format import CallFormat
from llmrun.chat.tool_calls.definitions import Tool

# The commonest format, which even models without a template for tools have often met.
PROMPTED = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
EXAMPLE = {"id": "example01", "type": "function", "function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}


def with_tools_described(messages: Sequence[Message], tools: Sequence[Tool], example: str) -> list[Message]:
    listed = "\n".join(json.dumps(each.for_template()["function"], ensure_ascii=False) for each in tools)
    text = (
        f"You have these tools:\n<tools>\n{listed}\n</tools>\n\nTo use one, write this and wait for its result:\n"
        f"{example}\n\nIf no tool helps, or you have its result, answer in your own words."
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = f"{result.pop()['content']}\n" if previous and previous["role"] == "tool" else ""
            result.append({"role": "user", "content": earlier + text})
        else:
            texts = filter(None, [message["content"], *map(as_text, message.get("tool_calls", ()))])
            result.append({key: message[key] for key in message if key != "tool_calls"} | {"content": "\n".join(texts)})
    return result


def as_text(call: Message) -> str:
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"


def with_one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    later: dict[str, Message] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            message, later = message | {"tool_calls": calls[:1]}, {each["id"]: each for each in calls[1:]}
        elif call := later.pop(message.get("tool_call_id", ""), None):
            result.append({"role": "assistant", "content": "", "tool_calls": [call]})
        result.append(message)
    return result


def ever_plainer(messages: Sequence[Message], one_system: bool) -> Iterator[Sequence[Message]]:
    """As it is; then with one system message at the start and turns that alternate; then with no system message."""
    if not (one_system and any(each["role"] == "system" for each in messages[1:])):
        yield messages
    start = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    for kept, joins_results in ((start, False), (start, True), (0, False)):
        result: list[Message] = []
        for index, message in enumerate(messages):
            message = message | {"role": "user"} if message["role"] == "system" and index >= kept else message
            if joins_results and result and (result[-1]["role"], message["role"]) == ("tool", "user"):  # for Mistral
                message = result[-1] | {"content": f"{result.pop()['content']}\n\n{message['content']}"}
            elif result and result[-1]["role"] == message["role"] != "tool" and "tool_calls" not in result[-1]:
                message = message | {"content": f"{result.pop()['content']}\n\n{message['content']}"}
            result.append(message)
        yield result

"""Writes out the formats that can't be learnt from a chat template, since it prints them oddly or not at all."""

from llmrun.chat.tool_calls.formats.call_format import PYTHON
from llmrun.chat.tool_calls.formats.printed_format import (
    ANY_ID,
    ANY_KEY,
    ANY_NUMBER,
    PYTHON_PAIRS,
    PrintedFormat,
    PrintedPairs,
)


def json_list(lead: str, tail: str = "", name_key: str = "name", arguments_key: str = "arguments") -> PrintedFormat:
    """Returns the format of calls that are the objects of a JSON list."""
    start = f'{{"{name_key}": "'
    return PrintedFormat(f"{lead}[{start}", f'", "{arguments_key}": ', f"}}, {start}", f"}}]{tail}")


def python_list(lead: str, tail: str) -> PrintedFormat:
    """Returns the format of calls that are written as in Python, in a list."""
    return PrintedFormat(f"{lead}[", "(", ", ", f"]{tail}", literals=PYTHON, pairs=PYTHON_PAIRS, close=")")


INKLING_HEADER = "<|message_model|>"
_INKLING_CALL = '<|content_invoke_tool_json|>{"name":"'
INKLING = PrintedFormat(
    lead=_INKLING_CALL,
    head='","args":',
    separator=f"}}<|end_message|>{INKLING_HEADER}{ANY_ID}{_INKLING_CALL}",
    tail="}<|end_message|>",
    turn_end="<|content_model_end_sampling|>",
)

K3_CALLS = "<|open|>tools<|sep|>"
_K3_KEY = '<|open|>argument key="'
_K3_TYPES = ("number", "integer", "boolean", "null", "object", "array")
KIMI_K3 = PrintedFormat(
    lead=f'{K3_CALLS}<|open|>call tool="',
    head=f'" index="{ANY_NUMBER}"<|sep|>',
    separator='<|close|>call<|sep|><|open|>call tool="',
    tail="<|close|>call<|sep|><|close|>tools<|sep|>",
    turn_end="<|close|>message<|sep|><|end_of_msg|>",
    literals=PYTHON,
    pairs=PrintedPairs(
        first=_K3_KEY,
        next=_K3_KEY,
        assign=tuple(f'" type="{each}"<|sep|>' for each in _K3_TYPES),
        assign_text='" type="string"<|sep|>',
        close="<|close|>argument<|sep|>",
    ),
)

M3_TOKEN = "]<]minimax[>["  # a token that stands before every tag
MINIMAX_M3 = PrintedFormat(
    lead=f'{M3_TOKEN}<tool_call>\n{M3_TOKEN}<invoke name="',
    head='">',
    separator=f'{M3_TOKEN}</invoke>\n{M3_TOKEN}<invoke name="',
    tail=f"{M3_TOKEN}</invoke>\n{M3_TOKEN}</tool_call>",
    turn_end="[e~[",
    literals=PYTHON,
    pairs=PrintedPairs(
        first=f"{M3_TOKEN}<", next=f"{M3_TOKEN}<", assign=(">",), assign_text=">", close=f"{M3_TOKEN}</{ANY_KEY}>"
    ),
)


LFM2_START = "<|tool_call_start|>"
LFM2_END = "<|tool_call_end|>"

# By a text in the source of a template that prints no calls.
_TRAINED_FORMATS = {
    "List of tools: ": python_list(LFM2_START, LFM2_END),
    "<|tool_call|> followed by a JSON list": json_list("<|tool_call|>"),  # Granite 3
    "Action:\\n```json": json_list("Action:\n```json\n", "\n```", "tool_name", "parameters"),  # Command R+
}


def trained_format(source: str) -> PrintedFormat | None:
    """Returns the format that a model was trained on, if it is known, for a template that doesn't show it."""
    return next((format for signature, format in _TRAINED_FORMATS.items() if signature in source), None)

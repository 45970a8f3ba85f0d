"""Lists what families of models write in tool calls that their templates don't show, or show only in part.

The sources are each family's own documents, and its parsers in llama.cpp and vLLM.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from llmrun.chat.tool_calls.formats.call_format import PYTHON, CallFormat
from llmrun.chat.tool_calls.formats.printed_format import (
    ANY_ID,
    ANY_KEY,
    ANY_NUMBER,
    PYTHON_PAIRS,
    PrintedFormat,
    PrintedPairs,
    exact,
    loose,
)
from llmrun.chat.tool_calls.formats.spellings import spellings_of, usual_format
from llmrun.text.patterns import SPACE, escape, one_of, optional

Formats = tuple[CallFormat, ...]


class Family(NamedTuple):
    """Holds what is known of one family."""

    signature: str  # a pattern, for the calls that its template prints followed by the template's source
    spellings: Callable[[PrintedFormat], Formats] = spellings_of
    printed: PrintedFormat | None = None  # for a template from which the format would be learnt wrongly

    def formats(self, printed: PrintedFormat) -> Formats:
        """Returns all the formats that a model of this family may write. The first has its usual spelling."""
        first, *others = self.spellings(printed)
        return replace(first, usual=first.usual or usual_format(printed)), *others


def family_of(text: str) -> Family:
    """Returns the family whose signature occurs in the text, or else one of which nothing more is known."""
    return next((each for each in _FAMILIES if re.search(each.signature, text)), Family(""))


def trained_format(source: str) -> PrintedFormat | None:
    """Returns the format that a model was trained on, if it is known, for a template that doesn't show it."""
    return next((format for signature, format in _TRAINED_FORMATS.items() if signature in source), None)


def _json_list(lead: str, tail: str = "", name_key: str = "name", arguments_key: str = "arguments") -> PrintedFormat:
    """Returns the format of calls that are the objects of a JSON list."""
    start = f'{{"{name_key}": "'
    return PrintedFormat(f"{lead}[{start}", f'", "{arguments_key}": ', f"}}, {start}", f"}}]{tail}")


def _python_list(lead: str, tail: str) -> PrintedFormat:
    return PrintedFormat(f"{lead}[", "(", ", ", f"]{tail}", literals=PYTHON, pairs=PYTHON_PAIRS, close=")")


def _harmony(printed: PrintedFormat) -> Formats:
    """Allows the recipient before or after the channel, and any content type or none."""
    channel = r"<\|channel\|> ?(?:commentary|analysis)"
    content_type = r"(?:(?: ?<\|constrain\|> ?| )[A-Za-z/_-]{1,32})? ?"
    (own,) = spellings_of(replace(printed, separator=None, tail="", turn_end="<|call|>"))
    head = rf"{content_type}<\|message\|>"
    # The template puts the recipient before the channel, and the model mostly puts it after.
    usual = usual_format(
        PrintedFormat("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, "")
    )
    usual = replace(usual, trigger=usual.whole_lead.removesuffix(escape("functions.")), lead=escape("functions."))
    trigger = f"{channel}{content_type}to="
    return (
        replace(own, trigger=trigger, lead="", before_name=r"(?:functions\.)?", head=head, usual=usual),
        replace(own, head=f" ?{optional(channel)}{head}", is_anchored=True),
    )


def _llama(printed: PrintedFormat) -> Formats:
    """Allows calls after semicolons and after the Python tag, and Llama's function tags and Python calls."""
    bare = replace(printed, separator=f"}}; {printed.lead}")
    tag = "<|python_tag|>"
    (function_tags,) = spellings_of(PrintedFormat("<function=", ">", None, "</function>", printed.turn_end))
    (built_in,) = spellings_of(PrintedFormat(tag, ".call(", None, "", "", PYTHON, PYTHON_PAIRS, ")"))
    return (
        *spellings_of(bare),
        *spellings_of(replace(bare, lead=tag + bare.lead)),
        built_in,
        replace(function_tags, trigger="", lead=function_tags.whole_lead),
        *spellings_of(replace(_python_list("", ""), turn_end=printed.turn_end)),
    )


def _mistral(printed: PrintedFormat) -> Formats:
    """Allows both of Mistral's forms: a JSON list, or each name after the marker with or without an id."""
    marker = "[TOOL_CALLS]"
    (named,) = spellings_of(PrintedFormat(marker, "", marker, "", printed.turn_end))
    named = replace(named, head=optional(exact(f"[CALL_ID]{ANY_ID}")) + optional(exact("[ARGS]")))
    listed = spellings_of(replace(_json_list(marker), tail=f', "id": "{ANY_ID}"}}]', turn_end=printed.turn_end))
    return (*listed, named) if printed.lead.endswith('"') else (named, *listed)


def _hermes(printed: PrintedFormat) -> Formats:
    """Allows a list of calls in one pair of tags too."""
    return *spellings_of(printed), *spellings_of(_json_list("<tool_call>", "</tool_call>"))


def _deepseek(printed: PrintedFormat) -> Formats:
    """Allows the ways in which the distilled models misspell the first marker."""
    own, *others = spellings_of(printed)
    words = one_of((r"tool(?:▁|_|\\_| )calls(?:▁|_|\\_| )begin", "tool▁calls"))
    return replace(own, trigger=one_of((own.trigger, f"<｜{words}｜>"))), *others  # noqa: RUF001


def _kimi_k2(printed: PrintedFormat) -> Formats:
    """Allows a name without `functions.` before it."""
    prefix = "functions."
    separator = printed.separator and printed.separator.removesuffix(prefix)
    formats = spellings_of(replace(printed, lead=printed.lead.removesuffix(prefix), separator=separator))
    return tuple(replace(each, before_name=SPACE + optional(escape(prefix))) for each in formats)


def _minicpm(printed: PrintedFormat) -> Formats:
    """Allows a string to be in a CDATA section."""
    return _with_bare_strings(spellings_of(printed), wrapper=("<![CDATA[", "]]>"))


def _k2_horizon(printed: PrintedFormat) -> Formats:
    """Allows what the template's `tool_call_format` can ask for too: each argument's type, or JSON."""
    kind = optional(loose(f"<ifm|arg_type>{ANY_KEY}</ifm|arg_type>"))
    assign = loose("</ifm|arg_key>") + kind + loose("<ifm|arg_value>")
    name = '{"name": "'
    as_json = PrintedFormat(
        printed.lead + name, '", "arguments": ', f"}}{printed.separator}{name}", f"}}{printed.tail}"
    )
    typed = _with_pairs(_with_bare_strings(spellings_of(printed), assign=assign), assign=assign)
    return *typed, *spellings_of(as_json)


def _with_pairs(formats: Formats, **changes: Any) -> Formats:
    return tuple(replace(each, pairs=each.pairs and replace(each.pairs, **changes)) for each in formats)


def _with_bare_strings(formats: Formats, **changes: Any) -> Formats:
    strings = formats[0].pairs and formats[0].pairs.bare_strings
    return _with_pairs(formats, bare_strings=strings and replace(strings, **changes))


def _functionary(printed: PrintedFormat) -> Formats:
    """Allows a call at once, since the prompt ends with the first `>>>`, or after the text for `all`."""
    after_text = replace(spellings_of(printed)[0], before_name="", head=r"\n")
    return replace(after_text, lead=""), after_text


def _inkling(printed: PrintedFormat) -> Formats:
    """Allows a call's message to name its tool before the JSON does, and to be the reply's first."""
    name = optional(exact(ANY_ID))
    formats = spellings_of(printed)
    return (
        *(replace(each, trigger="", lead=name + each.whole_lead, is_anchored=True) for each in formats),
        *(replace(each, trigger=escape(_INKLING_HEADER) + name + each.trigger) for each in formats),
    )


_INKLING_HEADER = "<|message_model|>"
_INKLING_CALL = '<|content_invoke_tool_json|>{"name":"'
_INKLING = PrintedFormat(
    lead=_INKLING_CALL,
    head='","args":',
    separator=f"}}<|end_message|>{_INKLING_HEADER}{ANY_ID}{_INKLING_CALL}",
    tail="}<|end_message|>",
    turn_end="<|content_model_end_sampling|>",
)

_K3_CALLS = "<|open|>tools<|sep|>"
_K3_KEY = '<|open|>argument key="'
_K3_TYPES = ("number", "integer", "boolean", "null", "object", "array")
_KIMI_K3 = PrintedFormat(
    lead=f'{_K3_CALLS}<|open|>call tool="',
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

_M3 = "]<]minimax[>["  # a token that stands before every tag
_MINIMAX_M3 = PrintedFormat(
    lead=f'{_M3}<tool_call>\n{_M3}<invoke name="',
    head='">',
    separator=f'{_M3}</invoke>\n{_M3}<invoke name="',
    tail=f"{_M3}</invoke>\n{_M3}</tool_call>",
    turn_end="[e~[",
    literals=PYTHON,
    pairs=PrintedPairs(first=f"{_M3}<", next=f"{_M3}<", assign=(">",), assign_text=">", close=f"{_M3}</{ANY_KEY}>"),
)


def _minimax_m3(printed: PrintedFormat) -> Formats:
    """Nests objects and arrays as tags too."""
    before_key = SPACE + escape(f"{_M3}<")
    formats = spellings_of(printed, trigger=f"{_M3}<tool_call>")
    return _with_pairs(formats, first=before_key, next=before_key, item_key="item")


_FAMILIES = (
    Family(r"^to=functions\.", _harmony),
    Family(r'^\{"name": "\w+", "parameters"', _llama),
    Family(r"^\[TOOL_CALLS\]", _mistral),
    Family(r'^<tool_call>\s*\{"name": "', _hermes),
    Family("^<｜tool▁calls▁begin｜>", _deepseek),  # noqa: RUF001
    Family(r"^<\S+_begin\|>functions\.", _kimi_k2),
    Family(escape("<![CDATA["), _minicpm),
    Family(escape("<ifm|arg_type>"), _k2_horizon),
    Family(">>>all", _functionary, PrintedFormat(">>>", "\n", ">>>", "", "<|eot_id|>")),
    Family(escape("<|content_invoke_tool_json|>"), _inkling, _INKLING),
    Family(escape(_K3_CALLS), lambda printed: spellings_of(printed, trigger=_K3_CALLS), _KIMI_K3),
    Family(escape(_M3), _minimax_m3, _MINIMAX_M3),
)

_TRAINED_FORMATS = {
    "List of tools: ": _python_list("<|tool_call_start|>", "<|tool_call_end|>"),  # LFM2
    "<|tool_call|> followed by a JSON list": _json_list("<|tool_call|>"),  # Granite 3
    "Action:\\n```json": _json_list("Action:\n```json\n", "\n```", "tool_name", "parameters"),  # Command R+
}

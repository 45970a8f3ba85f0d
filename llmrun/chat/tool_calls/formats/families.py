"""Lists what families of models write in tool calls that their templates don't show, or show only in part.

The sources are each family's own documents, and its parsers in llama.cpp and vLLM.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from llmrun.chat.tool_calls.formats.call_format import PYTHON, CallFormat, Formats
from llmrun.chat.tool_calls.formats.known_formats import (
    INKLING,
    INKLING_HEADER,
    K3_CALLS,
    KIMI_K3,
    M3_TOKEN,
    MINIMAX_M3,
    json_list,
    python_list,
)
from llmrun.chat.tool_calls.formats.printed_format import (
    ANY_ID,
    ANY_KEY,
    PYTHON_PAIRS,
    PrintedFormat,
    exact,
    loose,
)
from llmrun.chat.tool_calls.formats.spellings import loose_format, usual_format
from llmrun.chat.tool_calls.formats.variants import variants_of
from llmrun.text.patterns import SPACE, escape, one_of, optional


class Family(NamedTuple):
    """Holds what is known of one family."""

    signature: str  # a pattern, for the calls that its template prints followed by the template's source
    variants: Callable[[PrintedFormat], Formats] = variants_of
    printed: PrintedFormat | None = None  # for a template from which the format would be learnt wrongly

    def formats(self, printed: PrintedFormat) -> Formats:
        """Returns all the formats that a model of this family may write. The first has its usual spelling."""
        first, *others = self.variants(printed)
        return replace(first, usual=first.usual or usual_format(printed)), *others


def family_of(text: str) -> Family:
    """Returns the family whose signature occurs in the text, or else one of which nothing more is known."""
    return next((each for each in _FAMILIES if re.search(each.signature, text)), Family(""))


def _harmony(printed: PrintedFormat) -> Formats:
    """Allows the recipient before or after the channel, and any content type or none."""
    channel = r"<\|channel\|> ?(?:commentary|analysis)"
    content_type = r"(?:(?: ?<\|constrain\|> ?| )[A-Za-z/_-]{1,32})? ?"
    head = rf"{content_type}<\|message\|>"
    namespace = escape("functions.")
    own = loose_format(replace(printed, separator=None, tail="", turn_end="<|call|>"))
    recipient_first = replace(own, head=f" ?{optional(channel)}{head}", is_anchored=True)
    channel_first = replace(
        own, trigger=f"{channel}{content_type}to=", lead="", before_name=optional(namespace), head=head
    )
    # The template puts the recipient first, and the model mostly puts the channel first.
    usual = usual_format(PrintedFormat("", " <|constrain|>json<|message|>", None, ""))
    usual = replace(usual, trigger=escape("<|channel|>commentary to="), lead=namespace)
    return replace(channel_first, usual=usual), recipient_first


def _llama(printed: PrintedFormat) -> Formats:
    """Allows calls after semicolons and after the Python tag, and Llama's function tags and Python calls."""
    bare = replace(printed, separator=f"}}; {printed.lead}")
    tag = "<|python_tag|>"
    function_tags = loose_format(PrintedFormat("<function=", ">", None, "</function>", printed.turn_end))
    built_in = loose_format(PrintedFormat(tag, ".call(", None, "", "", PYTHON, PYTHON_PAIRS, ")"))
    return (
        *variants_of(bare),
        *variants_of(replace(bare, lead=tag + bare.lead)),
        built_in,
        function_tags.without_trigger(),
        *variants_of(replace(python_list("", ""), turn_end=printed.turn_end)),
    )


def _mistral(printed: PrintedFormat) -> Formats:
    """Allows both of Mistral's forms: a JSON list, or each name after the marker with or without an id."""
    marker = "[TOOL_CALLS]"
    named = loose_format(PrintedFormat(marker, "", marker, "", printed.turn_end))
    named = replace(named, head=optional(exact(f"[CALL_ID]{ANY_ID}")) + optional(exact("[ARGS]")))
    listed = variants_of(replace(json_list(marker), tail=f', "id": "{ANY_ID}"}}]', turn_end=printed.turn_end))
    return (*listed, named) if printed.lead.endswith('"') else (named, *listed)


def _hermes(printed: PrintedFormat) -> Formats:
    """Allows a list of calls in one pair of tags too."""
    return *variants_of(printed), *variants_of(json_list("<tool_call>", "</tool_call>"))


def _deepseek(printed: PrintedFormat) -> Formats:
    """Allows the ways in which the distilled models misspell the first marker."""
    own, *others = variants_of(printed)
    words = one_of((r"tool(?:▁|_|\\_| )calls(?:▁|_|\\_| )begin", "tool▁calls"))
    return replace(own, trigger=one_of((own.trigger, f"<｜{words}｜>"))), *others  # noqa: RUF001


def _kimi_k2(printed: PrintedFormat) -> Formats:
    """Allows a name without `functions.` before it."""
    prefix = "functions."
    separator = printed.separator and printed.separator.removesuffix(prefix)
    formats = variants_of(replace(printed, lead=printed.lead.removesuffix(prefix), separator=separator))
    return tuple(replace(each, before_name=SPACE + optional(escape(prefix))) for each in formats)


def _kimi_k3(printed: PrintedFormat) -> Formats:
    """Takes the whole tag as the trigger, since its first token opens all else too."""
    return (loose_format(printed, trigger=K3_CALLS),)


def _minicpm(printed: PrintedFormat) -> Formats:
    """Allows a string to be in a CDATA section."""
    return tuple(_with_bare_strings(each, wrapper=("<![CDATA[", "]]>")) for each in variants_of(printed))


def _k2_horizon(printed: PrintedFormat) -> Formats:
    """Allows what the template's `tool_call_format` can ask for too: each argument's type, or JSON."""
    kind = optional(loose(f"<ifm|arg_type>{ANY_KEY}</ifm|arg_type>"))
    assign = loose("</ifm|arg_key>") + kind + loose("<ifm|arg_value>")
    name = '{"name": "'
    as_json = PrintedFormat(
        printed.lead + name, '", "arguments": ', f"}}{printed.separator}{name}", f"}}{printed.tail}"
    )
    typed = [_with_pairs(_with_bare_strings(each, assign=assign), assign=assign) for each in variants_of(printed)]
    return *typed, *variants_of(as_json)


def _functionary(printed: PrintedFormat) -> Formats:
    """Allows a call at once, since the prompt ends with the first `>>>`, or after the text for `all`."""
    after_text = replace(loose_format(printed), before_name="", head=r"\n")
    return replace(after_text, lead=""), after_text


def _inkling(printed: PrintedFormat) -> Formats:
    """Allows a call's message to name its tool before the JSON does, and to be the reply's first."""
    name = optional(exact(ANY_ID))
    formats = variants_of(printed)
    return (
        *(replace(each, trigger="", lead=name + each.whole_lead, is_anchored=True) for each in formats),
        *(replace(each, trigger=escape(INKLING_HEADER) + name + each.trigger) for each in formats),
    )


def _minimax_m3(printed: PrintedFormat) -> Formats:
    """Nests objects and arrays as tags too."""
    before_key = SPACE + escape(f"{M3_TOKEN}<")
    format = loose_format(printed, trigger=f"{M3_TOKEN}<tool_call>")
    return (_with_pairs(format, first=before_key, next=before_key, item_key="item"),)


def _with_pairs(format: CallFormat, **changes: Any) -> CallFormat:
    """Returns the format with these changes to its pairs."""
    return replace(format, pairs=format.pairs and replace(format.pairs, **changes))


def _with_bare_strings(format: CallFormat, **changes: Any) -> CallFormat:
    """Returns the format with these changes to its strings without quotes."""
    strings = format.pairs and format.pairs.bare_strings
    return _with_pairs(format, bare_strings=strings and replace(strings, **changes))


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
    Family(escape("<|content_invoke_tool_json|>"), _inkling, INKLING),
    Family(escape(K3_CALLS), _kimi_k3, KIMI_K3),
    Family(escape(M3_TOKEN), _minimax_m3, MINIMAX_M3),
)

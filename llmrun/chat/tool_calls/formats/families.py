"""Lists what families of models write in tool calls that their templates don't show, or show only in part.

The sources are each family's own documents, and its parsers in llama.cpp, vLLM and SGLang.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmrun.chat.tool_calls.formats.call_format import JSON, PYTHON, Formats
from llmrun.chat.tool_calls.formats.known_formats import (
    INKLING,
    INKLING_HEADER,
    K3_CALLS,
    KIMI_K3,
    LFM2_END,
    LFM2_START,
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
    own = loose_format(replace(printed, separator=None, tail="", turn_end="<|call|><|start|>assistant"))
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
    built_in = PrintedFormat(tag, ".call(", None, "", literals=PYTHON, pairs=PYTHON_PAIRS, close=")")
    return (
        *variants_of(bare),
        *variants_of(replace(bare, lead=tag + bare.lead)),
        *variants_of(built_in),
        function_tags.without_trigger(),
        *variants_of(replace(python_list("", ""), turn_end=printed.turn_end)),
        *variants_of(replace(python_list(tag, ""), turn_end=printed.turn_end)),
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
    """Allows a name without `functions.` before it, and the markers of a section in the singular."""
    prefix = "functions."
    separator = printed.separator and printed.separator.removesuffix(prefix)
    own = replace(printed, lead=printed.lead.removesuffix(prefix), separator=separator)
    singular = replace(own, lead=own.lead.replace("calls_", "call_"), tail=own.tail.replace("calls_", "call_"))
    formats = (*variants_of(own), loose_format(singular))
    return tuple(replace(each, before_name=SPACE + optional(escape(prefix))) for each in formats)


def _kimi_k3(printed: PrintedFormat) -> Formats:
    """Allows the arguments as one block of JSON too. The trigger is a whole tag, since its first token opens all."""
    as_json = loose_format(replace(printed, literals=JSON, pairs=None, close="<|close|>json<|sep|>"), K3_CALLS)
    return loose_format(printed, K3_CALLS), replace(as_json, open=loose('<|open|>json type="object"<|sep|>'))


def _dsml(printed: PrintedFormat) -> Formats:
    """Allows the arguments as one JSON object too."""
    return *variants_of(printed), loose_format(replace(printed, literals=JSON, pairs=None))


def _minimax_m2(printed: PrintedFormat) -> Formats:
    """Allows names and keys in single quotes, or in none."""
    quote = "[\"']?"
    end_of_tag = f"{quote}>"
    before_key = loose("<parameter name=") + quote
    separator = printed.separator and printed.separator.removesuffix('"')
    formats = variants_of(replace(printed, lead=printed.lead.removesuffix('"'), separator=separator))
    return tuple(
        replace(each, before_name=quote, head=end_of_tag)
        .with_pairs(first=before_key, next=before_key, assign=end_of_tag)
        .with_bare_strings(assign=end_of_tag)
        for each in formats
    )


def _lfm2(printed: PrintedFormat) -> Formats:
    """Allows a call without the brackets of its list, and the JSON that a system message may ask for."""
    if printed.pairs is not PYTHON_PAIRS:  # another model's template has the same words
        return variants_of(printed)
    (listed,) = variants_of(printed)
    listed = replace(listed, lead=listed.lead + SPACE)  # or white space after the bracket would commit to JSON
    unlisted = replace(printed, lead=LFM2_START, tail=LFM2_END)
    as_json = replace(json_list(LFM2_START, LFM2_END), turn_end=printed.turn_end)
    return listed, *variants_of(unlisted), *variants_of(as_json)


def _minicpm(printed: PrintedFormat) -> Formats:
    """Allows a string to be in a CDATA section."""
    return tuple(each.with_bare_strings(wrapper=("<![CDATA[", "]]>")) for each in variants_of(printed))


def _k2_horizon(printed: PrintedFormat) -> Formats:
    """Allows what the template's `tool_call_format` can ask for too: each argument's type, or JSON."""
    kind = optional(loose(f"<ifm|arg_type>{ANY_KEY}</ifm|arg_type>"))
    assign = loose("</ifm|arg_key>") + kind + loose("<ifm|arg_value>")
    name = '{"name": "'
    as_json = PrintedFormat(
        printed.lead + name, '", "arguments": ', f"}}{printed.separator}{name}", f"}}{printed.tail}"
    )
    typed = [each.with_bare_strings(assign=assign).with_pairs(assign=assign) for each in variants_of(printed)]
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
    return (format.with_pairs(first=before_key, next=before_key, item_key="item"),)


_FAMILIES = (
    Family(r"^to=functions\.", _harmony),
    Family(r'^\{"name": "\w+", "parameters"', _llama),
    Family(r"^\[TOOL_CALLS\]", _mistral),
    Family(r'^<tool_call>\s*\{"name": "', _hermes),
    Family("^<｜tool▁calls▁begin｜>", _deepseek),  # noqa: RUF001
    Family(r"^<\S+_begin\|>functions\.", _kimi_k2),
    Family(r"^<\WDSML\W", _dsml),
    Family(r'^<minimax:tool_call>\s*<invoke name="', _minimax_m2),
    Family(rf"^{escape(LFM2_START)}\[\w+\(|List of tools: ", _lfm2),
    Family(escape("<![CDATA["), _minicpm),
    Family(escape("<ifm|arg_type>"), _k2_horizon),
    Family(">>>all", _functionary, PrintedFormat(">>>", "\n", ">>>", "", "<|eot_id|>")),
    Family(escape("<|content_invoke_tool_json|>"), _inkling, INKLING),
    Family(escape(K3_CALLS), _kimi_k3, KIMI_K3),
    Family(escape(M3_TOKEN), _minimax_m3, MINIMAX_M3),
)

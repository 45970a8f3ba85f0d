"""Turns the sampling and structured-output fields of OpenAI, llama-server and vLLM into the Python API's keywords.

A setting passes through by its name, and the Python API checks it.
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping

from llmrun import ArgumentError
from llmrun.config.checks import INT32_MAX, integer, texts
from llmrun.config.sampling_params import SETTINGS
from llmrun.server.http import Json
from llmrun.server.openapi import OBJECT, TEXT
from llmrun.server.request_fields import (
    ANY_OBJECT,
    Unsupported,
    optional_object,
    schema_of_format,
    supported_fields,
    value_of_synonyms,
    without_form_artifacts,
)
from llmrun.server.samplers import sampler_names, with_samplers


class _Negative:
    """Contains every number below zero."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and value < 0


# Fields that only tune one of these, such as mirostat_tau, are ignored like any unknown field.
_LACKING: Unsupported = {
    # llama-server's
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "adaptive_target": _Negative(),
    "min_keep": (0, 1),
    "lora": ([],),
    "grammar_lazy": (False,),
    "image_data": ([],),
    "post_sampling_probs": (False,),
    "reasoning_budget_message": ("",),
    # vLLM's
    "best_of": (1,),
    "use_beam_search": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "logits_processors": ([],),
    "repetition_detection": ({},),
    "truncate_prompt_tokens": (-1,),  # to the context, and a prompt that exceeds that is refused anyway
}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_NO_LIMIT = -1

FORMAT_FIELDS = {
    "response_format": OBJECT,
    "json_schema": OBJECT,
    "grammar": TEXT,
    "regex": TEXT,
    "structured_outputs": OBJECT,
    "guided_json": OBJECT,
    "guided_regex": TEXT,
    "guided_grammar": TEXT,
    "guided_choice": {"type": "array", "items": TEXT},
}
"""The fields that `pop_format_keywords` reads, with their schemas for /openapi.json."""

_VLLM_FORMATS = ("json", "regex", "grammar", "choice")  # each is `guided_NAME`, and later `structured_outputs.NAME`


def sampling_keywords(
    given: Mapping[str, object] | None,
    own: Collection[str] = (),
    metadata: Collection[str] = (),
    unsupported: Unsupported | None = None,
) -> Json:
    """Returns the sampling settings among a body's undeclared fields, and those of the route's `own` fields it has.

    It sorts the other fields as `supported_fields` does, and also refuses the samplers that llmrun lacks.
    """
    fields = dict(given or {})
    fields |= optional_object("extra_params", fields.pop("extra_params", None))  # llama-server's
    known = {*SETTINGS, *_TOKEN_LIMITS, "n_cmpl", "samplers", *own}
    if "rep_pen" in fields and fields.get("repeat_penalty") == fields.get("repetition_penalty"):
        fields.pop("repetition_penalty", None)  # SillyTavern sends one penalty under each server's name for it
    keywords = without_form_artifacts(supported_fields(fields, known, metadata, {**_LACKING, **(unsupported or {})}))

    limits = [integer(name, keywords.pop(name), _NO_LIMIT, 2**63) for name in _TOKEN_LIMITS if name in keywords]
    if limits:
        keywords["max_tokens"] = min(INT32_MAX if each == _NO_LIMIT else each for each in limits)
    if "n_cmpl" in keywords:
        keywords["n"] = value_of_synonyms("counts", {"n": keywords.get("n"), "n_cmpl": keywords.pop("n_cmpl")})
    if "dry_sequence_breakers" in keywords:
        keywords["dry_sequence_breakers"] = _decoded(keywords["dry_sequence_breakers"], list)
    if "samplers" in keywords:
        names = sampler_names(keywords.pop("samplers"))
        keywords = with_samplers(keywords, names)
    return keywords


def pop_format_keywords(fields: Json, own_formats: Mapping[str, object] | None = None) -> Json:
    """Takes the FORMAT_FIELDS out of `fields`, and returns the keywords `schema`, `regex` and `grammar` for them.

    `own_formats` holds, by name, the fields that are the route's own `response_format`.
    """
    where = "structured_outputs"
    newer = supported_fields(
        optional_object(where, fields.pop(where, None)),
        (*_VLLM_FORMATS, "json_object"),
        unsupported={"structural_tag": ()},
        where=where,
    )
    vllm = {}
    for kind in _VLLM_FORMATS:
        spellings = {f"guided_{kind}": fields.pop(f"guided_{kind}", None), f"{where}.{kind}": newer.get(kind)}
        vllm[kind] = value_of_synonyms("formats", spellings)
    formats = {**(own_formats or {}), "response_format": fields.pop("response_format", None)}
    schemas = {
        **{name: schema_of_format(name, format) for name, format in formats.items()},
        "json_schema": fields.pop("json_schema", None),
        f"{where}.json": _decoded(vllm["json"], dict),
        f"{where}.json_object": ANY_OBJECT if newer.get("json_object") else None,
    }
    regexes = {
        "regex": fields.pop("regex", None),
        f"{where}.regex": vllm["regex"],
        f"{where}.choice": None if vllm["choice"] is None else _regex_of_choices(vllm["choice"]),
    }
    grammars = {"grammar": fields.pop("grammar", None) or None, f"{where}.grammar": vllm["grammar"] or None}
    return {
        "schema": value_of_synonyms("schemas", schemas),
        "regex": value_of_synonyms("regexes", regexes),
        "grammar": value_of_synonyms("grammars", grammars),
    }


def _decoded(value: object, kind: type) -> object:
    """Returns the list or object whose JSON a text holds, since some clients encode it twice, or else the value."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(decoded := json.loads(value), kind):
                return decoded
    return value


def _regex_of_choices(value: object) -> str:
    choices = texts("structured_outputs.choice", value)
    if not choices:
        raise ArgumentError("structured_outputs.choice is empty. List the texts that the reply may be.")
    return "|".join(map(re.escape, choices))

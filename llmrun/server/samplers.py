"""Applies llama-server's `samplers`, which lists the stages to run, to llmrun's chain, whose order is fixed."""

import re
from typing import NamedTuple

from llmrun import ArgumentError
from llmrun.config.checks import texts
from llmrun.config.sampling_params import SamplingParams
from llmrun.server.http import Json
from llmrun.server.ignored_fields import note_ignored


class _Stage(NamedTuple):
    letter: str  # in the short form of `samplers`
    off: dict[str, tuple[float, ...]]  # the values with which each of its settings has no effect


# These are in the order in which they run. llmrun lacks adaptive-p, which is refused where its target is set.
_STAGES = {
    "penalties": _Stage(
        "e", {"repetition_penalty": (1,), "repeat_penalty": (1,), "frequency_penalty": (0,), "presence_penalty": (0,)}
    ),
    "dry": _Stage("d", {"dry_multiplier": (0,)}),
    "top_n_sigma": _Stage("s", {"top_n_sigma": (-1, 0)}),
    "top_k": _Stage("k", {"top_k": (0, -1)}),
    "typ_p": _Stage("y", {"typical_p": (1,)}),
    "top_p": _Stage("p", {"top_p": (1,)}),
    "min_p": _Stage("m", {"min_p": (0,)}),
    "xtc": _Stage("x", {"xtc_probability": (0,)}),
    "infill": _Stage("i", {}),
    "temperature": _Stage("t", {"temperature": (1,)}),
    "adaptive_p": _Stage("a", {}),
}
_BY_LETTER = {stage.letter: name for name, stage in _STAGES.items()}
_BY_SPELLING = {name.replace("_", ""): name for name in _STAGES} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
}

DEFAULT_SAMPLERS = [name for name, stage in _STAGES.items() if stage.off]


def sampler_names(samplers: object, allow_infill: bool = False) -> list[str]:
    """Returns the stages that a list of names or a string of letters gives, once each. An unknown one is ignored."""
    if samplers is None:
        return DEFAULT_SAMPLERS
    if isinstance(samplers, str):
        stages = {letter: _BY_LETTER.get(letter) for letter in dict.fromkeys(samplers)}
    else:
        stages = {name: _BY_SPELLING.get(re.sub("[_-]", "", name.lower())) for name in texts("samplers", samplers)}
    for given, name in stages.items():
        if name is None:
            note_ignored(given, "samplers")
    names = list(dict.fromkeys(filter(None, stages.values())))
    if "infill" in names and not allow_infill:
        raise ArgumentError("llmrun has the infill sampler only on /infill. Take it out of samplers.")
    return names


def with_samplers(keywords: Json, names: list[str]) -> Json:
    """Returns the keywords with every stage turned off but the named ones.

    Raises ArgumentError unless those of them that have an effect are in the order in which llmrun runs them.
    """
    in_effect = [name for name in names if name == "infill" or _is_on(_STAGES[name], keywords)]
    ours = [name for name in _STAGES if name in in_effect]
    if in_effect != ours:
        raise ArgumentError(
            f"llmrun can't run the samplers in the order {', '.join(in_effect)}. List them as {', '.join(ours)}."
        )
    unlisted = (stage for name, stage in _STAGES.items() if name not in names)
    return keywords | {setting: values[0] for stage in unlisted for setting, values in stage.off.items()}


def _is_on(stage: _Stage, keywords: Json) -> bool:
    return any(keywords.get(name, getattr(SamplingParams, name)) not in off for name, off in stage.off.items())

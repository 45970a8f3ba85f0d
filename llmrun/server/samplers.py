"""Applies llama-server's `samplers`, which lists the stages to run, to llmrun's chain, whose order is fixed."""

from typing import NamedTuple

from llmrun import ArgumentError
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


def sampler_names(samplers: str | list[str] | None) -> list[str]:
    """Returns the stages that a request lists, once each. Like llama-server, it skips a name that it doesn't know."""
    if samplers is None:
        return DEFAULT_SAMPLERS
    names = []
    for given in dict.fromkeys(samplers):
        if isinstance(samplers, str):
            name = _BY_LETTER.get(given)
        else:
            name = _BY_SPELLING.get(given.lower().replace("_", "").replace("-", ""))
        if name is None:
            note_ignored(given, "samplers")
        elif name not in names:
            names.append(name)
    return names


def settings_of_unlisted(names: list[str]) -> Json:
    """Returns the settings that turn off every stage but these."""
    unlisted = (stage for name, stage in _STAGES.items() if name not in names)
    return {setting: values[0] for stage in unlisted for setting, values in stage.off.items()}


def check_order(names: list[str], sampling: SamplingParams) -> None:
    """Raises ArgumentError unless the stages that have an effect are listed in the order in which llmrun runs them."""
    in_effect = [name for name in names if name == "infill" or _is_on(_STAGES[name], sampling)]
    ours = [name for name in _STAGES if name in in_effect]
    if in_effect != ours:
        raise ArgumentError(
            f"llmrun can't run the samplers in the order {', '.join(in_effect)}. List them as {', '.join(ours)}."
        )


def _is_on(stage: _Stage, sampling: SamplingParams) -> bool:
    return any(getattr(sampling, setting) not in values for setting, values in stage.off.items())

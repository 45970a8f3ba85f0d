"""Declares the options of RoPE scaling, and works out the context that a model is good for under them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from llmrun.config import checks
from llmrun.config.option import Flag, Group, option, options_of
from llmrun.errors import ArgumentError

ROPE_SCALING_TYPES = {"none": 0, "linear": 1, "yarn": 2}  # the values of `enum llama_rope_scaling_type`

_MAX_SCALE = 10_000
_MAX_FREQ_BASE = 1e15
_MAX_YARN_FACTOR = 1000


def _number(name: str, value: object, low: float, high: float, unset: float) -> float | None:
    """Returns None for `unset`, which is llama.cpp's way to ask for the model's own value."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == unset:
        return None
    return checks.number(name, value, low, high)


def _check_orig_ctx(name: str, value: object) -> int | None:
    return checks.integer(name, value, low=0) or None


_check_yarn_factor = partial(_number, low=0, high=_MAX_YARN_FACTOR, unset=-1)
_check_yarn_beta = partial(_number, low=1 / _MAX_YARN_FACTOR, high=_MAX_YARN_FACTOR, unset=-1)


@dataclass(frozen=True, kw_only=True)
class RopeOptions:
    """The load options that change a model's rotary position embeddings. None keeps the model's own value."""

    rope_scaling: str | None = option(
        Flag("--rope-scaling", metavar="none|linear|yarn", help="How RoPE is scaled; by default as the model says."),
        check=partial(checks.one_of, choices=ROPE_SCALING_TYPES),
        group=Group.ROPE,
    )
    rope_scale: float | None = option(
        Flag("--rope-scale", type=float, help="Stretch the context N times."),
        check=partial(checks.number, low=1 / _MAX_SCALE, high=_MAX_SCALE),
        group=Group.ROPE,
    )
    rope_freq_scale: float | None = option(
        Flag("--rope-freq-scale", type=float, help="Stretch the context 1/N times."),
        check=partial(_number, low=1 / _MAX_SCALE, high=_MAX_SCALE, unset=0),
        group=Group.ROPE,
    )
    rope_freq_base: float | None = option(
        Flag("--rope-freq-base", type=float, help="RoPE's base frequency, for NTK-aware scaling."),
        check=partial(_number, low=2, high=_MAX_FREQ_BASE, unset=0),
        group=Group.ROPE,
    )
    yarn_orig_ctx: int | None = option(
        Flag("--yarn-orig-ctx", type=int, help="The context that YaRN stretches; by default the model's original one."),
        check=_check_orig_ctx,
        group=Group.ROPE,
    )
    yarn_ext_factor: float | None = option(
        Flag("--yarn-ext-factor", type=float, help="YaRN's share of extrapolation; 0 only interpolates."),
        check=_check_yarn_factor,
        group=Group.ROPE,
    )
    yarn_attn_factor: float | None = option(
        Flag("--yarn-attn-factor", type=float, help="Scales the rotated queries and keys, unless YaRN extrapolates."),
        check=_check_yarn_factor,
        group=Group.ROPE,
    )
    yarn_beta_slow: float | None = option(
        Flag("--yarn-beta-slow", type=float, help="YaRN interpolates dimensions that turn fewer times than this."),
        check=_check_yarn_beta,
        group=Group.ROPE,
    )
    yarn_beta_fast: float | None = option(
        Flag("--yarn-beta-fast", type=float, help="YaRN keeps dimensions that turn more times than this."),
        check=_check_yarn_beta,
        group=Group.ROPE,
    )

    @property
    def freq_scale(self) -> float | None:
        """The scale of the frequencies, by whichever of its two options was given."""
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale


ROPE_OPTIONS = options_of(RopeOptions)


class _Scaling(NamedTuple):
    kind: str
    factor: float  # by which the context is stretched


def given_rope_options(options: RopeOptions) -> dict[str, Any]:
    """Returns the values of those RoPE options that were given, by name."""
    values = {name: getattr(options, name) for name in ROPE_OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def check_rope_options_agree(options: RopeOptions) -> None:
    """Raises ArgumentError if the options contradict each other."""
    if options.rope_scale and options.rope_freq_scale and not _is_same(1 / options.rope_scale, options.rope_freq_scale):
        raise ArgumentError(
            "rope_freq_scale is the inverse of rope_scale, and the two disagree. Leave one of them out."
        )
    if options.rope_scaling == "none" and options.freq_scale not in (None, 1):
        raise ArgumentError("A RoPE scale has no effect with rope_scaling 'none'. Use 'linear' or 'yarn'.")


def scaled_context(options: RopeOptions, settings: Mapping[str, Any]) -> int:
    """Returns the trained context as these options stretch it, or 0 if the model names none.

    `settings` is the model's metadata without the architecture's prefix. YaRN follows llama.cpp's rule. llama.cpp has
    none for linear scaling, so llama-server refuses the very prompts that the scaling is for.
    """
    trained = int(settings.get("context_length") or 0)
    own = _own_scaling(settings)
    used = _used_scaling(options, own)
    if not (trained and given_rope_options(options)) or _is_same(used.factor, own.factor):
        return trained
    if used.kind == "yarn":
        original = options.yarn_orig_ctx or settings.get("rope.scaling.original_context_length") or trained
        return max(1, round(original * used.factor))
    return max(trained, round(trained * used.factor / own.factor))


def notes_on_rope(options: RopeOptions, settings: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each option that llama.cpp accepts on this model, but that won't do as it says."""
    own = _own_scaling(settings)
    used = _used_scaling(options, own)
    extrapolates = used.kind == "yarn" if options.yarn_ext_factor is None else options.yarn_ext_factor > 0
    notes = []
    if used.kind == "none" and options.freq_scale not in (None, 1):
        notes.append("This model turns RoPE scaling off, so the scale has no effect without --rope-scaling.")
    elif options.freq_scale and 1 < used.factor < own.factor and not _is_same(used.factor, own.factor):
        notes.append(f"The scale of {used.factor:g} replaces the model's own of {own.factor:g}, and doesn't add to it.")
    if options.rope_scaling == "yarn" and options.freq_scale is None and used.factor == 1:
        notes.append("This model names no scale, so YaRN has no effect without --rope-scale.")
    if extrapolates and options.yarn_attn_factor is not None:
        notes.append("--yarn-attn-factor has no effect, since llama.cpp derives it from the scale under YaRN.")
    if used.kind != "yarn" and not extrapolates:
        for name in given_rope_options(options):
            if name in ("yarn_orig_ctx", "yarn_beta_slow", "yarn_beta_fast"):
                notes.append(f"{ROPE_OPTIONS[name].flags[0].names[0]} has no effect without --rope-scaling yarn.")
    return notes


def _own_scaling(settings: Mapping[str, Any]) -> _Scaling:
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear"))
    is_valid = isinstance(factor, float) and 0 < factor < math.inf
    return _Scaling(settings.get("rope.scaling.type", "linear"), factor if is_valid else 1)


def _used_scaling(options: RopeOptions, own: _Scaling) -> _Scaling:
    kind = options.rope_scaling or own.kind
    if kind == "none":
        return _Scaling(kind, 1)
    return _Scaling(kind, 1 / options.freq_scale if options.freq_scale else own.factor)


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)  # llama.cpp holds them as 32-bit floats

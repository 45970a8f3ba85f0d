"""Declares the options that steer a chat template. A request has them, and a load has them as its model's defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from llmrun.config import checks, flag_parsers
from llmrun.config.option import Flag, Group, option, options_of
from llmrun.errors import ArgumentError

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_BUDGET = -1

# The keywords by which clients ask for reasoning. They count as `reasoning`, whichever of them the template reads.
_REASONING_KEYWORDS = ("enable_thinking", "thinking", "reasoning_effort")
# What a template gets from the request's other arguments, and the functions that it calls.
_RESERVED_KEYWORDS = (
    "messages",
    "tools",
    "add_generation_prompt",
    "raise_exception",
    "strftime_now",
    "namespace",
    "range",
    "dict",
    "cycler",
    "joiner",
)
_OFF = ("off", "none")


def _check_reasoning(name: str, value: object) -> bool | str:
    if isinstance(value, bool):
        return value
    level = checks.one_of(f"The {name} effort", value, ("on", *_OFF, *EFFORTS))
    return level if level in EFFORTS else level == "on"


def _check_keywords(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must map a template's variables to values, but is {checks.brief(value)}.")
    try:
        keywords: dict[str, Any] = json.loads(checks.text(name, json.dumps(value, ensure_ascii=False, default=dict)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} may hold only what JSON can: {error}") from None
    for reserved in _RESERVED_KEYWORDS:
        if reserved in keywords:
            raise ArgumentError(f"{name} can't set {reserved}, which llmrun gives the template itself. Take it out.")
    if keywords.get("enable_thinking") is not None:  # a template would take the text "false" for true
        checks.flag(f"{name}.enable_thinking", keywords["enable_thinking"])
    return keywords


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    """Says whether and how long a model reasons, and what else its template is told. None is not saying."""

    reasoning: bool | str | None = option(
        Flag(
            "--reasoning",
            metavar="on|off|EFFORT",
            parse=flag_parsers.reasoning,
            help=f"Reasoning, where the model has any; by default as its template says. Efforts: {', '.join(EFFORTS)}.",
        ),
        check=_check_reasoning,
        group=Group.CHAT,
    )
    reasoning_budget: int | None = option(
        Flag("--reasoning-budget", type=int, help="The most tokens of reasoning; by default -1, for no limit."),
        check=partial(checks.integer, low=NO_BUDGET),
        group=Group.CHAT,
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        Flag(
            "--chat-template-kwargs",
            metavar="JSON",
            parse=flag_parsers.chat_template_kwargs,
            help="An object of variables for the chat template.",
        ),
        check=_check_keywords,
        group=Group.CHAT,
        is_hashable=False,
    )

    @property
    def effort(self) -> bool | str | None:
        """Returns what `reasoning` and the keywords ask for together: on, off, one of EFFORTS, or None for nothing.

        If any of them says off, it is off. Otherwise an effort says more than on, and `reasoning` comes first.
        """
        keywords = self.chat_template_kwargs or {}
        asked = [self.reasoning, *(_as_reasoning(name, keywords.get(name)) for name in _REASONING_KEYWORDS)]
        if False in asked:
            return False
        return next((each for each in asked if each in EFFORTS), True if True in asked else None)

    @property
    def keywords(self) -> dict[str, Any]:
        """Returns the keywords that reach the template as they are, which is all that `effort` doesn't stand for."""
        return {
            name: value
            for name, value in (self.chat_template_kwargs or {}).items()
            if name not in _REASONING_KEYWORDS or (value is not None and _as_reasoning(name, value) is None)
        }

    def over(self, defaults: "TemplateOptions") -> "TemplateOptions":
        """Returns these options, with the defaults wherever they say nothing. Keywords are merged by name."""
        effort = self.effort
        default_keywords = defaults.keywords
        has_own_level = effort not in (None, True) or "reasoning_effort" in self.keywords
        if has_own_level:
            default_keywords.pop("reasoning_effort", None)  # in a template's own terms, such as 0.9
        elif effort is None or defaults.effort:  # a plain "on" keeps the default's effort
            effort = defaults.effort
        return TemplateOptions(
            reasoning=effort,
            reasoning_budget=defaults.reasoning_budget if self.reasoning_budget is None else self.reasoning_budget,
            chat_template_kwargs=(default_keywords | self.keywords) or None,
        )


TEMPLATE_OPTIONS = options_of(TemplateOptions)


def template_options_of(given: Mapping[str, Any]) -> TemplateOptions:
    """Checks those of the given options that are for the template. One that is None counts as left out."""
    names = (name for name in TEMPLATE_OPTIONS if given.get(name) is not None)
    return TemplateOptions(**{name: TEMPLATE_OPTIONS[name].check(name, given[name]) for name in names})


def _as_reasoning(keyword: str, value: object) -> bool | str | None:
    """Returns what one of the reasoning keywords asks for, or None if only the template knows what its value means."""
    if keyword != "reasoning_effort":
        return value if isinstance(value, bool) else None
    if value == "none":
        return False
    return str(value) if value in EFFORTS else None

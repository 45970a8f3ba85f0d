"""Reads the fields by which clients ask for reasoning. Each vendor has its own, and clients send them to any API."""

from typing import Annotated, Any, Literal

import pydantic

from llmrun import Model
from llmrun.config.checks import one_of
from llmrun.config.template_options import EFFORTS, NO_BUDGET
from llmrun.server.http import Body, Json
from llmrun.server.ignored_fields import note_ignored

Budget = Annotated[int, pydantic.Field(ge=NO_BUDGET)]


class Reasoning(Body):
    """Holds the `reasoning` object of the Responses API, and OpenRouter's. A bare flag or effort stands for one."""

    effort: str | bool | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: object) -> object:
        if isinstance(value, bool):
            return {"enabled": value}
        return {"effort": value} if isinstance(value, str) else value


class Thinking(Body):
    """Holds Anthropic's `thinking` object, which DeepSeek and Z.ai take in chat completions too, or a bare flag."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    budget_tokens: Budget | None = None
    display: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: object) -> object:
        if isinstance(value, bool):
            return {"type": "enabled" if value else "disabled"}
        return value


class ReasoningFields(Body):
    """Is a base of each body that has a conversation."""

    reasoning_effort: str | bool | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None  # Qwen's
    include_reasoning: bool | None = None  # vLLM's
    chat_template_kwargs: dict[str, Any] | None = None

    reasoning_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None  # llama-server's
    thinking_budget_tokens: Budget | None = None  # llama-server's
    thinking_token_budget: Budget | None = None  # vLLM's
    thinking_budget: Budget | None = None  # Qwen's

    @property
    def omits_reasoning(self) -> bool:
        """Returns whether the model's reasoning is to be left out of the reply."""
        is_excluded = bool(self.reasoning and self.reasoning.exclude)
        is_hidden = bool(self.thinking and self.thinking.display == "omitted")
        return is_excluded or is_hidden or self.include_reasoning is False

    def reasoning_keywords(self, model: Model) -> Json:
        """Returns the Python API's keywords for the template. A model that can't reason just answers.

        If any field says off, it is off. Otherwise an effort says more than on, and the smallest budget holds.
        """
        asked = {name: level for name, level in self._levels().items() if level is not None}
        if any(asked.values()) and "thinking" not in model.info().capabilities:
            for name in asked:
                note_ignored(name)
            asked = {}
        if False in asked.values():
            level: bool | str | None = False
        else:
            level = next((each for each in asked.values() if each in EFFORTS), True if asked else None)
        return {
            "reasoning": level,
            "reasoning_budget": self._budget(),
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    def _levels(self) -> dict[str, bool | str | None]:
        """Returns what each field asks for: on, off, one of EFFORTS, or None for nothing."""
        reasoning = self.reasoning or Reasoning()
        thinking = self.thinking or Thinking()
        return {
            "reasoning_effort": level_of_effort("reasoning_effort", self.reasoning_effort),
            "reasoning.effort": level_of_effort("reasoning.effort", reasoning.effort),
            "reasoning.enabled": reasoning.enabled,
            "reasoning.max_tokens": True if reasoning.max_tokens else None,
            "thinking": thinking.type and thinking.type != "disabled",
            "enable_thinking": self.enable_thinking,
        }

    def _budget(self) -> int | None:
        """Returns the smallest budget. -1 lifts the model's own only as `reasoning_budget`, and else says nothing."""
        budgets = (
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.thinking_budget,
            self.reasoning and self.reasoning.max_tokens,
            self.thinking and self.thinking.budget_tokens,
        )
        return min((each for each in budgets if isinstance(each, int) and each >= 0), default=self.reasoning_budget)


def level_of_effort(name: str, effort: object) -> bool | str | None:
    """Checks an effort or a flag, and returns it with "none" as False. None and the words for a default give None."""
    if isinstance(effort, bool):
        return effort
    if effort in (None, "", "default", "auto"):
        return None
    level = one_of(name, effort, ("none", "off", "on", *EFFORTS))
    return level if level in EFFORTS else level == "on"

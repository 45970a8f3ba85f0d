"""Sizes the steps that a prompt shares with other requests, so that chunked prefill doesn't stall the streams.

Such a step is kept to about 0.3 s, or on a slow device to about twice the time of 32 tokens.
"""

_LEAST_TOKENS = 32  # below this, kernels get slow per token
_STALL_S = 0.3
# If a step of _LEAST_TOKENS already takes longer, most of its cost is fixed, as when weights are uploaded for each.
# Then a step may take this many times as long.
_STALL_IN_LEAST_STEPS = 2.2


class PrefillBudget:
    """Learns from the steps that read prompts. `tokens` is the most that the next shared step may have."""

    def __init__(self, predicted_token_s: float = 0) -> None:
        self._predicted_token_s = predicted_token_s
        self.tokens = _LEAST_TOKENS  # a power of two, since each new size of step costs a worker round trips
        self._least_step_s = 0.0
        self._prompt_tokens = 0
        self._prompt_s = 0.0

    @property
    def prompt_token_s(self) -> float:
        """Returns the mean time that a token of a prompt has taken, or before any has, the predicted one."""
        return self._prompt_s / self._prompt_tokens if self._prompt_tokens else self._predicted_token_s

    def observe_wait(self, seconds: float) -> None:
        """Counts a wait between steps for one that was not awaited, as when a checkpoint is copied after it."""
        self._prompt_s += seconds

    def observe(self, tokens: int, seconds: float, was_awaited: bool, stages: float = 1) -> None:
        """Learns from a step with a prompt, of which `stages` can overlap. If not awaited, its time says little."""
        self._prompt_tokens += tokens
        self._prompt_s += seconds / stages
        if not was_awaited or tokens < _LEAST_TOKENS:
            return
        if tokens < 2 * _LEAST_TOKENS:
            self._least_step_s = seconds * _LEAST_TOKENS / tokens
        limit_s = max(_STALL_S, _STALL_IN_LEAST_STEPS * self._least_step_s)
        affordable = max(_LEAST_TOKENS, int(tokens * limit_s / max(seconds, 1e-6)))
        self.tokens = 1 << (affordable.bit_length() - 1)  # rounded down to a power of two

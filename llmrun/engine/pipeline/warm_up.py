"""Times a few steps when a model has been loaded, so that its first request is pipelined as well as any."""

import os

from llmrun.config.pieces import ATTENTION_TILE_TOKENS
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.types.batch import Span, StepTiming

DEPTH_VARIABLE = "_LLMRUN_PIPELINE_DEPTH"  # sets the policy's `fixed_depth`

_GROWTH = 4
_UNNOTICED_S = 1.5  # that one more step may add to a load
_LEAST_LARGEST_TOKENS = 16  # a CPU's kernels for a few tokens say little about those for many
_LARGEST_IN_SINGLE_STEPS = 2.5  # a step that takes this much longer than one token's shows the cost of a token


def measured_policy(runner: ModelRunner, most_tokens: int, vocabulary_size: int) -> PipelinePolicy:
    """Returns a policy that has seen a step of decoding and some pieces of a prompt. It leaves the pool empty."""

    def timing_of(tokens: int, outputs: int) -> StepTiming:
        inputs = [index % vocabulary_size for index in range(tokens)]  # equal tokens would all pick the same experts
        timing = runner.submit([Span(0, 0, inputs, outputs, top_logits_suffice=True)]).result().timing
        runner.clear()
        assert timing
        return timing

    policy = PipelinePolicy(int(os.environ.get(DEPTH_VARIABLE, 0)))
    policy.observe_decode(1, timing_of(1, outputs=1))
    single = timing_of(1, outputs=0)
    policy.observe_prompt(1, single)
    tokens = 1
    latency_s = single.latency_s
    while tokens * _GROWTH <= most_tokens and _is_worth_more(tokens, latency_s, single.latency_s):
        tokens *= _GROWTH
        timing = timing_of(tokens, outputs=0)
        policy.observe_prompt(tokens, timing)
        latency_s = timing.latency_s
    if tokens >= _LEAST_LARGEST_TOKENS:  # where a few tokens are nearly free, the line between these sizes is too flat
        policy.observe_prompt(tokens // 2, timing_of(tokens // 2, outputs=0))
    return policy


def _is_worth_more(tokens: int, latency_s: float, single_s: float) -> bool:
    """Tells whether a larger step should be timed, after one of that many tokens."""
    if tokens < _LEAST_LARGEST_TOKENS or latency_s < _LARGEST_IN_SINGLE_STEPS * single_s:
        return True
    # A CPU has a faster kernel for attention from this size on, which nothing would lead the policy to try.
    return tokens < ATTENTION_TILE_TOKENS and latency_s * _GROWTH < _UNNOTICED_S

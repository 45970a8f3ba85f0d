"""Says what a drafter costs its model, by two plans: one with it and one without.

Memory decides first, since it has no noise. No drafter that llmrun has found may cost any context or another worker.
"""

from llmrun.planning.search.sequence_count import USUAL_SLOTS
from llmrun.types.plans import Plan, Predicted

# A head writes two or three tokens a step. It gains far less where the CPU computes, as it does if weights move there.
_MOST_SLOWDOWN_FOR_A_HEAD = 1.15
# Of a draft model's tokens on prose. It is on the low side, since the model takes memory whether or not it drafts.
_ACCEPTANCE_RATE = 0.6
_LEAST_GAIN = 1.25
_LONGEST_DRAFT = 8


def any_cost(plan: Plan, plain: Plan) -> str | None:
    """Returns what the plan lacks that the plain one has, as words to follow "it would", or None."""
    if cost := _cost_in_reach(plan, plain):
        return cost
    if _blocks_off_their_devices(plan, plain):
        return "push some of the model's weights to another device"
    if plan.ubatch_size < plain.ubatch_size:
        return f"leave room for a ubatch of only {plan.ubatch_size}"
    if plan.parallel < min(plain.parallel, USUAL_SLOTS):
        return f"leave room for {plan.parallel} of {plain.parallel} slots"
    return None


def cost_above_a_heads_gain(plan: Plan, plain: Plan) -> str | None:
    """Returns a cost that no head makes up for, as words to follow "it would", or None."""
    if cost := _cost_in_reach(plan, plain):
        return cost
    if not _blocks_off_their_devices(plan, plain):
        return None
    if plan.predicted and plain.predicted:
        slowdown = plain.predicted.decode_tokens_per_s / plan.predicted.decode_tokens_per_s
        return f"make each step {slowdown:.1f} times as long" if slowdown > _MOST_SLOWDOWN_FOR_A_HEAD else None
    return "push some of the model's weights to the CPU"


def draft_model_pays(target: Predicted, draft: Predicted) -> bool:
    """Tells whether some length of draft would write clearly faster than none."""
    step_s = 1 / target.decode_tokens_per_s
    token_s = 1 / draft.decode_tokens_per_s + 1 / target.prefill_tokens_per_s  # to draft and to verify one
    for length in range(1, _LONGEST_DRAFT + 1):
        tokens = sum(_ACCEPTANCE_RATE**place for place in range(length + 1))
        if tokens * step_s >= _LEAST_GAIN * (step_s + length * token_s):
            return True
    return False


def _cost_in_reach(plan: Plan, plain: Plan) -> str | None:
    if plan.context < plain.context:
        return f"shorten the context from {plain.context} to {plan.context} tokens, as -c {plan.context} does"
    if len(plan.recipe.workers) > len(plain.recipe.workers):
        return "need another worker"
    return None


def _blocks_off_their_devices(plan: Plan, plain: Plan) -> bool:
    blocks = {device.name: device.blocks for device in plan.devices}
    has_moved = any(blocks.get(device.name, 0) != device.blocks for device in plain.devices)
    return has_moved or plan.cpu_experts > plain.cpu_experts

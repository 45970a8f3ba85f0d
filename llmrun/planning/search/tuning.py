"""Chooses the CPU's kind of attention, its repacking and its threads, from timings and for the typical turn.

A setting leaves llama.cpp's default only for a clear gain, so that noise decides nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement_cost import SHORT_CHAT, Workload

_LEAST_GAIN = 1.05
_MOST_CHAT_SLOWDOWN = 1.1  # by the settings that suit the typical turn
_LEAST_GAIN_OF_THREADS = 1.1  # of the steps that they compute


class Rates(NamedTuple):
    """The seconds that a unit of work takes in a step of one token, and in a piece of a prompt.

    For weights those are a byte and a mac. For attention both are a mac.
    """

    decode_s: float
    prefill_s: float


class Tuning(NamedTuple):
    flash_attention: bool
    repack: bool


def best_threads(seconds: Mapping[int, float], usual: int) -> int:
    """Returns the number of threads with which a step is quickest, given its time with each."""
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[usual] >= _LEAST_GAIN_OF_THREADS * seconds[best] else usual


def best_tuning(sizes: Sizes, turn: Workload, weights: Mapping[bool, Rates], attention: Mapping[bool, Rates]) -> Tuning:
    """Returns the quickest of the timed settings that hardly slow a short chat.

    The mappings are by whether repacking or flash attention is on.
    """
    tunings = [Tuning(flash, repack) for flash in attention for repack in weights]
    chat_s = {
        each: turn_s(sizes, SHORT_CHAT, weights[each.repack], attention[each.flash_attention]) for each in tunings
    }
    usual = max(tunings)

    def seconds(tuning: Tuning) -> float:
        changes = (not tuning.flash_attention) + (not tuning.repack)
        return turn_s(sizes, turn, weights[tuning.repack], attention[tuning.flash_attention]) * _LEAST_GAIN**changes

    return min((each for each in tunings if chat_s[each] <= _MOST_CHAT_SLOWDOWN * chat_s[usual]), key=seconds)


def turn_s(sizes: Sizes, turn: Workload, weights: Rates, attention: Rates) -> float:
    """Returns the time of a turn with the whole model on the CPU."""
    read_bytes = sum(block.read_bytes + block.expert_read_bytes for block in (*sizes.blocks, sizes.output))
    macs = sum(block.macs + block.expert_macs for block in sizes.blocks)

    def attention_macs(depth: float) -> float:
        return sum(block.attention_macs * min(depth, block.window or depth) for block in sizes.blocks)

    prompt_token_s = macs * weights.prefill_s + attention_macs(turn.prompt_tokens / 2) * attention.prefill_s
    reply_depth = turn.prompt_tokens + turn.reply_tokens / 2
    reply_token_s = read_bytes * weights.decode_s + attention_macs(reply_depth) * attention.decode_s
    return turn.prompt_tokens * prompt_token_s + turn.reply_tokens * reply_token_s

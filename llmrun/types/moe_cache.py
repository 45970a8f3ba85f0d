"""Says which layouts llama.cpp is given its MoE cache for."""

from llmrun.types.layout import Layout


def may_cache_experts(layout: Layout) -> bool:
    """Returns whether a block on a GPU may have its experts in RAM, which takes a tensor override.

    Elsewhere llama.cpp would refuse the cache, or cache nothing and still turn off its pipelining between GPUs.
    """
    return bool(layout.devices) and any(device.kind == "cpu" for _, device in layout.overrides)

"""Tells what kind of memory llama.cpp has given a context, which only its log says."""

import re
from dataclasses import dataclass
from typing import Self

from llmrun.config.context_params import ContextParams
from llmrun.native.model import NativeModel


@dataclass(frozen=True)
class MemoryKind:
    """Holds what the engine must know of a context's memory, beyond the model's own traits."""

    window_cells: int  # of the sliding-window layers' pool, if that is smaller than the context; or 0
    has_partial_states: bool  # whether a checkpoint can be less than a whole sequence
    has_flash_attention: bool
    attends_to_idle_cells: bool  # whether attention passes over the pool up to its last used cell, whoever holds it

    @classmethod
    def of(cls, model: NativeModel, params: ContextParams, log: str) -> Self:
        pools = {name: int(cells) for name, cells in re.findall(r"creating +(\S+) KV cache, size = (\d+)", log)}
        window_cells = 0
        if model.shares_cells and "SWA" in pools and pools["SWA"] < max(pools.values()):
            window_cells = pools["SWA"]
        has_attention = "KV buffer size" in log
        # A loaded window is a copy, even of cells that are shared. Only a pool with a window for each sequence is sure
        # to have room for that.
        has_partial_states = bool(window_cells) if model.window and model.shares_cells else model.recurrent
        has_row_lists = "Flash Attention over K/V rows enabled" in log
        return cls(
            window_cells=window_cells,
            has_partial_states=has_partial_states and has_attention,
            has_flash_attention=params.flash_attention != "off" and "Flash Attention not supported" not in log,
            attends_to_idle_cells=has_attention and model.shares_cells and not has_row_lists,
        )

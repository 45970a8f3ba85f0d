"""Sums a figure of the blocks over runs of them.

`start` and `end` bound a run. They may be arrays, which broadcast, so that the search can price every run at once.
"""

import functools
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.planning.search.model_sizes import Block, Sizes
from llmrun.planning.search.placement import Setup
from llmrun.planning.search.topology import Cluster

Floats = NDArray[np.float64]


class BlockCosts:
    """Holds what the memory model and the time model both need to price a run of blocks under one setup."""

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup) -> None:
        self.sizes = sizes
        self.cluster = cluster
        self.setup = setup
        self._blocks = block_columns(sizes.blocks)
        self._experts_in_ram = np.arange(len(sizes.blocks)) < setup.cpu_experts


@functools.lru_cache(8)
def block_columns(blocks: tuple[Block, ...]) -> Any:
    """Returns a Block whose fields are arrays, with an entry for each of these blocks."""
    columns: list[Any] = [np.array([getattr(block, field.name) for block in blocks], float) for field in fields(Block)]
    return Block(*columns)


def prefix_sums(values: Floats) -> Floats:
    return np.concatenate(([0], np.cumsum(values)))


def between(sums: Floats, start: Any, end: Any) -> Any:
    """Returns the sum over a run of blocks, given the prefix sums."""
    return sums[end] - sums[start]


def graph_nodes(columns: Any, start: Any, end: Any) -> Any:
    """Returns the number of nodes in the graph of a run of blocks."""
    return between(prefix_sums(columns.nodes + columns.views), start, end)

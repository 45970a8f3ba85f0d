"""Defines a sequence's state as it is kept in the host's RAM."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

StateBytes: TypeAlias = NDArray[np.uint8]

NO_BYTES: StateBytes = np.empty(0, np.uint8)


class SequenceState(NamedTuple):
    """A copy of what one sequence held, which any sequence of the same context can load.

    A partial one, in llama.cpp's word, has only the sliding window and the recurrent state. The cells of the layers
    with full attention must then come from a sequence that starts with the same tokens.
    """

    data: StateBytes
    length: int  # in cells
    is_partial: bool
    positions: Sequence[int] | None = None  # of the cells, if they are not their indexes
    head_data: StateBytes = NO_BYTES  # what a draft head needs to go on from it

    @property
    def size_bytes(self) -> int:
        return self.data.size + self.head_data.size

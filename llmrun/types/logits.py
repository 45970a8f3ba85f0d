"""Defines a row of logits, finds its highest ones, and describes a row of which only those have arrived."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]  # one row, with a number for each token of the vocabulary
Indexes: TypeAlias = NDArray[np.intp]

TOP_LOGITS = 256  # of each row, that a paired worker sends where the whole row isn't asked for
TOP_ROW = np.dtype([("tokens", "<u4", TOP_LOGITS), ("logits", "<f4", TOP_LOGITS)])  # their form on the wire

_LANES = 1024


class RowCut(NamedTuple):
    """Says that a row has only its highest logits, and minus infinity in place of the others."""

    floor: float  # no missing logit is higher
    whole_row: Callable[[], Logits]  # fetches it from the worker, after the steps in flight


def top(logits: Logits, count: int) -> Indexes:
    """Returns the indexes of the `count` highest logits, highest first. Of equal logits, the earlier comes first."""
    if count <= _LANES // 2 and len(logits) >= 4 * _LANES:
        # Lane i holds every 1024th logit from i on. The count-th highest of the lanes' maxima is a floor for the
        # answer, and takes one vectorised pass to find.
        in_whole_rows = len(logits) // _LANES * _LANES
        maxima = logits[:in_whole_rows].reshape(-1, _LANES).max(axis=0)
        maxima.partition(-count)
        floor = maxima[-count]
    elif count < len(logits):
        floor = np.partition(logits, -count)[-count]
    else:
        floor = -np.inf
    indexes: Indexes = (logits >= floor).nonzero()[0]
    order: Indexes = (-logits[indexes]).argsort(kind="stable")
    return indexes[order[:count]]

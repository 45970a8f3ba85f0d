"""What a step is made of."""

from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence, to be computed in a step."""

    sequence: int
    start: int
    tokens: Sequence[int]
    outputs: int  # how many of its last tokens get a row of logits

"""What the scheduler and the loop need of a model. `native.context.Context` is the real one."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llmrun.types.batch import Span

Logits = NDArray[np.float32]


class ModelRunner(Protocol):
    def decode(self, spans: Sequence[Span]) -> Logits: ...
    def can_rewind(self, sequence: int, length: int, to: int) -> bool: ...
    def rewind(self, sequence: int, to: int) -> bool: ...
    def fork(self, source: int, target: int) -> None: ...
    def clear(self) -> None: ...

"""Translates the cells that the engine counts into the positions by which llama.cpp removes them."""

from collections.abc import Sequence

from llmrun.types.batch import Batch


class CellPositions:
    """Remembers each cell's position, but only for sequences in which some span gave positions of its own.

    In every other sequence a cell's position is its index. Under M-RoPE, llama.cpp goes by the first section, t.
    """

    def __init__(self) -> None:
        self._by_sequence: dict[int, list[int]] = {}

    def extend(self, spans: Batch) -> None:
        for span in spans:
            if span.positions is not None:
                if span.sequence not in self._by_sequence:
                    self._by_sequence[span.sequence] = list(range(span.start))
                first_section = span.positions if span.positions.ndim == 1 else span.positions[0]
                self._by_sequence[span.sequence] += first_section.tolist()
            elif span.sequence in self._by_sequence:
                self._by_sequence[span.sequence] += range(span.start, span.start + len(span.inputs))

    def cut_position(self, sequence: int, length: int) -> int | None:
        """Returns the position from which to remove cells so that the first `length` stay.

        It returns None if there is no such position, as inside an image, whose cells all have the same one.
        """
        positions = self._by_sequence.get(sequence)
        if positions is None or length == 0:
            return length
        after_last_kept = positions[length - 1] + 1
        if length < len(positions) and positions[length] < after_last_kept:
            return None
        return after_last_kept

    def cut(self, sequence: int, length: int) -> None:
        if length == 0:
            self._by_sequence.pop(sequence, None)
        elif sequence in self._by_sequence:
            del self._by_sequence[sequence][length:]

    def of(self, sequence: int) -> list[int] | None:
        """Returns a copy of the sequence's positions, or None if they are its cells' indexes."""
        positions = self._by_sequence.get(sequence)
        return positions.copy() if positions else None

    def replace(self, sequence: int, positions: Sequence[int] | None) -> None:
        self._by_sequence.pop(sequence, None)
        if positions:
            self._by_sequence[sequence] = list(positions)

    def fork(self, source: int, target: int) -> None:
        self.replace(target, self._by_sequence.get(source))

    def clear(self) -> None:
        self._by_sequence.clear()

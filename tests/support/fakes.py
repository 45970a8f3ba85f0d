"""Provides a model without weights, which fails wherever llama.cpp would, and a vocabulary of bytes."""

import hashlib
import itertools
import pickle
import zlib
from array import array
from types import SimpleNamespace

import numpy as np

from llmrun.errors import ModelError
from llmrun.types.batch import StepOutput
from llmrun.types.logits import RowCut
from llmrun.types.sequence_state import SequenceState


class FakeVocabulary:
    size = 257
    end_tokens = frozenset({256})
    suppressed_tokens = frozenset()

    def piece(self, token):
        return (b"<end>", True) if token == 256 else (bytes([token]), False)

    def tokenize(self, text, *, parse_special=True):
        return list(text.encode())


def fake_logits(tokens):
    """Depends on every token, so that any wrong cell in a cache shows. Few tokens are likely, so that they repeat."""
    logits = np.random.default_rng(zlib.crc32(array("i", tokens))).normal(size=FakeVocabulary.size).astype(np.float32)
    logits[ord("a") : ord("f")] += 5
    return logits


def erring(logits, share):
    """Returns the logits of a draft model, which disagrees after that share of all texts."""

    def draft_logits(tokens):
        row = logits(tokens)
        return row if zlib.crc32(array("i", [*tokens, 0])) % 1000 >= 1000 * share else np.roll(row, 7)

    return draft_logits


class FakeHandle:
    """A step that ends once the runner's `delay` of later ones have been submitted, or the loop waits for it."""

    _is_owned = False

    def __init__(self, runner, output):
        self._runner = runner
        self._output = output
        self._ends_at = len(runner.steps) + runner.delay
        runner.in_flight.append(self)

    @property
    def is_ready(self):
        return len(self._runner.steps) >= self._ends_at

    def when_ready(self, callback):
        self._ends_at = 0
        callback()

    def borrow(self):
        return self._output if self._is_owned else self._take()

    def result(self):
        output = self.borrow()
        self._is_owned = True
        return output

    def _take(self):
        assert self._runner.in_flight.pop(0) is self
        return self._output


class FakeRunner:
    """A `ModelRunner`. A cell is its number and its token, and forked sequences share cells.

    With a `window`, it can rewind only into its latest step. A whole state takes a byte a cell, and a partial one 8.
    """

    def __init__(self, sequences, capacity, budget, recurrent=False, logits=fake_logits, window=False):
        self.window = window
        self.has_partial_states = recurrent or window
        self.snapshots = 0
        self._snapshot_starts = {}
        self._undone = set()
        self.slow_forks = 0
        self.loads_fail = False
        self.saves = []
        self._last_starts = {}
        self.logits = logits
        self.on_step = None
        self.cells = [[] for _ in range(sequences)]
        self.capacity = capacity
        self.budget = budget
        self.recurrent = recurrent
        self.steps = []
        self.is_open = True
        self._numbers = itertools.count()
        self._lent = np.empty(0)
        self.delay = 0  # how many later steps may be submitted before one ends unasked
        self.timing_of = lambda spans: None
        self.top_logits = 0  # if it is set, rows have only that many where their spans allow it
        self.in_flight = []

    @property
    def tokens(self):
        return [[token for _, token in cells] for cells in self.cells]

    @property
    def used(self):
        return len(set().union(*self.cells))

    @property
    def computed(self):
        return sum(len(span.inputs) for step in self.steps for span in step)

    def submit(self, spans):
        assert self.is_open and 0 < sum(len(span.inputs) for span in spans) <= self.budget
        assert len({span.sequence for span in spans}) == len(spans)
        self.steps.append(spans)
        self._last_starts = {span.sequence: span.start for span in spans}
        lengths = {len(span.inputs) for span in spans}
        has_snapshots = len(lengths) == 1 and max(lengths) <= self.snapshots + 1
        self._snapshot_starts = self._last_starts.copy() if has_snapshots else {}
        self._undone -= self._last_starts.keys()
        for span in spans:
            assert len(span.inputs) and span.start == len(self.cells[span.sequence])
            tokens = span.inputs[:, 0].tolist() if isinstance(span.inputs, np.ndarray) else span.inputs
            self.cells[span.sequence] += [(next(self._numbers), token) for token in tokens]
        assert self.used <= self.capacity
        if self.on_step:
            self.on_step(sum(len(span.inputs) for span in spans))
        self._lent.fill(np.nan)  # as llama.cpp overwrites the logits that were borrowed
        output = self._output(spans)
        self._lent = output.logits.copy()
        return FakeHandle(self, output if self.delay else output._replace(logits=self._lent))

    def _output(self, spans):
        """A hidden row has just its token, which for a row of an image is 0."""
        rows = []
        for span in spans:
            tokens = [token for _, token in self.cells[span.sequence]]
            for end in range(len(tokens) - span.outputs, len(tokens)):
                rows.append(self.logits(tokens[: end + 1]))
        hidden = {span.sequence: _hidden_rows(span) for span in spans}
        may_cut = self.top_logits and all(span.top_logits_suffice for span in spans if span.outputs)
        cuts = [self._cut(row) for row in rows] if may_cut else ()
        return StepOutput(np.array(rows), hidden, cuts=cuts, timing=self.timing_of(spans))

    def _cut(self, row):
        whole = row.copy()
        floor = np.sort(row)[-self.top_logits]
        row[row < floor] = -np.inf
        return RowCut(floor, lambda: whole)

    def can_rewind(self, sequence, length, to):
        assert self.is_open and length == len(self.cells[sequence])
        if to in (0, length):
            return True
        return not self.recurrent and (not self.window or to >= self._last_starts.get(sequence, length))

    def rewind(self, sequence, to):
        assert self.can_rewind(sequence, len(self.cells[sequence]), to)
        del self.cells[sequence][to:]
        return True

    def undo(self, sequence, to):
        if to <= self._snapshot_starts.pop(sequence, to):
            return False
        del self.cells[sequence][to:]
        self._undone.add(sequence)
        return True

    def is_quick_to_fork(self, sequence):
        return sequence not in self._undone or not self.cells[sequence]

    def fork(self, source, target):
        assert self.is_open and not self.cells[target]
        self.slow_forks += not self.is_quick_to_fork(source)
        self._undone -= {source, target}
        self._snapshot_starts.pop(source, None)
        self._snapshot_starts.pop(target, None)
        self.cells[target] = self.cells[source].copy()
        self._last_starts.pop(target, None)
        if source in self._last_starts:
            self._last_starts[target] = self._last_starts[source]

    def state_bytes(self, sequence, *, partial):
        assert self.is_open and (self.has_partial_states or not partial)
        return 8 if partial else len(self.cells[sequence])

    def save(self, sequence, length, *, partial):
        assert self.state_bytes(sequence, partial=partial) and length == len(self.cells[sequence])
        tokens = bytes(self.tokens[sequence])
        self.saves.append("partial" if partial else "whole")
        return SequenceState(np.frombuffer(_digest(tokens) if partial else tokens, np.uint8), length, partial)

    def load(self, sequence, state):
        assert self.is_open
        self._last_starts = {}
        if self.loads_fail:
            self.cells[sequence] = []
        elif state.is_partial:
            del self.cells[sequence][state.length :]
            assert _digest(bytes(self.tokens[sequence])) == state.data.tobytes()
        else:
            assert not self.cells[sequence]
            self.cells[sequence] = [(next(self._numbers), token) for token in state.data.tolist()]
            assert self.used <= self.capacity
        return not self.loads_fail

    def clear(self):
        self.cells = [[] for _ in self.cells]


class FakeHead(FakeRunner):
    """An MTP head's runner. It checks that each token comes with the row of the token before it, or with zeros."""

    def __init__(self, sequences, capacity, budget, logits):
        super().__init__(sequences, capacity, budget, logits=logits)
        self.unknown_rows = 0

    def submit(self, spans):
        for span in spans:
            assert span.outputs in (0, len(span.inputs))
            before = [self.tokens[span.sequence][-1] if span.start else 0, *span.inputs[:-1]]
            for token, (row,) in zip(before, span.hidden_inputs, strict=True):
                assert row in (token, 0)
                self.unknown_rows += row != token
        output = super().submit(spans).result()
        output = output._replace(hidden={sequence: rows[-1:] for sequence, rows in output.hidden.items()})
        return SimpleNamespace(borrow=lambda: output)


def _hidden_rows(span):
    is_image = isinstance(span.inputs, np.ndarray)
    return np.zeros(span.inputs.shape, np.float32) if is_image else np.array(span.inputs, np.float32)[:, None]


def _digest(tokens):
    return hashlib.blake2s(tokens, digest_size=8).digest()


class FakeDeviceCache:
    """The `DeviceCache` of a `FakeRunner`."""

    def __init__(self, runner):
        self.runner = runner
        self.has_room = True
        self.save_s = 0

    def release(self):
        assert not self.runner.in_flight
        self.runner.clear()
        self.runner.is_open = False

    def take(self):
        if not self.has_room:
            raise ModelError("no room")
        self.runner.is_open = True

    def content_bytes(self):
        return self.runner.used

    def saving_s(self, size_bytes, ranges):
        return self.save_s

    def save(self, file):
        pickle.dump(self.runner.cells, file)
        return True

    def restore(self, file):
        file.seek(0)
        self.runner.cells = pickle.load(file)
        return True

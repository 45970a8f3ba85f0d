"""Runs the steps of each kind of draft head: reading the model's hidden rows into its KV cache, and drafting.

A head's cell has the position of the model's cell that it stands for. In a step, either every input has outputs or none
has, since llama.cpp's graphs for most heads give the first rows of a step whichever were asked for.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from llmrun.config.heads import Head, HeadKind
from llmrun.engine.model_runner import ModelRunner
from llmrun.types.batch import Rows, Span, hidden_inputs_of
from llmrun.types.logits import Logits


class HeadRunner(ModelRunner, Protocol):
    """A head's context. `native.context.Context` is the real one."""

    def encode(self, rows: Rows) -> Rows:
        """Returns what an EAGLE-3 head makes of the model's hidden rows."""


class Unread(NamedTuple):
    """Consecutive cells of one sequence that the model has computed, and that the head has yet to read."""

    sequence: int
    start: int
    tokens: list[int]
    rows: list[Logits]  # the hidden row of the cell before the first, and then that of each cell


class LastCell(NamedTuple):
    """The end of a sequence that the head has read."""

    length: int
    row: Logits


class DraftOrder(NamedTuple):
    """Asks for the tokens that follow a sequence's cells and the token that was drawn after them."""

    sequence: int
    last_token: int
    length: int
    guess: Callable[[Logits, int], int | None]  # draws the token that many after the next, unless no logit is finite


class HeadSteps(abc.ABC):
    """Makes a head's steps. Each call's cells must fit into one step."""

    def __init__(self, head: Head, runner: HeadRunner, mask_token: int) -> None:
        self.runner = runner
        self.keeps_cells = head.kind.keeps_cells
        self._mask_token = mask_token

    @abc.abstractmethod
    def read(self, unread: Sequence[Unread]) -> None:
        """Adds these cells to the head's cache."""

    @abc.abstractmethod
    def draft(self, orders: Sequence[DraftOrder], ends: Sequence[LastCell]) -> list[list[int]]:
        """Returns each order's draft. The caller must remove the cells that this adds after its end."""

    @abc.abstractmethod
    def steps_for(self, count: int) -> int:
        """Returns how many steps a draft of that length takes."""


def head_steps(head: Head, runner: HeadRunner, mask_token: int) -> HeadSteps:
    kinds: dict[HeadKind, type[HeadSteps]] = {
        HeadKind.MTP: _MtpSteps,
        HeadKind.ASSISTANT: _AssistantSteps,
        HeadKind.EAGLE3: _Eagle3Steps,
        HeadKind.DFLASH: _DFlashSteps,
    }
    return kinds[head.kind](head, runner, mask_token)


class _MtpSteps(HeadSteps):
    """A cell holds a token and the hidden row of the cell before it. Within a draft, that row is the head's own."""

    def read(self, unread: Sequence[Unread]) -> None:
        spans = self._prepared([_paired(each.sequence, each.start, each.tokens, each.rows[:-1], 0) for each in unread])
        if spans:
            self.runner.submit(spans)

    def draft(self, orders: Sequence[DraftOrder], ends: Sequence[LastCell]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in orders]
        first_spans = [
            _paired(order.sequence, end.length, [order.last_token], [end.row], 1)
            for order, end in zip(orders, ends, strict=True)
        ]
        spans = dict(enumerate(self._prepared(first_spans)))
        while spans:
            output = self.runner.submit(list(spans.values())).borrow()
            next_spans = {}
            for (index, span), logits in zip(spans.items(), output.logits, strict=True):
                draft = drafts[index]
                token = orders[index].guess(logits, len(draft))
                if token is None:
                    continue
                draft.append(token)
                if len(draft) < orders[index].length:
                    start = span.start + 1 if self.keeps_cells else span.start
                    next_spans[index] = _paired(span.sequence, start, [token], output.hidden[span.sequence], 1)
            spans = next_spans
        return drafts

    def steps_for(self, count: int) -> int:
        return count

    def _prepared(self, spans: list[Span]) -> list[Span]:
        """Returns spans of the model's hidden rows as the head takes them."""
        return spans


class _AssistantSteps(_MtpSteps):
    """Gemma 4's head attends to the model's own cells, so it reads only the last row, and stays at one position."""

    def read(self, unread: Sequence[Unread]) -> None:
        pass


class _Eagle3Steps(_MtpSteps):
    """An EAGLE-3 head first encodes the model's rows, and has no cell for a text's first token."""

    def _prepared(self, spans: list[Span]) -> list[Span]:
        encoded = self.runner.encode(hidden_inputs_of(spans))
        prepared = []
        for span in spans:
            rows, encoded = np.split(encoded, [len(span.inputs)])
            skipped = 0 if span.start else 1
            if len(span.inputs) > skipped:
                inputs = span.inputs[skipped:]
                prepared.append(span._replace(start=span.start + skipped, inputs=inputs, hidden_inputs=rows[skipped:]))
        return prepared


class _DFlashSteps(HeadSteps):
    """A cell holds the model's hidden row alone. One step fills in a draft of mask tokens, which see each other."""

    def read(self, unread: Sequence[Unread]) -> None:
        self.runner.submit([Span(each.sequence, each.start, np.stack(each.rows[1:]), 0) for each in unread])

    def draft(self, orders: Sequence[DraftOrder], ends: Sequence[LastCell]) -> list[list[int]]:
        spans = []
        for order, end in zip(orders, ends, strict=True):
            inputs = [order.last_token, *[self._mask_token] * order.length]
            spans.append(Span(order.sequence, end.length, inputs, len(inputs), top_logits_suffice=True))
        rows = self.runner.submit(spans).borrow().logits
        drafts = []
        for order in orders:
            own_rows, rows = np.split(rows, [1 + order.length])
            tokens = [order.guess(logits, ahead) for ahead, logits in enumerate(own_rows[1:])]
            drafts.append([] if None in tokens else [token for token in tokens if token is not None])
        return drafts

    def steps_for(self, count: int) -> int:
        return 1


def _paired(sequence: int, start: int, tokens: list[int], rows: Sequence[Logits] | Rows, outputs: int) -> Span:
    return Span(sequence, start, tokens, outputs, hidden_inputs=np.asarray(rows), top_logits_suffice=True)

"""A model without weights, which fails wherever llama.cpp would, and a vocabulary in which a token is a byte."""

import zlib

import numpy as np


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
    logits = np.random.default_rng(zlib.crc32(bytes(tokens))).normal(size=FakeVocabulary.size).astype(np.float32)
    logits[ord("a") : ord("f")] += 5
    return logits


class FakeRunner:
    def __init__(self, sequences, capacity, budget, recurrent=False):
        self.cells = [[] for _ in range(sequences)]
        self.capacity, self.budget, self.recurrent = capacity, budget, recurrent
        self.steps = []

    def decode(self, spans):
        assert 0 < sum(len(span.tokens) for span in spans) <= self.budget
        assert len({span.sequence for span in spans}) == len(spans)
        self.steps.append(spans)
        for span in spans:
            assert span.tokens and span.start == len(self.cells[span.sequence])
            self.cells[span.sequence] += span.tokens
        assert sum(map(len, self.cells)) <= self.capacity
        return [fake_logits(self.cells[span.sequence]) for span in spans if span.wants_logits]

    def can_rewind(self, sequence, length, to):
        assert length == len(self.cells[sequence])
        return not self.recurrent or to in (0, length)

    def rewind(self, sequence, to):
        assert self.can_rewind(sequence, len(self.cells[sequence]), to)
        del self.cells[sequence][to:]
        return True

    def fork(self, source, target):
        assert not self.cells[target]
        self.cells[target] = self.cells[source].copy()

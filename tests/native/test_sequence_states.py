"""Forks, rewinds and saved states give the logits of a cold run, in a window pool without a cell to spare."""

import contextlib
import random
from dataclasses import replace

import numpy as np
import pytest

from llmrun import EngineError, ModelParams
from llmrun.native.context import Context
from llmrun.native.model import NativeModel
from llmrun.native.window_pool import WindowPool
from llmrun.types.batch import Span
from llmrun.types.layout import Layout
from tests.native.test_context import PARAMS
from tests.support import tiny

WINDOW = 80
UBATCH = 16
TIGHT = replace(PARAMS, context=2048, parallel=3, sequences=3, batch_size=UBATCH, ubatch_size=UBATCH, outputs=UBATCH)


@pytest.fixture
def contexts(tmp_path):
    """Gives two contexts on one tiny model. Three windows and a ubatch are exactly the 256 cells of their pools."""
    with contextlib.ExitStack() as stack:

        def make(kind, params=TIGHT):
            metadata = {f"{tiny.KINDS[kind][0]}.attention.sliding_window": WINDOW} if "sliding" in kind else {}
            path = tiny.write(kind, tmp_path / "m.gguf", metadata=metadata)
            model = stack.enter_context(contextlib.closing(NativeModel(path, ModelParams(), Layout((), (), 0, ()))))
            return [stack.enter_context(contextlib.closing(Context(model, params))) for _ in range(2)]

        yield make


def read(context, sequence, start, tokens):
    """Returns the logits after the last token."""
    for begin in range(0, len(tokens), UBATCH):
        logits = context.decode([Span(sequence, start + begin, tokens[begin : begin + UBATCH], 1)]).logits
    return logits[0]


def assert_as_cold(logits, cold, tokens):
    cold.clear()
    np.testing.assert_allclose(logits, read(cold, 0, 0, tokens), atol=0.01)  # the CPU's GELU is a table of f16


def fork_and_grow_apart(context):
    tokens = list(random.Random(0).randbytes(300))
    read(context, 0, 0, tokens)
    for sequence in (1, 2):
        context.fork(0, sequence)
    for start in range(300, 500, 5):
        logits = context.decode([Span(sequence, start, [sequence] * 5, 1) for sequence in range(3)]).logits
    return {sequence: (row, tokens + [sequence] * 200) for sequence, row in enumerate(logits)}


@pytest.mark.parametrize("kind", ["sliding", "hybrid-sliding"])
def test_forks_that_grow_apart_do_not_jam_the_window_pool(contexts, kind, monkeypatch, capfd):
    context, cold = contexts(kind)
    assert context.kind.window_cells == 3 * WINDOW + UBATCH
    capfd.readouterr()
    for logits, tokens in fork_and_grow_apart(context).values():
        assert_as_cold(logits, cold, tokens)
    assert not capfd.readouterr().err

    context.clear()
    monkeypatch.setattr(WindowPool, "_trim", lambda *_: None)
    with pytest.raises(EngineError, match="the KV pool is full"):
        fork_and_grow_apart(context)


@pytest.mark.parametrize("kind", ["sliding", "hybrid-sliding", "hybrid", "recurrent"])
def test_any_order_of_forks_rewinds_saves_and_loads_gives_cold_logits(contexts, kind):
    context, cold = contexts(kind)
    rng = random.Random(1)
    held = [[] for _ in range(3)]
    saved = []
    done = set()
    for _ in range(90):
        sequence, other = rng.sample(range(3), 2)
        action = rng.choice(["grow", "grow", "fork", "rewind", "save", "load", "load"])
        if action == "fork" and held[other]:
            context.rewind(sequence, 0)
            context.fork(other, sequence)
            held[sequence] = held[other].copy()
        elif action == "rewind" and (length := len(held[sequence])) > 30:
            to = length - rng.choice([1, 10, 30])
            if context.can_rewind(sequence, length, to):
                assert context.rewind(sequence, to)
                del held[sequence][to:]
        elif action == "save" and held[sequence]:
            partial = context.has_partial_states and rng.random() < 0.6
            saved.append((held[sequence].copy(), context.save(sequence, len(held[sequence]), partial=partial)))
        elif action == "load":
            usable = [each for each in saved if not each[1].is_partial or held[other][: len(each[0])] == each[0]]
            if usable:
                tokens, state = rng.choice(usable)
                context.rewind(sequence, 0)
                if state.is_partial:
                    context.fork(other, sequence)
                assert context.load(sequence, state)
                held[sequence] = tokens.copy()
                done.add(state.is_partial)
        if len(held[sequence]) > 400:
            context.rewind(sequence, 0)
            held[sequence] = []
        more = list(rng.randbytes(rng.choice([1, 20, 90])))
        logits = read(context, sequence, len(held[sequence]), more)
        held[sequence] += more
        if action != "grow":
            assert_as_cold(logits, cold, held[sequence])
    assert done == {False, context.has_partial_states}


def test_a_damaged_state_leaves_the_sequence_empty(contexts):
    context, cold = contexts("hybrid-sliding")
    read(context, 0, 0, [1] * 100)
    state = context.save(0, 100, partial=True)
    assert not context.load(0, state._replace(data=state.data[:-50]))
    assert_as_cold(read(context, 0, 0, [2] * 20), cold, [2] * 20)


@pytest.mark.parametrize(
    ("kind", "changes", "has_partial_states", "attends_to_idle_cells"),
    [
        ("llama", {}, False, True),
        ("llama", {"flash_attention": "auto", "cache_type_k": "f16", "cache_type_v": "f16"}, False, False),
        ("recurrent", {}, False, False),
        ("hybrid", {}, True, True),
        ("sliding", {}, True, True),
        ("sliding", {"context": 256}, False, True),  # a copied window might not fit
    ],
)
def test_the_kind_of_memory_is_known(contexts, kind, changes, has_partial_states, attends_to_idle_cells):
    found = contexts(kind, replace(TIGHT, **changes))[0].kind
    assert (found.has_partial_states, found.attends_to_idle_cells) == (has_partial_states, attends_to_idle_cells)

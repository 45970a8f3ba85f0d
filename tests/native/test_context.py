"""What a batch can carry reaches llama.cpp, and what comes back belongs to the caller. The models are tiny and real."""

import contextlib

import gguf
import numpy as np
import pytest

from llmrun import EngineError, ModelParams
from llmrun.config.context_params import ContextParams
from llmrun.native.context import Context
from llmrun.native.model import NativeModel
from llmrun.types.batch import Span
from llmrun.types.layout import Layout
from tests.support import tiny

PARAMS = ContextParams(
    context=256,
    parallel=4,
    sequences=4,
    outputs=32,
    batch_size=64,
    ubatch_size=64,
    threads=1,
    flash_attention="off",
    cache_type_k="f32",
    cache_type_v="f32",
)
TEXT = list(b"Hello, world")
OTHER = list(b"Goodbye")

WIDTH = tiny.WIDTH
MROPE = {"rope.dimension_sections": [6, 5, 5, 0]}
HEAD_NORMS = {"attn_q_norm.weight": (tiny.HEAD,), "attn_k_norm.weight": (tiny.HEAD,)}
QWEN3_BLOCK = tiny.KINDS["llama"][2][0] | HEAD_NORMS
KINDS = {"mrope": ("qwen3vl", MROPE, [QWEN3_BLOCK])}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a context on a tiny model of some kind, and the model's tensors by name."""
    monkeypatch.setattr(tiny, "KINDS", tiny.KINDS | KINDS)
    with contextlib.ExitStack() as stack:

        def load(kind):
            path = tiny.write(kind, tmp_path / f"{kind}.gguf")
            model = stack.enter_context(contextlib.closing(NativeModel(path, ModelParams(), Layout((), (), 0, ()))))
            context = stack.enter_context(contextlib.closing(Context(model, PARAMS)))
            return context, {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}

        yield load


def alone(context, *spans):
    """Returns the logits of the last span, after computing the spans one by one in an empty pool."""
    context.clear()
    outputs = [context.decode([span]) for span in spans]
    context.clear()
    return outputs[-1].logits


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)  # another batch shape rounds differently


def differ(a, b):
    return np.abs(a - b).max() > 0.05


def positions(*values):
    return np.array(values, np.int32)


def image(tensors, start, position):
    """Returns a span of six cells in two rows of three, placed as M-RoPE places an image."""
    t = [position] * 6
    y = [position + row for row in (0, 0, 0, 1, 1, 1)]
    x = [position + column for column in (0, 1, 2, 0, 1, 2)]
    return Span(0, start, tensors["token_embd.weight"][:6], 1, positions(t, y, x, [0] * 6))


@pytest.mark.parametrize("kind", ["llama", "hybrid", "mrope"])
def test_rows_of_the_token_embedding_give_the_logits_of_the_tokens(load, kind):
    context, tensors = load(kind)
    table = tensors["token_embd.weight"]
    expected = alone(context, Span(0, 0, TEXT, len(TEXT)))
    np.testing.assert_array_equal(alone(context, Span(0, 0, table[TEXT], len(TEXT))), expected)
    assert differ(alone(context, Span(0, 0, table[TEXT[::-1]], len(TEXT))), expected)
    assert_close(alone(context, Span(0, 0, table[TEXT[:5]], 0), Span(0, 5, TEXT[5:], 1)), expected[-1:])


@pytest.mark.parametrize("kind", ["llama", "mrope", "hybrid-sliding"])
def test_a_batch_that_takes_several_calls_gives_its_rows_in_order(load, kind):
    context, tensors = load(kind)
    table = tensors["token_embd.weight"]
    batch = [Span(2, 0, table[TEXT], 2), Span(0, 0, OTHER, 1), Span(3, 0, TEXT, 0), Span(1, 0, table[OTHER[:3]], 3)]
    expected = np.concatenate([alone(context, span) for span in batch if span.outputs])
    assert_close(context.decode(batch).logits, expected)


def test_tokens_are_computed_at_their_own_positions(load):
    context, _ = load("mrope")
    plain = alone(context, Span(0, 0, [1, 2, 3, 4], 1))
    np.testing.assert_array_equal(alone(context, Span(0, 0, [1, 2, 3, 4], 1, positions(0, 1, 2, 3))), plain)
    # Rotary attention sees only distances.
    assert_close(alone(context, Span(0, 0, [1, 2, 3, 4], 1, positions(50, 51, 52, 53))), plain)
    spread = alone(context, Span(0, 0, [1, 2, 3, 4], 1, positions(0, 1, 2, 9)))
    assert differ(spread, plain)
    assert_close(alone(context, Span(0, 0, [1, 2, 3], 0), Span(0, 3, [4], 1, positions(9))), spread)


@pytest.mark.parametrize("section", range(3))
def test_each_section_of_an_images_positions_counts(load, section):
    context, tensors = load("mrope")
    span = image(tensors, start=0, position=0)
    moved = span.positions.copy()
    moved[section, -1] += 4
    assert differ(alone(context, span._replace(positions=moved)), alone(context, span))


def test_two_images_in_one_batch_keep_their_own_positions(load):
    context, tensors = load("mrope")
    first = image(tensors, start=0, position=0)
    second = first._replace(sequence=1, positions=first.positions[[0, 2, 1, 3]])
    expected = np.concatenate([alone(context, first), alone(context, second)])
    assert_close(context.decode([first, second]).logits, expected)


def test_rewinding_counts_cells_where_positions_are_not_indexes(load):
    context, tensors = load("mrope")
    start = [Span(0, 0, [1, 2], 0), image(tensors, start=2, position=2)]
    expected = alone(context, *start, Span(0, 8, [3, 9], 1, positions(5, 6)))
    for span in [*start, Span(0, 8, [3, 4, 5], 0, positions(5, 6, 7))]:
        context.decode([span])
    context.fork(0, 1)

    assert [to for to in range(12) if context.can_rewind(1, 11, to)] == [0, 1, 2, 8, 9, 10, 11]
    assert not context.rewind(1, 5)
    assert context.rewind(1, 9)
    assert_close(context.decode([Span(1, 9, [9], 1, positions(6))]).logits, expected)

    assert context.rewind(1, 0)
    context.decode([Span(1, 0, TEXT, 0)])
    assert context.can_rewind(1, len(TEXT), 5)


def test_an_output_survives_later_steps_whether_or_not_it_was_read(load):
    context, _ = load("llama")
    expected = alone(context, Span(0, 0, TEXT, 1)).copy()
    read = context.submit([Span(0, 0, TEXT, 1)]).result()
    unread = context.submit([Span(1, 0, TEXT, 1)])
    other = context.submit([Span(2, 0, OTHER, 1)])
    context.close()
    context.open()
    np.testing.assert_array_equal(read.logits, expected)
    assert_close(unread.result().logits, expected)
    assert differ(other.result().logits, expected)


def test_logits_are_only_borrowed_while_no_later_step_has_been_submitted(load):
    context, _ = load("llama")
    expected = alone(context, Span(0, 0, TEXT, 1))
    lent = context.submit([Span(0, 0, TEXT, 1)])
    np.testing.assert_array_equal(lent.borrow().logits, expected)
    overtaken = context.submit([Span(1, 0, TEXT, 1)])
    context.submit([Span(2, 0, OTHER, 1)])
    logits = overtaken.borrow().logits
    context.decode([Span(3, 0, OTHER, 1)])
    assert_close(logits, expected)
    with pytest.raises(EngineError, match="borrowed"):
        lent.result()


@pytest.mark.parametrize(
    "span",
    [
        Span(0, 0, np.zeros((3, WIDTH - 1), np.float32), 1),
        Span(0, 0, np.zeros(3, np.float32), 1),
        Span(0, 0, np.zeros((65, WIDTH), np.float32), 1),
        Span(0, 0, np.zeros((3, WIDTH), np.float32), 1, np.zeros((4, 3), np.int32)),
        Span(0, 0, [1, 2, 3], 1, positions(0, 1)),
        Span(0, 0, [], 0),
        Span(4, 0, [1], 1),
        Span(0, 0, [1], 1, hidden_inputs=np.zeros((2, WIDTH), np.float32)),
    ],
    ids=["narrow", "flat", "long", "sections", "few positions", "empty", "no such sequence", "a hidden row too many"],
)
def test_a_span_that_llama_cpp_cannot_take_is_refused_before_it(load, span):
    context, _ = load("llama")
    with pytest.raises(EngineError, match="bug in llmrun"):
        context.submit([span])
    assert len(context.decode([Span(0, 0, TEXT, 1)]).logits) == 1

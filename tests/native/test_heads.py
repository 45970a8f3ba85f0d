"""Each kind of draft head, on real contexts: its drafts follow from the hidden rows, however those reached it."""

import contextlib
import re
from dataclasses import replace

import httpx
import numpy as np
import pytest
from benchmarks import servers
from benchmarks.reference import reference_folder

from llmrun import ModelParams
from llmrun.config.context_params import ContextParams, head_params_of
from llmrun.engine.spec_decode.head_cache import HeadCache
from llmrun.engine.spec_decode.head_steps import DraftOrder, head_steps
from llmrun.native.context import Context
from llmrun.native.head_model import load_head
from llmrun.native.hidden_rows import HiddenRows
from llmrun.native.model import NativeModel
from llmrun.store.gguf_header import read_header
from llmrun.store.heads import find_head
from llmrun.types.batch import Span
from llmrun.types.layout import Layout
from tests.support import tiny_heads

PROGRAMS = reference_folder()  # before LLMRUN_HOME is redirected
PARAMS = ContextParams(512, 4, 4, 16, 16, 16, 1, "off", "f32", "f32", snapshots=3)
PROMPT = list(b"A prompt that is longer than two steps:Lb<j]$p")
SPEC_TYPES = {"eagle3": "draft-eagle3", "dflash": "draft-dflash"}


@pytest.fixture(params=tiny_heads.KINDS)
def kind(request):
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    return tiny_heads.write(kind, tmp_path)


@pytest.fixture
def cache(path):
    head = find_head(read_header(path))
    with contextlib.ExitStack() as stack:
        model = NativeModel(path, ModelParams(), Layout((), (), 0, ()), head=head)
        head_model = load_head(model, head, ModelParams())
        context = stack.enter_context(contextlib.closing(Context(model, PARAMS)))
        head_context = Context(head_model, head_params_of(PARAMS, head), context)
        stack.callback(head_context.close)
        steps = head_steps(head, head_context, head_model.mask_token)
        yield HeadCache(context, steps, PARAMS.sequences, PARAMS.batch_size, head_model.input_width)


def read(cache, sequence, tokens, start=0, piece=16):
    """Computes tokens from `start` on, and returns the likeliest next one."""
    for at in range(start, len(tokens), piece):
        logits = cache.submit([Span(sequence, at, tokens[at : at + piece], 1)]).borrow().logits
    return int(logits[-1].argmax())


def draft_logits(cache, *orders):
    """Returns the head's logits for three tokens after each pair of a sequence and its last token."""
    rows = {sequence: [] for sequence, _ in orders}

    def order(sequence, token):
        return DraftOrder(sequence, token, 3, lambda row, _: rows[sequence].append(row.copy()) or int(row.argmax()))

    cache.draft([order(*each) for each in orders])
    return np.array(list(rows.values()))


def greedy_drafts(cache, count):
    """Writes greedily, and returns the draft of each step with the number of its tokens that were right."""
    tokens = [*PROMPT, read(cache, 0, PROMPT)]
    steps = []
    while len(tokens) < len(PROMPT) + count:
        draft = draft_logits(cache, (0, tokens[-1]))[0].argmax(axis=1).tolist()
        drawn = cache.submit([Span(0, len(tokens) - 1, [tokens[-1], *draft], 4)]).borrow().logits.argmax(axis=1)
        right = next((index for index in range(3) if draft[index] != drawn[index]), 3)
        tokens += drawn[: right + 1].tolist()
        assert right == 3 or cache.undo(0, len(tokens) - 1) or cache.rewind(0, len(tokens) - 1)
        steps.append((draft, right))
    return steps


def test_drafts_are_right_with_the_hidden_rows_and_wrong_with_those_of_other_cells(cache, monkeypatch):
    assert np.mean([right for _, right in greedy_drafts(cache, 80)]) > 0.7
    cache.clear()
    true_read = HiddenRows.read

    def shifted(self, context, spans):
        rows = true_read(self, context, spans)
        return {sequence: np.roll(each, 1, axis=0) for sequence, each in rows.items()} if is_target(self) else rows

    def is_target(rows):
        return rows is cache._model._model.hidden_rows

    monkeypatch.setattr(HiddenRows, "read", shifted)
    assert np.mean([right for _, right in greedy_drafts(cache, 80)]) < 0.2


def test_a_draft_is_the_same_however_its_prefix_was_had(cache):
    token = read(cache, 0, PROMPT)
    (cold,) = draft_logits(cache, (0, token))
    cache.clear()

    read(cache, 0, PROMPT[:30], piece=7)
    draft_logits(cache, (0, 40))
    cache.fork(0, 1)
    whole = cache.save(0, 30, partial=False)
    read(cache, 0, PROMPT[:30] + list(b"other"), start=30)
    assert cache.load(2, whole)
    for sequence in (1, 2):
        read(cache, sequence, PROMPT, start=30)
    forked, loaded, other = draft_logits(cache, (1, token), (2, token), (0, token))
    np.testing.assert_allclose(forked, cold, atol=0.01)
    np.testing.assert_allclose(loaded, cold, atol=0.01)
    assert np.abs(other - cold).max() > 1


@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_a_partial_state_takes_the_head_back_too(cache):
    token = read(cache, 0, PROMPT)
    (expected,) = draft_logits(cache, (0, token))
    partial = cache.save(0, len(PROMPT), partial=True)
    read(cache, 0, PROMPT + list(b"more text"), start=len(PROMPT))
    draft_logits(cache, (0, 40))
    assert cache.load(0, partial) and cache.is_current(0, len(PROMPT))
    np.testing.assert_allclose(draft_logits(cache, (0, token))[0], expected, atol=0.01)


@pytest.mark.parametrize("kind", ["mtp"])
def test_a_snapshot_is_used_only_where_llama_cpp_gives_the_right_state(path):
    def logits(sequence):
        return context.decode([Span(sequence, 10, [50], 1)]).logits

    model = NativeModel(path, ModelParams(), Layout((), (), 0, ()))
    with contextlib.closing(Context(model, replace(PARAMS, sequences=6))) as context:
        context.decode([Span(0, 0, PROMPT[:10], 0)])
        expected = logits(0)
        for sequence in (1, 2, 3):
            context.decode([Span(sequence, 0, PROMPT[:8], 0)])

        context.decode([Span(sequence, 8, PROMPT[8:12], 4) for sequence in (1, 2, 3)])
        assert not context.undo(1, 8)
        assert context.undo(1, 10) and context.undo(2, 10)
        assert not context.undo(1, 9) and not context.is_quick_to_fork(2)
        context.fork(2, 4)
        for sequence in (4, 1, 2):
            np.testing.assert_allclose(logits(sequence), expected, atol=1e-3)
        assert not context.undo(3, 10)

        context.decode([Span(1, 11, [1, 2, 3], 3), Span(2, 11, [1, 2], 2)])
        assert not context.undo(1, 12)


@pytest.mark.slow
@pytest.mark.skipif(not (PROGRAMS / "llama-server").exists(), reason="scripts/bench has not been run")
def test_drafts_are_llama_servers(kind, path, cache, tmp_path):
    flags = ["--spec-type", SPEC_TYPES.get(kind, "draft-mtp"), "--spec-draft-n-max", "3", "-t", "1", "-np", "1"]
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]
    flags += ["-v", "--log-file", str(tmp_path / "log")]
    if kind != "mtp":
        flags += ["-md", str(tiny_heads.head_path(kind, path))]
    with servers.llama_server(PROGRAMS, path, flags) as server:
        body = {"prompt": PROMPT, "n_predict": 150, "temperature": 0}
        httpx.post(f"http://127.0.0.1:{server.port}/completion", json=body, timeout=60).raise_for_status()
        httpx.get(f"http://127.0.0.1:{server.port}/health")
    theirs = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", (tmp_path / "log").read_text(errors="replace"))
    ours = [token for draft, _ in greedy_drafts(cache, 100) for token in draft]
    assert len(ours) > 60 and ours == [int(token) for token in theirs[: len(ours)]]

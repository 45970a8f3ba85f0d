from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llmrun
from llmrun.runtime.local_model import busy_slots
from tests.support import tiny
from tests.support.bert import Bert

TEXTS = [
    "Berlin has 3.7 million people.",
    "",
    "Crème brûlée, 寿司 한국어 & [x] 🙂",
    "The tide comes in twice a day. " * 20,
]


@pytest.fixture(scope="module")
def embedder(embedder_path):
    with llmrun.load(embedder_path, local=True) as loaded:
        yield loaded


def test_vectors_match_the_reference_alone_and_in_a_batch(embedder):
    bert = Bert("sentence-transformers/all-MiniLM-L6-v2")
    expected = np.array([bert.vector(each) for each in TEXTS])
    with ThreadPoolExecutor() as threads:
        for times, vectors in zip((1, 12), threads.map(embedder.embed, (TEXTS, TEXTS * 12)), strict=True):
            assert (np.tile(expected, (times, 1)) * vectors).sum(1) == pytest.approx(1, abs=1e-3)
    assert embedder.embed([embedder.tokenize(TEXTS[0], add_special=True)])[0] @ expected[0] > 0.999


def test_scores_match_the_reference(reranker_path):
    bert, query = Bert("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    texts = list(filter(None, TEXTS))
    with llmrun.load(reranker_path) as model:
        assert model.rerank(query, texts) == pytest.approx([bert.score(query, each) for each in texts], abs=0.03)
        with pytest.raises(llmrun.ArgumentError, match="Use it to rerank"):
            model.embed("a")


def test_limits_and_controls(embedder, model):
    with pytest.raises(llmrun.ContextOverflowError, match="text 1 has 602 tokens"):
        embedder.embed(["a", "a " * 600])
    before = embedder.embed("a " * 600, truncate=True)
    assert before.prompt_tokens == embedder.context == 512 and embedder.embed([]) == []
    assert embedder.empty_device_cache() > 0 == embedder.memory()["CPU"].compute_bytes
    assert embedder.embed("a " * 510) == before
    for wrong in (lambda: embedder.chat("a"), lambda: embedder.complete("a"), lambda: model.embed("a")):
        with pytest.raises(llmrun.ArgumentError, match="writes"):
            wrong()


def test_a_mean_is_pooled_with_slots_that_dont_divide_the_context(embedder, embedder_path):
    with llmrun.load(embedder_path, local=True, context=300, parallel=2) as model:
        assert (np.array(model.embed(TEXTS)) * embedder.embed(TEXTS)).sum(1) == pytest.approx(1, abs=1e-3)


def test_an_encoder_on_a_worker(embedder, embedder_path, workers):
    with llmrun.load(llmrun.plan(embedder_path, rpc=workers[0].address, layers={"CPU": 2, "RPC0": 4})) as split:
        assert (np.array(split.embed(TEXTS)) * embedder.embed(TEXTS)).sum(1) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_a_decoder_that_pools_its_last_token(tmp_path):
    with llmrun.load(tiny.write("llama", tmp_path / "m.gguf", metadata={"llama.pooling_type": 3})) as model:
        a, b, again = np.array(model.embed(["one text", "two text", "one text"]))
        assert a @ again > 0.9999 > a @ b and model.embed("two text")[0] @ b > 0.9999


def test_the_status_counts_a_request_for_vectors_and_its_tokens(embedder):
    before = embedder.status()
    vectors = embedder.embed(TEXTS)
    after = embedder.status()
    assert after["replies"] == before["replies"] + 1
    assert after["prompt_tokens"] == before["prompt_tokens"] + vectors.prompt_tokens
    assert after["prefill_s"] > before["prefill_s"]
    assert (after["completion_tokens"], busy_slots(embedder)) == (0, [])


def test_a_ubatch_below_the_context_limits_a_texts_length(embedder_path, caplog):
    with llmrun.Pool([embedder_path], context=512, batch_size=128, ubatch_size=128, local=True) as pool:
        model = pool.get()
        assert (model.context, len(model.embed("word " * 120))) == (128, 1)
        with pytest.raises(llmrun.ContextOverflowError):
            model.embed("word " * 130)
    assert "limit a text to 128 tokens" in caplog.text

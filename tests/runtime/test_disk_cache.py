"""A prefix outlives its engine on every kind of model, and never reaches other weights."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import llmrun
from llmrun.engine.kv.disk_saver import LEAST_S_VARIABLE
from llmrun.store import prefix_files
from tests.support import tiny, tiny_heads
from tests.support.processes import running_worker, wait_until
from tests.support.replies import GREEDY

pytestmark = pytest.mark.slow

PROMPT = "The tide comes in, and the tide goes out. " * 40
SETTINGS = {"max_tokens": 12, "ignore_eos": True, **GREEDY}
# In steps this small, even a tiny model computes a prompt far more slowly than it is read from the disk.
OPTIONS = {"context": 4096, "ubatch_size": 8, "local": True}


@pytest.fixture(autouse=True)
def everything_is_stored(own_home, monkeypatch):
    monkeypatch.setenv(LEAST_S_VARIABLE, "0")


def assert_from_disk(model, cold):
    warm = model.complete(PROMPT, **SETTINGS)
    assert warm.usage.cached_tokens >= len(PROMPT) - 8 and warm.tokens == cold.tokens
    assert [each.logprob for each in warm.logprobs] == pytest.approx([each.logprob for each in cold.logprobs], abs=0.02)
    return warm


@pytest.mark.parametrize("kind", [*tiny.KINDS, "mtp"])
def test_a_prefix_outlives_an_unload(kind, tmp_path):
    path = tiny.write(kind, tmp_path / "m.gguf") if kind in tiny.KINDS else tiny_heads.write(kind, tmp_path)
    with llmrun.load(path, draft_tokens=3, **OPTIONS) as model:
        cold = model.complete(PROMPT, **SETTINGS)
        model.unload()
        warm = assert_from_disk(model, cold)
    assert warm.timings.draft_tokens_accepted == cold.timings.draft_tokens_accepted


def test_a_prefix_outlives_a_crash_and_moves_between_a_worker_and_the_host(tiny_path):
    with running_worker() as worker:
        on_worker = {"rpc": worker.address, "tensor_split": [1], "context": 4096, "ubatch_size": 8}
        with llmrun.load(tiny_path, **on_worker) as model:
            cold = model.complete(PROMPT, **SETTINGS)
            wait_until(lambda: any(prefix_files.folder_of(tiny_path).glob("*.zip")))
            os.kill(model.status()["pid"], signal.SIGKILL)
            wait_until(lambda: model.status()["recoveries"])
            assert_from_disk(model, cold)
    with llmrun.load(tiny_path, **OPTIONS) as model:
        assert_from_disk(model, cold)


def test_an_entry_serves_only_its_own_weights_adapters_and_cache_types(tmp_path):
    path = tiny.write("llama", tmp_path / "m.gguf")

    def cached_tokens(**options):
        with llmrun.load(path, **OPTIONS, **options) as model:
            return model.complete(PROMPT, **SETTINGS).usage.cached_tokens

    assert cached_tokens() == 0 and cached_tokens(parallel=2) > 0
    adapter = tiny.write_lora(tmp_path / "lora.gguf")
    for options in ({"lora": adapter}, {"cache_type_k": "bf16"}, {"rope_freq_base": 500}, {"disk_cache": "off"}):
        assert cached_tokens(**options) == 0, options

    before = path.stat()
    path.write_bytes(tiny.write("llama", tmp_path / "other.gguf", seed=1).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens() == 0


def test_a_flush_forgets_it_even_while_no_engine_runs(tiny_path):
    with llmrun.load(tiny_path, **OPTIONS) as model:
        model.complete(PROMPT, **SETTINGS)
        model.unload()
        assert any(prefix_files.folder_of(tiny_path).glob("*"))
        model.flush_cache()
        assert not prefix_files.folder_of(tiny_path).exists()


def test_a_flush_waits_for_an_engine_that_is_writing_on_its_way_out(tiny_path):
    with llmrun.load(tiny_path, **OPTIONS) as model, ThreadPoolExecutor(2) as threads:
        model.complete(PROMPT, **SETTINGS)
        pid = model.status()["pid"]
        os.kill(pid, signal.SIGSTOP)
        unloading = threads.submit(model.unload)
        wait_until(lambda: model.status()["pid"] is None)
        flushing = threads.submit(model.flush_cache)
        wait([flushing], timeout=0.3)
        with contextlib.suppress(ProcessLookupError):  # it had written already, and was killed
            os.kill(pid, signal.SIGCONT)
        unloading.result()
        flushing.result()
        assert not prefix_files.folder_of(tiny_path).exists()


def test_a_head_drafts_after_a_prefix_that_was_stored_without_it(tmp_path):
    path = tiny_heads.write("mtp", tmp_path)
    with llmrun.load(path, draft_model="none", **OPTIONS) as model:
        cold = model.complete(PROMPT, **SETTINGS)
    with llmrun.load(path, draft_tokens=7, **OPTIONS) as model:  # as many as llama.cpp aborts on, at this ubatch
        assert assert_from_disk(model, cold).timings.draft_tokens_accepted > 0
        assert model.status()["plan"]["drafter"] == "MTP head"

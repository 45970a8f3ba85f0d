"""With several steps in flight over real workers, replies are what one step at a time gives."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchmarks.machines import machine
from benchmarks.workers import WIFI

import llmrun
from llmrun.engine.pipeline.warm_up import DEPTH_VARIABLE
from llmrun.runtime.loading.load_progress import LoadProgress
from llmrun.types.plans import DevicePlan, Plan
from llmrun.types.workers import WeightsSent
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

# A reply of three letters repeats itself, so that drafts are made, and are right now and then.
FEW_LETTERS = {"max_tokens": 60, "ignore_eos": True, "logit_bias": dict.fromkeys(b"abc", 50)}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_pipelined_equals_plain(kind, tmp_path, workers, monkeypatch):
    monkeypatch.setenv(DEPTH_VARIABLE, "3")
    path = tiny.write(kind, tmp_path / "model.gguf")
    placement = {"rpc": [worker.address for worker in workers], "tensor_split": [3, 4], "ubatch_size": 16}
    settings = {**FEW_LETTERS, "logprobs": True, "seed": 1, "temperature": 1}
    prompts = [f"{number} " + "The tide comes in. " * number for number in range(1, 6)]
    with (
        llmrun.load(path, context=1024, spec="off", local=True) as plain,
        llmrun.load(path, context=1024, draft_tokens=2, **placement) as split,
        ThreadPoolExecutor(4) as users,
    ):
        replies = [split.complete(prompts[0], **settings)]  # a lone stream's guesses follow one another
        assert 0 < replies[0].timings.draft_tokens_accepted < replies[0].timings.draft_tokens
        crowd = users.map(lambda prompt: split.complete(prompt, **settings), prompts[1:])
        cancelled = split.stream_completion(prompts[-1] * 3, **settings)
        next(iter(cancelled))
        cancelled.cancel()
        split.pause()
        split.empty_device_cache()
        split.resume()
        for prompt, reply in zip(prompts, [*replies, *crowd], strict=True):
            text = [*plain.tokenize(prompt, add_special=True), *reply.tokens]
            cold = plain.complete(text, max_tokens=0, prompt_logprobs=True, cache_prompt=False).prompt_logprobs
            expected = [each.logprob for each in cold[-60:]]
            assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=0.05)
        assert split.status()["recoveries"] == 0


@pytest.fixture(scope="module")
def attic(model_path, tmp_path_factory):
    """A paired worker that has the model in a folder of LM Studio's, behind a copy of the same size that is damaged."""
    home = tmp_path_factory.mktemp("attic")
    folder = home / ".lmstudio" / "models" / "owner" / "repo"
    folder.mkdir(parents=True)
    (folder / "whole-Q8_0.gguf").symlink_to(model_path)
    with shutil.copy(model_path, folder / "damaged-Q4_0.gguf").open("r+b") as damaged:
        damaged.seek(model_path.stat().st_size // 2)
        damaged.write(bytes(2**24))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMRUN_HOME", str(tmp_path_factory.mktemp("home")))
        with patch.context() as own:
            own.setenv("HOME", str(home))
            starting = machine("attic")
            worker = starting.__enter__()
        try:
            with llmrun.load(model_path, devices=["attic"], gpu_layers=-1, context=512, spec="off") as model:
                yield worker, model, worker.cable.carried_bytes
        finally:
            starting.__exit__(None, None, None)


def test_a_worker_that_has_the_file_is_sent_next_to_nothing_and_copies_nothing(attic, model):
    worker, split, loaded_bytes = attic
    assert loaded_bytes < 0.01 * split.load().devices[1].weights_bytes
    assert sum(each.stat().st_size for each in worker.home.glob("cache/weights/*/*/*")) < 10**4  # a trial's inputs
    settings = {"max_tokens": 8, **GREEDY}
    assert_same(
        split.complete("Tides", **settings), model.complete("Tides", **settings), rescorer(model, "Tides", **settings)
    )


@pytest.mark.parametrize(
    ("settings", "is_cut"),
    [
        ({}, True),
        ({"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "dry_multiplier": 0.8}, True),
        ({"logit_bias": dict.fromkeys(range(20000), -100)}, False),
        ({"regex": "[xyz]{30}"}, False),
        ({"top_k": 0}, False),
        ({"logit_bias": {30000: 15}}, False),
    ],
    ids=["defaults", "penalties", "bans", "grammar", "no top-k", "bias"],
)
def test_the_top_logits_give_the_reply_that_whole_rows_give(attic, settings, is_cut):
    worker, split, _ = attic
    settings = {"max_tokens": 12, "seed": 5, "cache_prompt": False, **settings}
    whole = split.complete("Tides are", logprobs=True, **settings)
    before = worker.cable.carried_bytes
    assert split.complete("Tides are", **settings).tokens == whole.tokens
    row_bytes = 4 * 49152
    assert (worker.cable.carried_bytes - before < len(whole.tokens) * row_bytes / 2) == is_cut


def test_after_a_stray_ticket_the_model_runs_one_step_at_a_time(tiny_path, workers, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'llmrun.engine' in sys.orig_argv:\n"
        "    from llmrun.cluster.relay.tickets import Tickets\n"
        "    Tickets.rows_to_issue = lambda *_: 1\n"
    )
    settings = {"max_tokens": 8, **GREEDY}
    with llmrun.load(tiny_path, context=256, local=True) as plain:
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        address = workers[0].address
        with llmrun.load(tiny_path, context=256, rpc=address, layers={address: 3, "CPU": 3}) as split:
            replies = (model.complete("Tides", **settings) for model in (split, plain))
            assert_same(*replies, rescorer(plain, "Tides", **settings), tolerance=0.05)
    assert "runs one step at a time" in caplog.text


def test_one_worker_loads_while_another_is_cut_off(model_path):
    with machine(None, link=WIFI) as a, machine(None, link=WIFI) as b, ThreadPoolExecutor(1) as loader:
        options = {"rpc": [a.name, b.name], "tensor_split": [1, 1], "context": 256, "local": True}
        loading = loader.submit(llmrun.load, model_path, **options)
        first = wait_until(lambda: next((each for each in (a, b) if each.cable.carried_bytes > 2**20), None), 120)
        first.cable.whole.clear()
        second = b if first is a else a
        wait_until(lambda: second.cable.carried_bytes > 50 * 2**20, 120)
        assert not loading.done()
        first.cable.whole.set()
        with loading.result() as model:
            assert model.complete("Tides", max_tokens=2).tokens


def test_a_load_shows_bytes_speed_and_time_left(caplog):
    caplog.set_level(logging.INFO, "llmrun.progress")
    plan = Plan(0, (DevicePlan("attic/1", 3, False, 2**32, 0, 0),), (), None, 0)
    shares = []
    progress = LoadProgress(plan, lambda *share: shares.append(share), iter([0, 0.1, 100]).__next__)
    for size_bytes in (0, 2**20, 2**30):
        progress.update(WeightsSent("attic", 1, size_bytes))
    assert caplog.messages[1:] == ["Loading attic/1: 1.0 GiB of 4.0 GiB, 10 MiB/s, 5 min left"]
    assert shares[-1] == ("attic/1", 0.25)

import random

import psutil
import pytest
from benchmarks.contests import DEFAULTS, OURS, run_contest
from benchmarks.machines import machine
from benchmarks.reference import reference_folder

import llmrun
from llmrun.planning.device_list import local_devices
from tests.support import tiny, tiny_heads, tiny_vision
from tests.support.plans import assert_as_planned
from tests.support.processes import running_worker
from tests.support.replies import GREEDY, assert_same, rescorer

pytestmark = pytest.mark.gpu
PROGRAMS = reference_folder()  # before the tests get a home of their own
QUESTION = "Why is the sky blue?"


def run(path, **options):
    with llmrun.load(path, context=1024, **options) as model:
        blocks = {each["name"]: each["blocks"] for each in model.status()["plan"]["devices"] if each["blocks"]}
        return model.chat(QUESTION, max_tokens=32, **GREEDY), blocks


def test_with_no_options_the_model_runs_on_the_gpu(gpu, model_path):
    reply, blocks = run(model_path)
    assert gpu in blocks and "CPU" not in blocks
    assert_same(reply, run(model_path, devices=[])[0], rescorer(model_path, QUESTION, chat=True, **GREEDY))


def test_gpu_layers_leave_the_rest_on_the_cpu(gpu, model_path):
    reply, blocks = run(model_path, devices=[gpu], gpu_layers=11)
    assert blocks == {"CPU": 20, gpu: 10}
    assert_same(reply, run(model_path)[0], rescorer(model_path, QUESTION, chat=True, **GREEDY))


def test_a_split_over_the_cpu_the_gpu_and_a_gpu_worker_equals_local(gpu, model_path):
    with running_worker(device=gpu) as worker:
        layers = {"CPU": 5, gpu: 10, worker.address: 15}
        reply, blocks = run(model_path, rpc=worker.address, layers=layers)
    assert blocks == layers
    assert_same(reply, run(model_path)[0], rescorer(model_path, QUESTION, chat=True, **GREEDY))


def test_a_context_too_large_for_the_gpu_gives_the_ways_out(gpu, model_path):
    with pytest.raises(llmrun.ModelError, match="shorter context"):
        llmrun.load(model_path, devices=[gpu], context=2**24, cache_type_k="f32", cache_type_v="f32")


@pytest.mark.parametrize("options", [{}, {"context": 32768, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}], ids=str)
def test_planned_bytes_are_the_real_ones(gpu, model_path, options):
    with llmrun.load(plan := llmrun.plan(model_path, **options)) as model:
        assert_as_planned(plan, model)


def test_a_capped_gpu_shares_the_model_with_the_cpu_as_planned(gpu, model_path):
    # With the CPU capped too, even a GPU that is slower than the CPU is needed.
    plan = llmrun.plan(model_path, context=1024, memory={gpu: "100M", "CPU": "170M"})
    assert all(each.blocks for each in plan.devices) and len(plan.devices) == 2
    with llmrun.load(plan) as model:
        assert_as_planned(plan, model)
        reply = model.chat(QUESTION, max_tokens=32, **GREEDY)
        assert_same(reply, run(model_path)[0], rescorer(model_path, QUESTION, chat=True, **GREEDY))


def test_a_paired_gpu_worker_is_chosen_and_a_reply_outlives_it(gpu, model_path, own_home):
    options = {"max_tokens": 600, "ignore_eos": True, "temperature": 0}
    with machine("attic", device=gpu) as attic:
        plan = llmrun.plan(model_path, context=1024, memory={gpu: 0, "CPU": "110M"})
        with llmrun.load(plan) as model:
            assert_as_planned(plan, model)
            reply = model.chat(QUESTION, max_tokens=32, **GREEDY)
            assert_same(reply, run(model_path, local=True)[0], rescorer(model_path, QUESTION, chat=True, **GREEDY))
        with llmrun.load(model_path, context=1024, layers={gpu: 10, "attic": 20}) as model:
            next(stream := model.stream("Tell a long story.", **options))
            attic.kill()
            assert len(stream.reply().tokens) == 600 and model.status()["recoveries"] == 1


def test_emptying_frees_the_devices_memory_and_keeps_the_prefix(gpu, model_path):
    def free_bytes():
        device = next(each for each in local_devices() if each.name == gpu)
        if "llvmpipe" in device.description:  # Its buffers are the engine's RAM, and its figure is the whole machine's.
            return -psutil.Process(model.status()["pid"]).memory_info().rss
        return device.free_bytes

    prompt = "One, two, three. " * 100
    with llmrun.load(model_path, context=32768) as model:
        cold, before = model.complete(prompt, max_tokens=16, **GREEDY), free_bytes()
        kv_bytes = model.memory()[gpu].kv_bytes
        model.empty_device_cache()
        assert free_bytes() - before >= 0.9 * kv_bytes
        assert_same(model.complete(prompt, max_tokens=16, **GREEDY), cold, rescorer(model, prompt, **GREEDY))


def test_speculation_and_a_crowd_change_no_reply(gpu, model_path):
    prompts = [f"{count} men went to mow, went to mow a meadow. " * 6 for count in range(8)]
    with llmrun.load(model_path, context=4096, spec="off") as plain:
        alone = [plain.complete(each, max_tokens=48, **GREEDY) for each in prompts]
    for options in ({}, {"draft_model": model_path, "draft_tokens": 4}):
        with llmrun.load(model_path, context=4096, **options) as model:
            streams = [model.stream_completion(each, max_tokens=48, **GREEDY) for each in prompts]
            for prompt, stream, reference in zip(prompts, streams, alone, strict=True):
                assert_same(stream.reply(), reference, rescorer(model_path, prompt, **GREEDY))
            assert model.status()["draft_tokens_accepted"]


@pytest.mark.parametrize("kind", ["sliding", "recurrent", "hybrid"])
def test_checkpoints_give_what_a_cold_run_does(gpu, tmp_path, kind):
    start = "A long start that two prompts have in common. " * 3
    with llmrun.load(tiny.write(kind, tmp_path / "m.gguf"), context=1024) as model:
        first = model.complete(list(start.encode()), max_tokens=8, ignore_eos=True, **GREEDY)
        prompt = [*start.encode(), *first.tokens, *b" And more."]
        warm = model.complete(prompt, max_tokens=8, ignore_eos=True, **GREEDY)
        assert warm.usage.cached_tokens >= len(start)
        cold = model.complete(prompt, max_tokens=8, ignore_eos=True, cache_prompt=False, **GREEDY)
        assert_same(warm, cold, rescorer(model, prompt, ignore_eos=True, **GREEDY))


@pytest.mark.parametrize("kind", ["sliding", "recurrent", "hybrid", "hybrid-sliding"])
def test_speculation_is_exact_where_the_kernels_are(gpu, tmp_path, kind):
    """CUDA multiplies f32 weights exactly in steps of up to three tokens, and rounds them to TF32 in larger ones.

    Vulkan is exact only for one token. So the tolerance grows by what its steps of three differ by without any draft.
    """
    path = tiny.write(kind, tmp_path / "m.gguf")
    exact = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attention": "off", "ubatch_size": 3, "context": 1024}
    options = {"max_tokens": 100, "ignore_eos": True, "frequency_penalty": 1.0, **GREEDY}
    options |= {"logit_bias": dict.fromkeys(b"abcdefgh", 50), "top_logprobs": 100}  # so that some drafts repeat a token
    prompt = list(random.Random(0).randbytes(40))
    with (
        llmrun.load(path, spec="off", **exact) as plain,
        llmrun.load(path, spec="off", **exact | {"ubatch_size": 1}) as one_by_one,
        llmrun.load(path, draft_model=path, draft_tokens=2, **exact) as model,
    ):
        scored = list(random.Random(1).randbytes(140))
        scores = (
            each.complete(scored, max_tokens=1, prompt_logprobs=True).prompt_logprobs[1:]
            for each in (plain, one_by_one)
        )
        tolerance = 0.01 + max(abs(a.logprob - b.logprob) for a, b in zip(*scores, strict=True))
        assert tolerance < 0.05
        reply = model.complete(prompt, **options)
        assert 0 < reply.timings.draft_tokens_accepted < reply.timings.draft_tokens
        assert_same(reply, plain.complete(prompt, **options), rescorer(plain, prompt, **options), tolerance, options)


@pytest.mark.parametrize("kind", ["sliding", "hybrid", "hybrid-sliding"])
def test_emptying_keeps_the_prefixes_of_a_fragmented_pool(gpu, tmp_path, kind):
    prompts = [list(random.Random(seed).randbytes(40)) for seed in range(4)]
    with llmrun.load(tiny.write(kind, tmp_path / "m.gguf"), context=512) as model:
        for _ in range(2):  # the second replies replace the first, whose cells lie in turns
            streams = [model.stream_completion(each, max_tokens=60, ignore_eos=True) for each in prompts]
            assert all(stream.reply().tokens for stream in streams)
        model.empty_device_cache()
        assert max(model.complete(each, max_tokens=1).usage.cached_tokens for each in prompts) >= 32


def test_vectors_are_those_of_the_cpu(gpu, embedder_path):
    texts = ["A cat sleeps.", "Stocks fell sharply on Monday. " * 20]
    with llmrun.load(embedder_path) as on_gpu, llmrun.load(embedder_path, devices=[]) as on_cpu:
        assert on_gpu.memory()[gpu].weights_bytes
        for ours, theirs in zip(on_gpu.embed(texts), on_cpu.embed(texts), strict=True):
            assert sum(a * b for a, b in zip(ours, theirs, strict=True)) > 0.999


def test_the_benchmark_runs(gpu, model_path, monkeypatch):
    """Its speeds are for scripts/bench to report."""
    if not (PROGRAMS / "llama-server").exists():
        pytest.skip("scripts/bench has not built llama-server")
    monkeypatch.setattr("benchmarks.contests.fetch_model", lambda _: model_path)
    laps = run_contest("Prose, eight users", PROGRAMS, 1, random.Random(1))
    assert laps[OURS][0]["output_tokens"] == laps[DEFAULTS][0]["output_tokens"] == 8 * 48


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_a_head_drafts_on_the_gpu_and_on_a_gpu_worker_and_changes_no_reply(gpu, tmp_path, kind):
    path = tiny_heads.write(kind, tmp_path)
    options = {"max_tokens": 60, "ignore_eos": True, "cache_prompt": False, **GREEDY}
    with running_worker(device=gpu) as worker, llmrun.load(path, context=1024, spec="off") as plain:
        for placement in ({}, {"rpc": worker.address, "devices": [worker.address]}):
            plan = llmrun.plan(path, context=1024, draft_tokens=3, **placement)
            with llmrun.load(plan) as model:
                streams = {each: model.stream_completion(each, **options) for each in ("Lb<j", "A tide: p`X", "eCd")}
                for prompt, stream in streams.items():
                    reply = stream.reply()
                    assert reply.timings.draft_tokens_accepted > 15
                    assert_same(reply, plain.complete(prompt, **options), rescorer(plain, prompt, **options))
                assert plan.draft_device == (worker.address if placement else gpu) and not model.status()["recoveries"]


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_images_are_encoded_on_the_gpu_beside_a_stream_as_on_the_cpu(gpu, tmp_path, kind):
    path = tiny_vision.write(kind, tmp_path)
    asked = {"images": [tiny_vision.picture(1)], **tiny_vision.SETTINGS, "max_tokens": 1}
    with llmrun.load(path, **tiny_vision.EXACT) as model, llmrun.load(path, devices=[], **tiny_vision.EXACT) as on_cpu:
        assert (model.load().projector_device, on_cpu.load().projector_device) == (gpu, "CPU")
        with model.stream("Hi", max_tokens=1000, ignore_eos=True):
            tiny_vision.assert_equal_replies(model.chat("Hi", **asked), on_cpu.chat("Hi", **asked), tolerance=0.05)

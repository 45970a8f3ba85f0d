"""A reply about an image is llama.cpp's own, however it is batched, cached, drafted, split or interrupted."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from benchmarks import servers
from benchmarks.client import ask
from benchmarks.pictures import image_part, png
from benchmarks.reference import reference_folder

import llmrun
from llmrun.config.context_params import ContextParams
from llmrun.config.model_params import ModelParams
from llmrun.engine.kv.disk_saver import LEAST_S_VARIABLE
from llmrun.engine.pipeline.warm_up import DEPTH_VARIABLE
from llmrun.native.context import Context
from llmrun.native.library import llama
from llmrun.native.model import NativeModel
from llmrun.runtime.loading.pixel_sender import PixelSender
from llmrun.types.layout import Layout
from tests.support import tiny, tiny_vision
from tests.support.processes import running_worker
from tests.support.tiny_vision import EXACT, SETTINGS, assert_equal_replies, logprobs, picture

pytestmark = pytest.mark.slow

PROGRAMS = reference_folder()  # before LLMRUN_HOME is redirected
COLD = SETTINGS | {"cache_prompt": False}


@pytest.fixture(scope="module", params=tiny_vision.KINDS)
def path(request, tmp_path_factory):
    return tiny_vision.write(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def plain(path):
    with llmrun.load(path, spec="off", local=True, **EXACT) as model:
        yield model


@pytest.fixture
def asked(monkeypatch):
    """Lists each time that an engine asks for an image's pixels."""
    needs = []
    answer = PixelSender.answer
    monkeypatch.setattr(PixelSender, "answer", lambda self, need: (needs.append(need), answer(self, need)))
    return needs


def about(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else image_part(each) for each in parts]
    return [{"role": "user", "content": content}]


TWO_IMAGES = about("Compare ", picture(1), " with ", picture(2, (40, 96)), ", please:")


def logprobs_by_libmtmd(path, reply):
    """Returns the best log probability after each start of the reply, by the helper that llama.cpp's programs use."""
    from llama_cpp import mtmd_cpp as mtmd

    model = NativeModel(path, ModelParams(), Layout((), (), 0, ()))
    context = Context(model, ContextParams(2048, 1, 1, 1, 512, 512, 1, "off", "f32", "f32"))
    projector_path = bytes(tiny_vision.projector_path(path))
    projector = mtmd.mtmd_init_from_file(projector_path, model.pointer, mtmd.mtmd_context_params_default())
    pictures = (picture(1), picture(2, (40, 96)))
    rgb = [(ctypes.c_uint8 * len(each.tobytes())).from_buffer_copy(each.tobytes()) for each in pictures]
    bitmaps = [mtmd.mtmd_bitmap_init(*each.size, data) for each, data in zip(pictures, rgb, strict=True)]
    best = []
    for length in range(0, len(reply.tokens), 5):
        text = b"user: Compare <__media__> with <__media__>, please:\nassistant:"
        chunks = mtmd.mtmd_input_chunks_init()
        given = ctypes.byref(mtmd.mtmd_input_text(text, len(text), True, True))
        assert not mtmd.mtmd_tokenize(projector, chunks, given, (ctypes.c_void_p * 2)(*bitmaps), 2)
        assert mtmd.mtmd_helper_get_n_tokens(chunks) == reply.usage.prompt_tokens
        context.clear()
        end = ctypes.byref(llama.llama_pos())
        assert not mtmd.mtmd_helper_eval_chunks(projector, context.pointer, chunks, 0, 0, 512, True, end)
        if length:
            tokens = (llama.llama_token * length)(*reply.tokens[:length])
            assert not llama.llama_decode(context.pointer, llama.llama_batch_get_one(tokens, length))
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context.pointer, -1), (model.vocabulary_size,))
        best.append(float(logits[reply.tokens[length]] - np.logaddexp.reduce(logits)))
    context.close()
    return best


def test_log_probabilities_are_those_of_libmtmds_own_helper(path, plain):
    reply = plain.chat(TWO_IMAGES, **COLD)
    assert [each.logprob for each in reply.logprobs[::5]] == pytest.approx(logprobs_by_libmtmd(path, reply), abs=0.002)
    assert plain.count_tokens(TWO_IMAGES) == reply.usage.prompt_tokens
    counts = [plain.count_tokens("<s>" * markers, images=[picture(1)]) for markers in (1, 5001)]  # cut into parts
    assert counts[1] - counts[0] == 5000


@pytest.mark.skipif(not (PROGRAMS / "llama-server").exists(), reason="scripts/bench has not been run")
@pytest.mark.parametrize("ubatch", [512, 128])
def test_replies_are_llama_servers(path, ubatch):
    flags = ["--mmproj", str(tiny_vision.projector_path(path)), "-t", "1", "-np", "1", "-ub", str(ubatch)]
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    settings = SETTINGS | {"logit_bias": dict.fromkeys(range(128, 256), -100)}  # it omits parts of characters
    with (
        servers.llama_server(PROGRAMS, path, flags) as server,
        llmrun.load(path, ubatch_size=ubatch, local=True, **EXACT) as model,
    ):
        for messages in (TWO_IMAGES, about(picture(3, (200, 170)), picture(3, (200, 170)), "Lb<j")):
            body = {"messages": messages, "logprobs": True, **settings}
            theirs = ask(server.port, "/v1/chat/completions", body)
            reply = model.chat(messages, **settings)
            assert reply.usage.prompt_tokens == theirs["usage"]["prompt_tokens"]
            drawn = theirs["choices"][0]["logprobs"]["content"]
            for ours, expected in zip(reply.logprobs, drawn, strict=True):
                assert (ours.id, ours.logprob) == (expected["id"], pytest.approx(expected["logprob"], abs=0.005))


def test_an_image_is_known_by_its_content(plain, asked, tmp_path):
    plain.flush_cache()
    first = plain.chat("What is it?", images=[picture(1)], **SETTINGS)
    (tmp_path / "a.png").write_bytes(png(picture(1)))
    for same in (tmp_path / "a.png", str(tmp_path / "a.png"), png(picture(1))):
        again = plain.chat("What is it?", images=[same], **SETTINGS)
        assert again.usage.cached_tokens >= first.usage.prompt_tokens - 8
        assert_equal_replies(again, first)

    turn = [
        *about(picture(1), "What is it?"),
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "So?"},
    ]
    later = plain.chat(turn, **SETTINGS)
    elsewhere = plain.chat("What is it?", system="Be brief.", images=[picture(1)], **SETTINGS)
    assert later.usage.cached_tokens >= first.usage.prompt_tokens - 8 and len(asked) == 1
    assert_equal_replies(later, plain.chat(turn, **COLD))
    assert_equal_replies(elsewhere, plain.chat("What is it?", system="Be brief.", images=[picture(1)], **COLD))
    assert len(asked) == 3

    other = plain.chat("What is it?", images=[picture(2)], **SETTINGS)
    assert other.usage.cached_tokens < 30 and logprobs(other) != pytest.approx(logprobs(first), abs=0.005)


def test_a_crowd_with_drafts_and_preemption_gets_what_each_would_alone(path, plain, workers, monkeypatch):
    monkeypatch.setenv(DEPTH_VARIABLE, "3")
    settings = SETTINGS | {"max_tokens": 90, "temperature": 1, "seed": 1}
    crowd = [TWO_IMAGES, "Only text.", *(about(picture(index % 2), f"{index}: Lb<j") for index in range(3))]
    alone = [plain.chat(messages, **settings | {"cache_prompt": False}) for messages in crowd]
    split = {"rpc": [worker.address for worker in workers], "tensor_split": [2, 3]}
    drafter = {"draft_model": path} if "gemma3" in str(path) else {}
    for placement in ({"local": True}, split):
        options = EXACT | {"context": 512, "ubatch_size": 128, "draft_tokens": 3} | placement | drafter
        with llmrun.load(path, **options) as model, ThreadPoolExecutor(len(crowd)) as users:
            replies = list(users.map(lambda messages: model.chat(messages, **settings), crowd))
            for reply, reference in zip(replies, alone, strict=True):
                assert_equal_replies(reply, reference)
            assert model.chat(TWO_IMAGES, **settings).timings.draft_tokens_accepted > 20
            assert model.status()["recoveries"] == 0


def test_a_reply_about_an_image_outlives_a_killed_worker(path, plain):
    settings = SETTINGS | {"max_tokens": 250}
    with running_worker() as a, running_worker() as b:
        split = {"rpc": [a.address, b.address], "devices": ["RPC0", "RPC1"], "tensor_split": [1, 1]}
        with llmrun.load(path, spec="off", **split, **EXACT) as model:
            next(stream := model.stream(TWO_IMAGES, **settings))
            model.pause()
            a.kill()
            model.resume()
            assert_equal_replies(stream.reply(), plain.chat(TWO_IMAGES, **settings))
            assert model.status()["recoveries"] == 1


def test_an_image_on_disk_outlives_the_engine_but_not_its_projector(tmp_path, own_home, asked, monkeypatch):
    monkeypatch.setenv(LEAST_S_VARIABLE, "0")
    path = tiny_vision.write("qwen35", tmp_path)
    with llmrun.load(path, local=True, ubatch_size=4, **EXACT) as model:
        cold = model.chat(TWO_IMAGES, **SETTINGS)
        model.unload()
        warm = model.chat(TWO_IMAGES, **SETTINGS)
        assert warm.usage.cached_tokens >= cold.usage.prompt_tokens - 8 and len(asked) == 2
        assert_equal_replies(warm, cold)

        tiny_vision.write_projector("qwen35", tiny_vision.projector_path(path), 128, seed=1)
        model.reload()
        other = model.chat(TWO_IMAGES, **SETTINGS)
        assert len(asked) == 4 and logprobs(other) != pytest.approx(logprobs(cold), abs=0.005)


def test_the_projector_is_planned_and_takes_memory_only_from_the_first_image_on(tmp_path):
    path = tiny_vision.write("gemma3", tmp_path)
    plan = llmrun.plan(path, local=True, context=512)
    planned_bytes = plan.devices[0].projector_bytes
    assert (plan.projector, plan.projector_device) == ("mmproj-F32.gguf", "CPU") and planned_bytes
    with llmrun.load(plan) as model:
        assert "vision" in model.info().capabilities
        model.chat("Hi", max_tokens=1)
        before = model.memory()["CPU"].used_bytes
        reference = model.chat("Hi", images=picture(1), **SETTINGS)
        assert model.memory()["CPU"].used_bytes == before + planned_bytes
        assert model.empty_device_cache() > planned_bytes

        # A strip would make libmtmd abort, and a prompt that is too long is refused before anything is encoded.
        for size in ((3000, 1), (1, 3000), (1, 1)):
            assert model.chat("Hi", images=[picture(1).resize(size)], **SETTINGS).tokens
        with pytest.raises(llmrun.ContextOverflowError):
            model.chat("Hi", images=[picture(1)] * 8)
        with pytest.raises(llmrun.ArgumentError, match="prompt_logprobs"):
            model.chat("Hi", images=[picture(1)], prompt_logprobs=True)
        assert model.status()["recoveries"] == 0

        next((stream := model.stream("Hi", images=[picture(1)], **SETTINGS | {"max_tokens": 300})).chunks())
        os.kill(model.status()["pid"], signal.SIGKILL)
        assert stream.reply().tokens[:4] == reference.tokens[:4]

        model.empty_device_cache()
        tiny_vision.projector_path(path).unlink()
        with pytest.raises(llmrun.ModelError, match=r"mmproj-F32\.gguf has changed or is gone"):
            model.chat("Hi", images=[picture(2)])
        assert model.chat("Hi", max_tokens=1).tokens


def test_an_image_that_no_ubatch_holds_is_refused_or_scaled_down(tmp_path, caplog):
    with llmrun.load(tiny_vision.write("gemma3", tmp_path), local=True, context=512, ubatch_size=32) as model:
        assert "Images need -ub 64" in model.load().notes[-1]
        with pytest.raises(llmrun.ArgumentError, match="-ub 64 or more"):
            model.chat("Hi", images=[picture(1)])
        later = [*about(picture(1)), {"role": "assistant", "content": "A"}, {"role": "user", "content": "So?"}]
        assert model.chat(later, max_tokens=1).tokens and "Earlier images are left out" in caplog.text
    with llmrun.load(tiny_vision.write("gemma4", tmp_path / "4"), local=True, context=512, ubatch_size=64) as model:
        assert model.chat("Hi", images=[picture(1), picture(1, (900, 700))], max_tokens=1).tokens


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's memory")
def test_a_projector_without_room_for_its_buffers_fails_only_its_request(tmp_path):
    path = tiny_vision.write("gemma3", tmp_path)
    tiny_vision.write_projector("gemma3", tiny_vision.projector_path(path), tiny.WIDTH, is_large=True)
    with llmrun.load(path, local=True, context=512) as model:
        assert 2**30 < model.load().devices[0].projector_bytes < 1.1 * 2**30
        engine = psutil.Process(model.status()["pid"])
        engine.rlimit(psutil.RLIMIT_AS, (engine.memory_info().vms + 600 * 2**20,) * 2)
        with pytest.raises(llmrun.ModelError, match="no room for its buffers"):
            model.chat("Hi", images=[picture(1)])
        assert model.chat("Hi", max_tokens=1).tokens and model.status()["recoveries"] == 0


def test_a_projector_can_be_named_or_left_out_and_a_wrong_one_is_refused_by_name(tmp_path):
    path = tiny_vision.write("gemma3", tmp_path / "a")
    wide = tiny_vision.write_projector("gemma3", tmp_path / "wide.gguf", 2 * tiny.WIDTH)
    with pytest.raises(llmrun.ModelError, match=r"wide\.gguf is a projector for a model of width 128.* width 64"):
        llmrun.load(path, mmproj=wide)
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(tiny_vision.projector_path(path).read_bytes().replace(b"mm.soft_emb", b"mm.hard_emb"))
    with pytest.raises(llmrun.ModelError, match=r"broken\.gguf can't be loaded.*soft_emb"):
        llmrun.load(path, mmproj=broken, local=True, context=256)

    with llmrun.load(path, mmproj=False, local=True, context=256) as model:
        assert "vision" not in model.info().capabilities and model.load().projector is None
        with pytest.raises(llmrun.ArgumentError, match="no vision: it was loaded with --no-mmproj"):
            model.chat("Hi", images=[picture(1)])
    moved = tiny_vision.projector_path(path).rename(tmp_path / "eyes.gguf")
    with llmrun.load(path, mmproj=moved, local=True, context=256) as model:
        assert model.chat("Hi", images=[picture(1)], max_tokens=1).usage.prompt_tokens > tiny_vision.GEMMA3_TOKENS

"""The released Python names."""

import asyncio
import inspect
import operator
import subprocess
import sys

import pytest

import llmrun
from tests.released.common import lacks
from tests.support import tiny

NAMES = ["load", "plan", "Chunk", "Model", "ModelParams", "Plan", "Pool", "Reply", "Stream", "ToolCall"]
ERRORS = {
    "Error": [],
    "ArgumentError": [],
    "ContextOverflowError": ["ArgumentError"],
    "TemplateError": ["ArgumentError"],
    "UnknownModelError": ["ArgumentError"],
    "IncompleteError": [],
    "BusyError": [],
    "ModelError": [],
    "WorkerError": [],
    "EngineError": [],
    "SetupError": [],
}


def model_params(
    rpc=(),
    devices=None,
    tensor_split=(),
    layers=(),
    gpu_layers=None,
    split_mode="layer",
    main_gpu=None,
    tensor_overrides=(),
    cpu_experts=False,
    load_mode="auto",
    metadata_overrides=(),
): ...


SIGNATURES = {
    "load": lambda model=None, *, params=None, presets=None, models_dir=None, **options: ...,
    "plan": lambda model=None, *, params=None, presets=None, models_dir=None, retime=False, **options: ...,
    "Pool": lambda models=(), *, params=None, presets=None, models_dir=None, **options: ...,
    "ModelParams": model_params,
    "Model.chat": lambda self, messages, *, system=None, **options: ...,
    "Model.stream": lambda self, messages, *, system=None, **options: ...,
    "Model.complete": lambda self, prompt, **options: ...,
    "Model.stream_completion": lambda self, prompt, **options: ...,
    "Model.tokenize": lambda self, text, *, add_special=False, parse_special=True: ...,
    "Model.detokenize": lambda self, tokens: ...,
    "Model.count_tokens": lambda self, messages, *, system=None, **options: ...,
    "Model.embed": lambda self, texts, *, normalize=True, truncate=False: ...,
    "Model.rerank": lambda self, query, texts, *, truncate=False: ...,
    "Model.keep_alive": lambda self, seconds: ...,
    "Model.flush_cache": lambda self, *, timeout=0: ...,
    "Model.empty_device_cache": lambda self, *, timeout=0: ...,
    "Model.pause": lambda self, mode="in_place", *, empty_device_cache=False: ...,
    "Model.reload": lambda self, model=None, *, lora=None, timeout=None, abort=False: ...,
    "Model.unload": lambda self, *, timeout=0: ...,
    **{f"Model.{name}": lambda self: ... for name in ("info", "resume", "memory", "load", "status", "close")},
    "Pool.get": lambda self, name=None: ...,
    **{f"Pool.{name}": lambda self: ... for name in ("names", "infos", "status", "preload", "close")},
    **{f"Stream.{name}": lambda self: ... for name in ("reply", "chunks", "achunks", "cancel")},
    "ModelParams.with_rpc": lambda self, *hosts: ...,
    "ModelParams.with_devices": lambda self, devices: ...,
    "ModelParams.with_tensor_split": lambda self, shares: ...,
    "ModelParams.with_layers": lambda self, layers: ...,
    "ModelParams.with_gpu_layers": lambda self, count: ...,
    "ModelParams.with_split_mode": lambda self, mode: ...,
    "ModelParams.with_main_gpu": lambda self, device: ...,
    "ModelParams.with_tensor_overrides": lambda self, overrides: ...,
    "ModelParams.with_cpu_experts": lambda self, blocks=True: ...,
    "ModelParams.with_load_mode": lambda self, mode: ...,
    "ModelParams.with_metadata_overrides": lambda self, overrides: ...,
    "ToolCall.result": lambda self, value: ...,
    "Plan.to_dict": lambda self: ...,
}
BUILDERS = [  # the name, an argument, and how it reads back
    ("rpc", "127.0.0.1:50052", ("127.0.0.1:50052",)),
    ("devices", ["CUDA0"], ("CUDA0",)),
    ("devices", [], ()),
    ("tensor_split", [3, 1], (3.0, 1.0)),
    ("layers", {"CPU": 2}, (("CPU", 2),)),
    ("gpu_layers", -1, -1),
    *(("split_mode", mode, mode) for mode in ("layer", "none", "row", "tensor")),
    ("main_gpu", "CUDA0", "CUDA0"),
    ("tensor_overrides", {"ffn": "CPU"}, (("ffn", "CPU"),)),
    ("cpu_experts", True, True),
    ("cpu_experts", 3, 3),
    *(("load_mode", mode, mode) for mode in ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")),
    ("metadata_overrides", {"key": 1}, (("key", 1),)),
]
CACHE_TYPES = ["f16", "f32", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
SETTINGS = {
    "logit_bias": {97: 100, 98: False},
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "temperature": 0.5,
    "seed": 7,
    "repetition_penalty": 1.01,
    "repeat_penalty": 1.01,
    "repeat_last_n": -1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.1,
    "dry_base": 1.5,
    "dry_allowed_length": 3,
    "dry_penalty_last_n": -1,
    "dry_sequence_breakers": ["\n"],
    "max_tokens": 3,
    "stop": ["END"],
    "ignore_eos": True,
    "n": 2,
    "logprobs": True,
    "top_logprobs": 2,
    "prompt_logprobs": True,
    "cache_prompt": False,
}
AAA = {"max_tokens": 3, "logit_bias": {97: 100}}
TOOL = {
    "name": "weather",
    "description": "",
    "parameters": {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]},
    "strict": True,
}


def missing(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.fixture(scope="module")
def loaded(tiny_path, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}!")
    options = {"context": 2048, "threads": 1, "ubatch_size": 64, "memory": {"CPU": "1G"}, "local": True}
    with llmrun.load(
        tiny_path, params=llmrun.ModelParams().with_devices([]), chat_template_file=template, **options
    ) as model:
        yield model


def test_exports():
    assert {*NAMES, *ERRORS} <= set(llmrun.__all__)
    assert not missing(llmrun, " ".join([*NAMES, *ERRORS]))


def test_errors_keep_their_bases():
    for name, bases in ERRORS.items():
        assert all(issubclass(getattr(llmrun, name), getattr(llmrun, base)) for base in ("Error", *bases)), name
    assert issubclass(llmrun.Error, Exception) and issubclass(llmrun.ArgumentError, ValueError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_means_the_same(name):
    now = inspect.signature(operator.attrgetter(name)(llmrun)).parameters
    released = inspect.signature(SIGNATURES[name]).parameters
    for place, old in enumerate(released.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            assert old.kind in [each.kind for each in now.values()]
            continue
        assert now[old.name].kind in (old.kind, old.POSITIONAL_OR_KEYWORD)
        assert old.default is old.empty or now[old.name].default == old.default
        assert old.kind == old.KEYWORD_ONLY or list(now)[place] == old.name
    added = [each for each in now.values() if each.name not in released]
    assert all(each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in added)


def test_builders_read_back_and_leave_the_original():
    params = llmrun.ModelParams()
    for name, argument, expected in BUILDERS:
        assert getattr(getattr(params, f"with_{name}")(argument), name) == expected
    assert params == llmrun.ModelParams()
    with pytest.raises(AttributeError):
        params.gpu_layers = 1


def test_to_c():
    script = """
import llmrun
from llmrun.native import to_c
import llama_cpp
owned = to_c(params=llmrun.ModelParams().with_gpu_layers(5).with_tensor_split([3, 1]))
print(isinstance(owned.struct, llama_cpp.llama_model_params), owned.struct.n_gpu_layers, owned.struct.tensor_split[:3])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "True 5 [3.0, 1.0, 0.0]\n", result.stderr


def test_load_keywords_are_accepted(tiny_path, tmp_path):
    """By a pool, which checks them as `load` does and loads nothing."""
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    (tmp_path / "presets.toml").write_text("")
    path = tiny.write("moe", tmp_path / "moe.gguf")
    for keywords in (
        {"context": 0, "threads": 1, "parallel": 2, "batch_size": 64, "ubatch_size": 32},
        *({"flash_attention": each} for each in ("on", "off", "auto")),
        *({"cache_type_k": each, "cache_type_v": each} for each in CACHE_TYPES),
        {"rpc": [], "worker_wait": 5, "memory": {"CPU": 2**30}},
        {"devices": ["CUDA0", "CUDA1"], "tensor_split": [1, 2], "gpu_layers": -1},
        {"layers": {"CPU": 6}},
        {"split_mode": "none", "main_gpu": 0},
        {"tensor_overrides": {"ffn": "CPU"}, "cpu_experts": True},
        {"load_mode": "mmap", "metadata_overrides": {"llama.context_length": 64}},
        {"lora": tiny.write_lora(tmp_path / "lora.gguf"), "chat_template_file": tmp_path / "chat.jinja"},
        {"spec": "off"},
        {"spec": "auto", "draft_tokens": 4, "draft_model": tiny_path, "draft_context": 512},
        {"idle_empty": 60, "idle_unload": 600},
        {"presets": tmp_path / "presets.toml", "models_dir": tmp_path, "params": llmrun.ModelParams()},
    ):
        llmrun.Pool([path], local=True, **keywords).close()
    with pytest.raises(llmrun.ArgumentError):
        llmrun.Pool([tiny_path], no_such_keyword=1)


def test_a_reply_with_every_setting(loaded):
    for reply in (loaded.chat("Hi", system="So", **SETTINGS), loaded.complete("SoHi!", **SETTINGS)):
        assert isinstance(reply, llmrun.Reply) and len(reply.choices) == 2
        for each in (reply, *reply.choices):
            assert (each.text, each.finish_reason, list(each.tokens)) == ("aaa", "length", [97, 97, 97])
            assert not (
                each.reasoning or each.tool_calls or lacks(each.message, {"role": "assistant", "content": "aaa"})
            )
            first = each.logprobs[0]
            assert (first.id, first.text, first.bytes, len(first.top)) == (97, "a", b"a", 2) and first.logprob < 0
        assert (str(reply), reply.value, reply.seed, len(reply.prompt_logprobs)) == ("aaa", None, 7, 6)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 6, 12)
        assert not missing(reply.usage, "cached_tokens")
        assert not missing(reply.timings, "prefill_s decode_s prefill_tokens_per_s decode_tokens_per_s")
        assert not missing(reply.timings, "draft_tokens draft_tokens_accepted")
    with pytest.raises(llmrun.ArgumentError):
        loaded.chat("Hi", no_such_setting=1)


def test_structure_tools_and_reasoning(loaded):
    for ask in (loaded.chat, loaded.complete):
        assert ask("Hi", schema={"const": [1]}).value == [1]
        assert ask("Hi", regex="yes").text == ask("Hi", grammar='root ::= "yes"').text == "yes"
    stream = loaded.stream("Hi", tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
    pieces = [piece for chunk in stream.chunks() for piece in chunk.tool_calls]
    (call,) = stream.reply().tool_calls
    assert isinstance(call, llmrun.ToolCall) and stream.reply().finish_reason == "tool_calls"
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    assert (pieces[0].index, pieces[0].id, pieces[0].name) == (0, call.id, "weather")
    assert "".join(each.arguments for each in pieces) == call.arguments_json
    assert not lacks(call.result("Rain"), {"role": "tool", "tool_call_id": call.id, "content": "Rain"})
    for choice in ("auto", "none", "weather"):
        loaded.chat("Hi", tools=[{"type": "function", "function": TOOL}], tool_choice=choice, max_tokens=1)
    for reasoning in (None, False, "none"):
        assert loaded.chat("Hi", reasoning=reasoning, **AAA).text == "aaa"
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    assert loaded.chat(begun, continue_final_message=True, **AAA).text == "aaa"


def test_streams(loaded):
    async def read():
        async with loaded.stream("Hi", **AAA) as stream:
            texts = [text async for text in stream]
        chunks = [chunk.text async for chunk in loaded.stream("Hi", **AAA).achunks()]
        return "".join(texts), "".join(chunks), (await loaded.stream("Hi", **AAA)).text

    assert asyncio.run(read()) == ("aaa", "aaa", "aaa")
    with loaded.stream_completion([1, 2], **AAA) as stream:
        assert isinstance(stream, llmrun.Stream) and "".join(stream) == stream.reply().text == "aaa"
        assert (stream.prompt_tokens, stream.backlog) == (2, 0)
    first, *_, last = loaded.stream("Hi", **AAA).chunks()
    assert isinstance(first, llmrun.Chunk) and (first.index, first.text, last.finish_reason) == (0, "", "length")
    assert not missing(first, "reasoning tool_calls logprobs")


def test_a_model_and_its_plan(loaded):
    assert isinstance(loaded, llmrun.Model) and (loaded.name, list(loaded.aliases), loaded.context) == (
        "tiny",
        [],
        2048,
    )
    assert (loaded.tokenize("Hi"), loaded.detokenize([72, 105]), loaded.count_tokens("Hi")) == ([72, 105], "Hi", 4)
    assert loaded.count_tokens("Hi", tools=[TOOL]) > 4
    info = loaded.info()
    assert (info.architecture, info.width, info.context, info.trained_context) == ("llama", 64, 2048, 32768)
    assert {"completion", "tools"} <= set(info.capabilities)
    assert not missing(info, "path file_bytes modified_at chat_template")
    assert not missing(loaded.memory()["CPU"], "weights_bytes kv_bytes compute_bytes used_bytes available_bytes")
    assert not lacks(loaded.status(), {"name": "tiny", "state": "ready", "plan": {"context": 2048}})
    plan = loaded.load()
    assert isinstance(plan, llmrun.Plan) and (plan.context, plan.ubatch_size) == (2048, 64)
    assert not missing(plan, "cpu_experts draft_device unused notes llama_server_flags quants")
    assert not missing(plan.predicted, "decode_tokens_per_s prefill_tokens_per_s turn")
    assert not missing(plan.devices[0], "name blocks output weights_bytes kv_bytes compute_bytes budget_bytes")
    assert not lacks(plan.to_dict(), {"devices": [{"name": "CPU", "blocks": 6, "output": True}]})


def test_errors_are_raised_for_the_same_causes(loaded, tmp_path):
    with pytest.raises(llmrun.ContextOverflowError) as caught:
        loaded.complete([1] * 3000)
    assert (caught.value.prompt_tokens, caught.value.context) == (3000, 2048)
    with pytest.raises(llmrun.IncompleteError):
        _ = loaded.chat("Hi", schema={"const": "a long text"}, max_tokens=1).value
    with pytest.raises(llmrun.ModelError):
        llmrun.load(tmp_path / "absent.gguf")


def test_a_pool_of_embedders(tmp_path):
    paths = [tiny.write("llama", tmp_path / f"{name}.gguf", metadata={"llama.pooling_type": 1}) for name in "ab"]
    with llmrun.Pool(paths, context=256, threads=1, local=True) as pool:
        assert (pool.names(), pool.ready, pool.infos()["a"].width) == (["a", "b"], False, 64)
        vectors = pool.get("a").embed(["Hi", "Ho"])
        assert isinstance(vectors, list) and [len(each) for each in vectors] == [64, 64] and vectors.prompt_tokens == 6
        assert not lacks(pool.status(), [{"name": "a", "state": "ready"}, {"name": "b", "state": "unloaded"}])
        with pytest.raises(llmrun.UnknownModelError):
            pool.get("c")

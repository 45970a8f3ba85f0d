import pytest

import llmrun
from tests.support import tiny
from tests.support.replies import GREEDY, assert_same, rescorer

PROMPT = "hello there"
SETTINGS = {"max_tokens": 12, "ignore_eos": True, **GREEDY}


def reply(path, **options):
    with llmrun.load(path, **options) as model:
        return model.complete(PROMPT, **SETTINGS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rpc_servers": "a:1"}, "'rpc_servers' is not a load option"),
        ({"contxt": 512}, "Did you mean 'context'"),
        ({"context": -1}, "context must be"),
        ({"parallel": 257}, "1 to 256"),
        ({"threads": 0}, "threads must be"),
        ({"params": {"gpu_layers": 1}}, "ModelParams"),
        ({"batch_size": 32, "ubatch_size": 64}, "larger than batch_size"),
        ({"cache_type_k": "q3"}, "f16"),
        ({"cache_type_v": "q8_0", "flash_attention": False}, "needs flash attention"),
        ({"lora": "missing.gguf"}, "none at missing.gguf"),
        ({"layers": {"CPU": 5}}, "5 blocks, but the model has 6"),
        ({"tensor_overrides": {"fnn": "CPU"}}, "matches none"),
        ({"cpu_experts": True}, "no experts"),
        ({"devices": ["CUDA9"]}, "no device 'CUDA9'"),
        ({"metadata_overrides": {"llama.contxt_length": 5}}, "ignored the metadata override llama.contxt_length"),
        ({"metadata_overrides": {"llama.context_length": "5"}}, "not of type str"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tiny_path, options, message):
    with pytest.raises(llmrun.ArgumentError, match=message):
        llmrun.load(tiny_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"context": 30, "parallel": 256},
        {"batch_size": 1},
        {"batch_size": 64, "ubatch_size": 2},
        {"flash_attention": "off", "cache_type_k": "f32", "load_mode": "none", "threads": 1},
        {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    ],
    ids=str,
)
def test_other_shapes_give_the_same_reply(tiny_path, options):
    assert_same(reply(tiny_path, **options), reply(tiny_path), rescorer(tiny_path, PROMPT, **SETTINGS), tolerance=0.2)


def test_a_request_is_no_longer_than_the_model_was_trained_for(tiny_path):
    with llmrun.load(tiny_path, context=512, metadata_overrides={"llama.context_length": 100}) as model:
        assert (model.context, model.status()["plan"]["context"]) == (100, 512)


def test_any_shard_loads_the_whole_model(tmp_path, tiny_path):
    tiny.write("llama", tmp_path / "m.gguf", shards=3)
    assert reply(tmp_path / "m-00002-of-00003.gguf").tokens == reply(tiny_path).tokens


def test_a_lora_adapter_changes_the_reply(tmp_path, tiny_path):
    adapter = tiny.write_lora(tmp_path / "adapter.gguf")
    assert reply(tiny_path, lora=adapter).tokens != reply(tiny_path).tokens
    with pytest.raises(llmrun.ModelError, match="not a LoRA adapter"):
        llmrun.load(tiny_path, lora=tiny_path)
    with pytest.raises(llmrun.ModelError, match="--lora"):
        llmrun.load(adapter)


def test_a_file_cut_inside_its_last_tensor_is_named(tmp_path, tiny_path):
    (path := tmp_path / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-100])
    with pytest.raises(llmrun.ModelError, match=r"cut\.gguf.*truncated"):
        llmrun.load(path)


@pytest.mark.slow
def test_a_broken_template_fails_chat_only_and_can_be_replaced(tmp_path):
    path = tiny.write("llama", tmp_path / "m.gguf", "{% if %}")
    with llmrun.load(path) as model:
        assert model.complete("a", max_tokens=1).tokens
        with pytest.raises(llmrun.TemplateError, match="--chat-template-file"):
            model.chat("a")
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content * 3 }}")
    with llmrun.load(path, chat_template_file=template) as model:
        assert model.count_tokens("ab") == 7


@pytest.mark.slow
def test_the_files_own_sampling_settings_are_the_defaults(tmp_path):
    with llmrun.load(tiny.write("llama", tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1})) as model:
        for options, distinct in (({}, 1), ({"top_k": 40}, 4)):
            assert len({each.tokens for each in model.complete("a", n=4, max_tokens=9, **options).choices}) == distinct

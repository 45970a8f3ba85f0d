import json

import pytest

from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from tests.support import sketch, tiny
from tests.support.hub import running_hub
from tests.support.processes import run_cli


def test_the_drawing_and_the_json_tell_the_same_plan(model_path, workers):
    a, b = (worker.address for worker in workers)
    flags = (model_path, "--rpc", f"{a},{b}", "-dev", f"{a},{b}", "--memory", f"{a}=1M,RPC1=400M", "-c", 2048)
    drawn, plan = run_cli("plan", *flags).stdout, json.loads(run_cli("plan", *flags, "--json").stdout)
    assert [(each["name"], each["blocks"]) for each in plan["devices"]] == [("CPU", 0), (b, 30)]
    assert plan["devices"][1]["budget_bytes"] == 400 * 2**20 and plan["context"] == 2048
    assert min(plan["predicted"][f"{phase}_tokens_per_s"] for phase in ("decode", "prefill")) > 0
    for text in (f"{b}: 30 blocks", "of 400 MiB", "KV 45 MiB", f"Left out: {a} has 1.0 MiB", "the first token in"):
        assert text in drawn
    assert "8 slots and 24 spare sequences" in drawn and (plan["parallel"], plan["spare_sequences"]) == (8, 24)
    assert f"For llama-server: --rpc {b} -dev RPC0 -ngl 31" in drawn
    assert "#" in run_cli("plan", *flags, env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize(
    ("memory", "status", "text"), [("CPU=6", 2, "such as 6G"), ("6G", 2, "CUDA0=6G"), ("CPU=0", 1, "short by")]
)
def test_bad_caps(tiny_path, memory, status, text):
    result = run_cli("plan", tiny_path, "--memory", memory)
    assert (result.returncode, result.stdout) == (status, "") and text in result.stderr


@pytest.fixture
def hub(tmp_path):
    with running_hub() as hub:
        hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        yield hub


@pytest.mark.slow
def test_a_repository_is_planned_from_headers_alone(hub, tmp_path):
    for name, kind in (("Q4_0", 2), ("Q8_0", 8), ("F16", 1)):
        write_llama(tmp_path / name, LlamaShape(8, 512, 1536, 8, 2, 64, 1024), lambda *_, kind=kind: kind)
    hub.repos["some/model"] = {f"m-{name}.gguf": (tmp_path / name).read_bytes() for name in ("Q4_0", "Q8_0", "F16")}
    flags = ("--memory", "CPU=45M", "-c", 1024, "-ub", 64)

    remote = json.loads(run_cli("plan", "some/model:Q8_0", *flags, "--json", env=hub.env).stdout)
    assert remote["devices"] == json.loads(run_cli("plan", tmp_path / "Q8_0", *flags, "--json").stdout)["devices"]
    assert [(each["name"], each["fits"]) for each in remote["quants"]] == [
        ("Q4_0", True),
        ("Q8_0", True),
        ("F16", False),
    ]
    too_large = run_cli("plan", "some/model:F16", *flags, env=hub.env)
    assert too_large.returncode == 1 and "Q8_0, 25 MiB" in too_large.stderr
    assert hub.sent_bytes < 2**20 and not list((tmp_path / "hf").rglob("*.gguf"))


def test_every_shard_of_a_repositorys_model_is_counted(hub, tmp_path, tiny_path):
    tiny.write("llama", tmp_path / "m-Q8_0.gguf", shards=3)
    hub.repos["some/shards"] = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*.gguf")}
    hub.ranges = False
    remote, local = (
        json.loads(run_cli("plan", name, "--json", env=hub.env).stdout) for name in ("some/shards", tiny_path)
    )
    assert remote["devices"][0]["weights_bytes"] == local["devices"][0]["weights_bytes"]


def test_a_repositorys_file_that_is_too_new_is_named_as_it_is_there(hub, tmp_path):
    path = sketch.write(tmp_path / "m.gguf", "future", metadata={"future.block_count": 1})
    hub.repos["some/new"] = {"m-Q8_0.gguf": path.read_bytes()}
    result = run_cli("plan", "some/new", env=hub.env)
    assert result.returncode == 1
    assert "can't load m-Q8_0.gguf: it has the architecture 'future'" in " ".join(result.stderr.split())


def test_safetensors_are_estimated_from_their_configuration(hub, model_path):
    config = {
        "architectures": ["LlamaForCausalLM"],
        **{"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192},
        "tie_word_embeddings": True,
    }
    hub.repos["some/tensors"] = {"config.json": json.dumps(config).encode(), "model.safetensors": b"never read"}
    remote, local = (
        json.loads(run_cli("plan", name, "--json", env=hub.env).stdout) for name in ("some/tensors", model_path)
    )
    for kind in ("weights_bytes", "kv_bytes", "compute_bytes"):
        assert remote["devices"][0][kind] == local["devices"][0][kind]
    assert "estimate" in remote["notes"][0] and hub.downloads == [("config.json", 0)]

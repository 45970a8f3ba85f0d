"""The released commands, flags and variables."""

import os
import plistlib
import re
import subprocess
import sys

import pytest

from tests.released.common import ROOT, cli, put
from tests.support.hub import running_hub

# A line has an option's spellings, then = if it takes a value, then its variable.
LOAD = """
-c --ctx-size = LLMRUN_CTX_SIZE
-t --threads = LLMRUN_THREADS
-np --parallel = LLMRUN_PARALLEL
-b --batch-size = LLMRUN_BATCH_SIZE
-ub --ubatch-size = LLMRUN_UBATCH_SIZE
-fa --flash-attn = LLMRUN_FLASH_ATTN
-ctk --cache-type-k = LLMRUN_CACHE_TYPE_K
-ctv --cache-type-v = LLMRUN_CACHE_TYPE_V
--rpc = LLMRUN_RPC
--local LLMRUN_LOCAL
--worker-wait = LLMRUN_WORKER_WAIT
-dev --device = LLMRUN_DEVICE
-ts --tensor-split = LLMRUN_TENSOR_SPLIT
--layers = LLMRUN_LAYERS
--memory = LLMRUN_MEMORY
-ngl --gpu-layers --n-gpu-layers = LLMRUN_GPU_LAYERS
-sm --split-mode = LLMRUN_SPLIT_MODE
-mg --main-gpu = LLMRUN_MAIN_GPU
-ot --override-tensor = LLMRUN_OVERRIDE_TENSOR
-cmoe --cpu-moe LLMRUN_CPU_MOE
-ncmoe --n-cpu-moe = LLMRUN_N_CPU_MOE
--lora = LLMRUN_LORA
--chat-template-file = LLMRUN_CHAT_TEMPLATE_FILE
--spec = LLMRUN_SPEC
--draft-tokens = LLMRUN_DRAFT_TOKENS
-md --model-draft --spec-draft-model = LLMRUN_MODEL_DRAFT
--draft-context = LLMRUN_DRAFT_CONTEXT
--idle-empty = LLMRUN_IDLE_EMPTY
--idle-unload = LLMRUN_IDLE_UNLOAD
--presets = LLMRUN_PRESETS
--models-dir = LLMRUN_MODELS_DIR
-v --verbose LLMRUN_VERBOSE
""".strip().splitlines()
SERVER = ["--host = LLMRUN_HOST", "--port = LLMRUN_PORT", "--api-key = LLMRUN_API_KEY"]
PRESETS, MODELS_DIR, RPC = "--presets = LLMRUN_PRESETS", "--models-dir = LLMRUN_MODELS_DIR", "--rpc = LLMRUN_RPC"
COMMANDS = {
    "chat": [
        *LOAD,
        "-p --prompt =",
        "--system = LLMRUN_SYSTEM",
        "--temperature --temp = LLMRUN_TEMPERATURE",
        "-n --max-tokens = LLMRUN_MAX_TOKENS",
        "--seed = LLMRUN_SEED",
        "--set = LLMRUN_SET",
    ],
    "serve": [
        *LOAD,
        *SERVER,
        "-a --alias = LLMRUN_ALIAS",
        "--insecure LLMRUN_INSECURE",
        "--allow-origin = LLMRUN_ALLOW_ORIGIN",
        "--allow-host = LLMRUN_ALLOW_HOST",
        "--drain = LLMRUN_DRAIN",
        "--print-unit =",
    ],
    "plan": [*LOAD, "--json", "--retime"],
    "ps": SERVER,
    "unload": [*SERVER, "--timeout ="],
    "pull": [PRESETS, MODELS_DIR],
    "ls": ["-a --all", PRESETS, MODELS_DIR],
    "rm": [MODELS_DIR],
    "devices": [RPC, "--local LLMRUN_LOCAL", "--json"],
    "worker": [
        "--listen = LLMRUN_WORKER_LISTEN",
        "--name = LLMRUN_WORKER_NAME",
        "--device = LLMRUN_WORKER_DEVICE",
        "--memory = LLMRUN_WORKER_MEMORY",
        "--cache = LLMRUN_WORKER_CACHE",
        "-t --threads = LLMRUN_WORKER_THREADS",
        "--plain LLMRUN_WORKER_PLAIN",
        "--insecure LLMRUN_WORKER_INSECURE",
        "--drain = LLMRUN_WORKER_DRAIN",
        "--print-unit =",
        "-v --verbose LLMRUN_WORKER_VERBOSE",
    ],
    "pair": ["--address ="],
    "unpair": [],
    "setup": ["--backend ="],
    "doctor": [RPC, "--port = LLMRUN_PORT", PRESETS, "--json"],
}


def entries(text):
    """The words of each option's entry in a help text, by each of its spellings."""
    found = {}
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        spellings = re.match(r"-[\w-]+(, -[\w-]+)*", entry)[0].split(", ")
        found |= dict.fromkeys(spellings, frozenset(re.findall(r"[\w-]+", entry)))
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_their_variables(command):
    """The flags are parsed before the help is shown, and the help names the variable that each one reads."""
    options = [line.split() for line in COMMANDS[command]]
    given = [each for words in options for flag in words if flag[0] == "-" for each in [flag, *["1"] * ("=" in words)]]
    # With its value attached, a flag that has become a switch is refused.
    given += [f"{flag}=1" for words in options for flag in words if flag[:2] == "--" and "=" in words]
    shown = entries(cli(command, "--help", *given).stdout)
    for words in [*options, ["-h", "--help"]]:
        assert set(words) - {"="} <= shown.get(words[0], set())


def test_the_top_level_and_exit_statuses(tmp_path):
    assert {"--version", "--install-completion", "--show-completion"} <= entries(cli("-h").stdout).keys()
    assert re.match(r"llmrun \d+\.\d+", cli("--version").stdout)
    cli("ls", "--help", "--no-such-flag", status=2)
    cli("pull", tmp_path / "absent.gguf", status=1)


def test_chat_reads_variables_and_a_flag_wins(tiny_path):
    env = {"LLMRUN_CTX_SIZE": "512", "LLMRUN_MAX_TOKENS": "9", "LLMRUN_SET": 'logit_bias={"97": 100}'}
    env |= {"LLMRUN_LOCAL": "1", "LLMRUN_MODELS_DIR": str(tiny_path.parent)}
    result = cli("chat", "tiny", "-p", "Hi", "-n", 3, "-t", 1, "-dev", "none", "-fa", "on", env=env)
    assert result.stdout == "aaa\n" and "512" in result.stderr


def test_units(own_home):
    """An installed unit goes on starting llmrun in this way."""
    job = plistlib.loads(cli("worker", "--memory", "6G", "--print-unit", "launchd").stdout.encode())
    assert job["ProgramArguments"][-3:] == ["worker", "--memory", "6G"]
    unit = cli("serve", "--api-key", "secret", "--print-unit", "systemd").stdout
    assert "[Service]" in unit and "LLMRUN_API_KEY=secret" in unit


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's folders")
def test_the_usual_folders_and_other_programs_variables(tmp_path):
    put(tmp_path / ".config/llmrun/presets.toml", b'[presets.mine]\nmodel = "me/any"')
    record = {"version": 1, "source": "me/own", "quant": "Q8_0", "default": True, "inputs": [], "fingerprint": ""}
    put(tmp_path / ".local/share/llmrun/models/own.json", record | {"files": [str(put(tmp_path / "own", b"GGUF"))]})
    put(tmp_path / "hf/hub/models--me--cached/snapshots/c0ffee/m-Q8_0.gguf", b"GGUF")
    put(tmp_path / ".lmstudio/models/me/studio/m-Q8_0.gguf", b"GGUF")
    put(tmp_path / "other/blobs/sha256-1", b"GGUF")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}
    put(tmp_path / "other/manifests/registry.ollama.ai/library/llama/3b", {"layers": [layer]})
    env = dict.fromkeys(
        ("LLMRUN_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), ""
    )
    env |= {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf"), "OLLAMA_MODELS": str(tmp_path / "other")}
    names = {line.split()[0] for line in cli("ls", "--all", env=env).stdout.splitlines()}
    assert {"mine", "me/own:Q8_0", "me/cached:Q8_0", "me/studio:Q8_0", "llama:3b"} <= names
    assert {"smollm2:135m", "smollm2:360m", "smollm2:1.7b", "all-minilm", "ms-marco-minilm"} <= names


def test_pull_sends_hf_token_and_fills_hf_hub_cache(own_home, tiny_path, tmp_path):
    with running_hub() as hub:
        tokens = {}

        class Noting(hub.RequestHandlerClass):
            def end_headers(self):
                tokens[self.path] = self.headers["Authorization"]
                super().end_headers()

        hub.RequestHandlerClass = Noting
        hub.repos["me/tiny"] = {"t-Q8_0.gguf": tiny_path.read_bytes()}
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_sample", "HF_HOME": str(tmp_path / "hf")}
        path = cli("pull", "me/tiny:Q8_0", env=env | {"HF_HUB_CACHE": str(tmp_path / "cache")}).stdout
    assert path.startswith(str(tmp_path / "cache"))
    assert {token for asked, token in tokens.items() if "me/tiny" in asked} == {"Bearer hf_sample"}


def test_setup_reads_cmake_args(tmp_path):
    """The home is a file, so that no build can start."""
    env = {"CMAKE_ARGS": "-DGGML_VULKAN=ON", "LLMRUN_HOME": str(put(tmp_path / "file", b""))}
    assert "GGML_VULKAN" in cli("setup", "--backend", "cpu", env=env, status=1).stderr


def test_the_benchmark_keeps_the_flag_that_writes_laps():
    """It runs what scripts/bench does, without that script's set-up of .venv."""
    module = re.search(r" -m ([\w.]+)", (ROOT / "scripts/bench").read_text())[1]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "scripts", ROOT)))}
    result = subprocess.run([sys.executable, "-m", module, "--help"], env=env, capture_output=True, text=True)
    assert "--json" in entries(result.stdout), result.stderr

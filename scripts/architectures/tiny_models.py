"""Has llama.cpp write a tiny random model of each architecture, and asks llama-server what each of them writes."""

import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.client import ask
from benchmarks.servers import llama_server

from llmrun.errors import Error
from llmrun.store.gguf_header import Header, read_header

WRITER = "test-llama-archs"
UBATCH = 32
REPLY_TOKENS = 16
# With llama.cpp's own 0.1, most models all but ignore their context, so a fault in a cache could pass for rounding.
DEFAULT_STDEV = 0.3

_SEED = 1
_LONGER_CONTEXT = 512  # llama.cpp's smallest pool for a window has 256 cells, and a text should outgrow it


@dataclass(frozen=True)
class TinyModel:
    """A model's file, with what every load of it needs."""

    header: Header
    max_length: int  # of a prompt and its reply
    overrides: dict[str, int]  # of its metadata

    def tokens(self, count: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(self.header.vocabulary_size), k=count)

    @property
    def long_prompt(self) -> list[int]:
        """Returns a prompt that is several windows long, and leaves room for a few turns.

        Its last token is alone in a ubatch, or llama-server would read another token's logits on CogVLM.
        """
        ubatches = self.max_length * 3 // 5 // UBATCH
        return self.tokens(ubatches * UBATCH + 1, seed=0)


def write_models(programs: Path, stdev: float) -> list[Path]:
    """Returns models whose weights have that standard deviation. They are written once, and take 1.3 GB."""
    folder = programs.parent / f"tiny-models-{stdev}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}-partial")
        partial.mkdir(exist_ok=True)
        command = [str(programs / WRITER), "--seed", str(_SEED), "--stdev", str(stdev), "--out", str(partial)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise Error(f"{WRITER} failed:\n{result.stderr[-2000:]}")
        partial.rename(folder)
    return sorted(folder.glob("*.gguf"))


def tiny_model(path: Path) -> TinyModel:
    """Reads a model's header, and lengthens its context unless it has learnt an embedding for each position."""
    header = read_header(path)
    if "position_embd.weight" in header.tensor_bytes:
        return TinyModel(header, header.of_architecture("context_length"), {})
    key = f"{header.metadata['general.architecture']}.context_length"
    return TinyModel(header, _LONGER_CONTEXT, {key: _LONGER_CONTEXT})


def llama_servers_reply(programs: Path, model: TinyModel) -> list[tuple[int, float]]:
    """Returns the greedy reply to the long prompt, as tokens with log probabilities. Raises Error if there is none."""
    flags = ["-c", str(model.max_length), "-ub", str(UBATCH), "--threads", "1", "--fit", "off", "--no-webui"]
    for key, value in model.overrides.items():
        flags += ["--override-kv", f"{key}=int:{value}"]
    body = {"prompt": model.long_prompt, "n_predict": REPLY_TOKENS, "temperature": 0, "n_probs": 1, "ignore_eos": True}
    with llama_server(programs, model.header.path, flags, match_llmrun=False) as server:
        try:
            answer = ask(server.port, "/completion", body)
        except OSError as error:
            raise Error(f"llama-server crashed: {error}") from None
    reply = [(each["id"], each["logprob"]) for each in answer.get("completion_probabilities", [])]
    if len(reply) < REPLY_TOKENS or any(logprob is None for _, logprob in reply):  # JSON has null for a NaN
        raise Error("llama-server wrote no whole reply")
    return reply

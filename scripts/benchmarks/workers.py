"""Starts plain one-thread CPU workers behind emulated links, and makes the flags that split a model over them."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.emulated_link import Link, relay
from benchmarks.pacing import Pace, environment
from llmrun.errors import Error
from llmrun.store.gguf_header import read_header

NEAR = Link(round_trip_ms=1, megabits_per_s=1000)
WIRED = Link(round_trip_ms=2, megabits_per_s=1000)
WIFI = Link(round_trip_ms=6, megabits_per_s=200)
FAR = Link(round_trip_ms=20, megabits_per_s=200)

# For -ot. A model with tied embeddings uses token_embd as its output layer.
OUTPUT_TENSORS = r"^output\.|^output_norm\.|^token_embd\."


@contextlib.contextmanager
def workers(links: Sequence[Link | None], pace: Pace | None = None) -> Iterator[list[str]]:
    """Starts a worker behind each link, or for None on bare loopback, and yields their addresses.

    With a `pace`, each takes as long as that device would.
    Two identical processes differ in speed by a few percent, so a benchmark should take new workers often.
    """
    command = [sys.executable, "-m", "llmrun", "worker", "--plain", "--listen", "127.0.0.1:0"]
    command += ["--threads", "1", "--device", "CPU"]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in links:
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(pace))
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        addresses = []
        for link, process in zip(links, processes, strict=True):
            line = process.stderr.readline() if process.stderr else ""
            match = re.search(r"Listening on [\d.]+:(\d+)", line)
            if not match:
                raise Error(f"A worker did not start: {line}")
            port = stack.enter_context(relay(int(match[1]), link)) if link else match[1]
            addresses.append(f"127.0.0.1:{port}")
        yield addresses


def block_count(model: Path) -> int:
    return int(read_header(model).of_architecture("block_count"))


def halves(model: Path, devices: Sequence[str]) -> dict[str, int]:
    """Returns the `layers` option that gives each of two devices half of the model's blocks."""
    first, second = devices
    blocks = block_count(model)
    return {first: blocks // 2, second: blocks - blocks // 2}


def layers_in_halves(model: Path, devices: Sequence[str]) -> list[str]:
    """Returns `halves` as llmrun's flag. Without it, llmrun would keep so small a model on one device."""
    return ["--layers", ",".join(f"{device}={blocks}" for device, blocks in halves(model, devices).items())]

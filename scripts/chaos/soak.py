"""Keeps a server busy with mixed clients, some of which leave, and watches its memory, threads and descriptors."""

import argparse
import collections
import json
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx
import psutil
from benchmarks import servers
from benchmarks.workloads import question

from llmrun.config.units import MIB
from llmrun.errors import Error
from llmrun.store.fetch import fetch_model

_SAMPLES = 60
# How much each may grow from the second quarter to the last. The first fills the KV pool and the thread pools.
_ALLOWED_GROWTH = {"MiB": 16, "threads": 4, "descriptors": 8}
_STREAMED_SHARE = 0.6
_ABANDONED_SHARE = 0.2
_TIMEOUT_S = 600
_SCHEMA = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"]}
_TOOL = {"type": "function", "function": {"name": "look_up", "parameters": _SCHEMA}}


def _draw_request(rng: random.Random, model: str, embedder: str) -> tuple[str, dict[str, Any] | None]:
    """Returns a random route and its body, which is None for a GET."""
    text = f"{rng.randrange(10**4)}. {question(rng, len)}"
    tokens = rng.randint(1, 48)
    chat = {"model": model, "messages": [{"role": "user", "content": text}], "stream": rng.random() < _STREAMED_SHARE}
    limited = chat | {"max_tokens": tokens}
    kinds: list[tuple[str, dict[str, Any] | None]] = [
        ("/v1/chat/completions", limited | {"repetition_penalty": 1.1, "dry_multiplier": 0.8, "stop": ["."]}),
        ("/v1/chat/completions", limited | {"json_schema": _SCHEMA | {"title": text}}),
        ("/v1/chat/completions", limited | {"tools": [_TOOL], "tool_choice": "required"}),
        ("/v1/completions", {"model": model, "prompt": text, "max_tokens": tokens, "n": 2, "logprobs": 3}),
        ("/v1/responses", {"model": model, "input": text, "max_output_tokens": tokens, "stream": chat["stream"]}),
        ("/v1/messages", limited),
        ("/api/chat", chat | {"options": {"num_predict": tokens}}),
        ("/v1/embeddings", {"model": embedder, "input": [text] * rng.randint(1, 4)}),
        ("/tokenize", {"model": model, "content": text}),
        (rng.choice(("/status", "/metrics", "/health", "/")), None),
    ]
    return rng.choice(kinds)


def _statuses(url: str) -> Any:
    return httpx.get(f"{url}/status", trust_env=False).json()["models"]


def _send(client: httpx.Client, path: str, body: dict[str, Any] | None, rng: random.Random) -> str:
    """Sends one request, and returns "answered", "left" or a description of the failure.

    Some clients leave on purpose, either while they wait or after the first line.
    """
    leaves = rng.random() < _ABANDONED_SHARE
    is_impatient = leaves and rng.random() < 0.5
    timeout_s = rng.uniform(0.01, 5) if is_impatient else _TIMEOUT_S
    try:
        with client.stream("POST" if body else "GET", path, json=body, timeout=timeout_s) as response:
            if response.status_code != 200:
                return f"{path}: status {response.status_code}: {response.read()[:200]!r}"
            for line in response.iter_lines():
                if leaves:
                    return "left"
                data = line.removeprefix("data: ")
                if data.startswith('{"') and _is_failure(json.loads(data)):
                    return f"{path}: {line[:200]}"
    except httpx.HTTPError as error:
        if leaves and isinstance(error, httpx.TimeoutException):
            return "left"
        return f"{path}: {error!r}"
    return "answered"


def _is_failure(event: dict[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("type") == "response.failed"


def _resources(server: psutil.Process) -> dict[str, float]:
    """Returns what the server and its engines hold together."""
    processes = [server, *server.children(recursive=True)]
    memory = [each.memory_info() for each in processes]
    return {
        # Mapped files are left out, because the system may drop them, which would hide a leak.
        "MiB": sum(each.rss - getattr(each, "shared", 0) for each in memory) / MIB,
        "threads": sum(each.num_threads() for each in processes),
        "descriptors": sum(each.num_fds() for each in processes),
    }


def soak(model: str, seconds: float, clients: int, seed: int, say: Callable[[str], None]) -> list[str]:
    """Keeps a new server busy for that long, reports its progress to `say`, and returns what went wrong."""
    outcomes: list[str] = []
    samples: list[dict[str, float]] = []
    stop = threading.Event()
    with servers.llmrun([fetch_model(model), fetch_model("all-minilm")], ["-c", "4096"]) as server:
        url = f"http://127.0.0.1:{server.port}"
        chat_model, embedder = (each["name"] for each in _statuses(url))

        def run_client(rng: random.Random) -> None:
            with httpx.Client(base_url=url, trust_env=False, limits=httpx.Limits(keepalive_expiry=2)) as client:
                while not stop.is_set():
                    path, body = _draw_request(rng, chat_model, embedder)
                    outcomes.append(_send(client, path, body, rng))

        rngs = [random.Random(seed + index) for index in range(clients)]
        threads = [threading.Thread(target=run_client, args=[rng], daemon=True) for rng in rngs]
        for thread in threads:
            thread.start()
        for _ in range(_SAMPLES):
            time.sleep(seconds / _SAMPLES)
            sample = _resources(server.process)
            samples.append(sample)
            say(f"{len(outcomes)} requests; " + ", ".join(f"{value:.0f} {name}" for name, value in sample.items()))
        stop.set()
        for thread in threads:
            thread.join()
        time.sleep(1)  # so that the server notices the last clients that left
        statuses = _statuses(url)

    failures = collections.Counter(outcomes)
    answered = failures.pop("answered", 0)
    left = failures.pop("left", 0)
    say(f"{answered} were answered, {left} left, and {failures.total()} failed.")
    problems = [f"{count} times: {failure}" for failure, count in failures.items()]
    for status in statuses:
        for key in ("requests", "recoveries"):  # no request may still be open, and no engine may have crashed
            if status[key]:
                problems.append(f"{status['name']}: {status[key]} {key}")
    return problems + _leaks(samples, say)


def _leaks(samples: list[dict[str, float]], say: Callable[[str], None]) -> list[str]:
    """Reports each resource's median in each quarter of the run, and returns a problem for each that grew too much."""
    quarter_length = _SAMPLES // 4
    quarters = [samples[start : start + quarter_length] for start in range(0, _SAMPLES, quarter_length)]
    problems = []
    for name, allowed in _ALLOWED_GROWTH.items():
        medians = [statistics.median(sample[name] for sample in quarter) for quarter in quarters]
        say(f"{name}, by quarter: {', '.join(f'{each:.0f}' for each in medians)}")
        if medians[3] - medians[1] > allowed:
            problems.append(f"The {name} grew.")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:135m")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    args = parser.parse_args()
    print(f"Seed {args.seed}")
    problems = soak(args.model, 60 * args.minutes, args.clients, args.seed, lambda text: print(text, flush=True))
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    # Exiting by an exception stops the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")

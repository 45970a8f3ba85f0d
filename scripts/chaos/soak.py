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
# What may be added from the second quarter to the last. The first fills the KV pool and the pools of threads.
_SLACK = {"MiB": 16, "threads": 4, "descriptors": 8}
_SCHEMA = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"]}
_TOOL = {"type": "function", "function": {"name": "look_up", "parameters": _SCHEMA}}


def _request(rng: random.Random, model: str, embedder: str) -> tuple[str, dict[str, Any] | None]:
    text, tokens = f"{rng.randrange(10**4)}. {question(rng, len)}", rng.randint(1, 48)
    chat = {"model": model, "messages": [{"role": "user", "content": text}], "stream": rng.random() < 0.6}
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


def _visit(client: httpx.Client, path: str, body: dict[str, Any] | None, rng: random.Random) -> str:
    """Returns how it went. A fifth of the visitors leave: while they wait, or after their first line."""
    leaves = rng.random() < 0.2
    try:
        timeout = rng.uniform(0.01, 5) if leaves and rng.random() < 0.5 else 600
        with client.stream("POST" if body else "GET", path, json=body, timeout=timeout) as response:
            if response.status_code != 200:
                return f"{path}: status {response.status_code}: {response.read()[:200]!r}"
            for line in response.iter_lines():
                if leaves:
                    return "left"
                if (data := line.removeprefix("data: ")).startswith('{"') and _is_failure(json.loads(data)):
                    return f"{path}: {line[:200]}"
    except httpx.HTTPError as error:
        return "left" if leaves and isinstance(error, httpx.TimeoutException) else f"{path}: {error!r}"
    return "answered"


def _is_failure(event: dict[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("type") == "response.failed"


def _use(server: psutil.Process) -> dict[str, float]:
    family = [server, *server.children(recursive=True)]
    return {
        # Without mapped files, which the system may drop, and which would then hide a leak.
        "MiB": sum((memory := each.memory_info()).rss - getattr(memory, "shared", 0) for each in family) / MIB,
        "threads": sum(each.num_threads() for each in family),
        "descriptors": sum(each.num_fds() for each in family),
    }


def soak(model: str, seconds: float, clients: int, seed: int, say: Callable[[str], None]) -> list[str]:
    """Returns what went wrong."""
    outcomes, samples, stop = list[str](), list[dict[str, float]](), threading.Event()
    with servers.llmrun([fetch_model(model), fetch_model("all-minilm")], ["-c", "4096"]) as server:
        url = f"http://127.0.0.1:{server.port}"
        names = [each["name"] for each in httpx.get(f"{url}/status").json()["models"]]

        def visit(rng: random.Random) -> None:
            with httpx.Client(base_url=url, limits=httpx.Limits(keepalive_expiry=2)) as client:
                while not stop.is_set():
                    outcomes.append(_visit(client, *_request(rng, *names), rng))

        crowd = [threading.Thread(target=visit, args=[random.Random(seed + n)], daemon=True) for n in range(clients)]
        for each in crowd:
            each.start()
        for _ in range(_SAMPLES):
            time.sleep(seconds / _SAMPLES)
            samples.append(_use(server.process))
            say(f"{len(outcomes)} requests; " + ", ".join(f"{value:.0f} {name}" for name, value in samples[-1].items()))
        stop.set()
        for each in crowd:
            each.join()
        time.sleep(1)  # for the last to leave
        statuses = httpx.get(f"{url}/status").json()["models"]

    counts = collections.Counter(outcomes)
    say(f"{counts.pop('answered', 0)} were answered, {counts.pop('left', 0)} left, and {counts.total()} failed.")
    faults = [f"{count} times: {what}" for what, count in counts.items()]
    faults += (
        f"{each['name']}: {each[key]} {key}" for each in statuses for key in ("requests", "recoveries") if each[key]
    )
    for name, slack in _SLACK.items():
        quarters = [samples[at : at + _SAMPLES // 4] for at in range(0, _SAMPLES, _SAMPLES // 4)]
        medians = [statistics.median(each[name] for each in quarter) for quarter in quarters]
        say(f"{name}, by quarter: {', '.join(f'{each:.0f}' for each in medians)}")
        faults += [f"The {name} grew."] * (medians[3] - medians[1] > slack)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:135m")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    args = parser.parse_args()
    print(f"Seed {args.seed}")
    if faults := soak(args.model, 60 * args.minutes, args.clients, args.seed, lambda text: print(text, flush=True)):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server is stopped
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")

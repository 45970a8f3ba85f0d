"""Compares llmrun with llama-server on embedding and reranking, over HTTP."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from benchmarks.comparison import median_and_range, running_order
from benchmarks.workloads import document
from llmrun.store.fetch import fetch_model

_MODEL_BY_ROUTE = {"embeddings": "all-minilm", "rerank": "ms-marco-minilm"}
# These keep even a table of punctuation within 512 tokens, with its query.
_MAX_TEXT_CHARACTERS = 480
_MAX_QUERY_CHARACTERS = 28
_QUERY_WORDS = 8


@dataclass(frozen=True)
class _Workload:
    min_words: int  # in a text
    max_words: int
    texts: int  # in a request
    requests: int  # in a lap


_WORKLOADS = {
    "one query at a time": _Workload(min_words=5, max_words=15, texts=1, requests=32),
    "64 sentences": _Workload(min_words=8, max_words=30, texts=64, requests=1),
    "16 passages": _Workload(min_words=60, max_words=80, texts=16, requests=1),
}


def compare_embedding(programs: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns pairs of llmrun's and llama-server's texts a second. There are two for each lap."""
    print("\n| Route | Workload | llmrun, texts/s | Over llama-server | Range |\n|---|---|---|---|---|")
    results = {}
    for route, model in _MODEL_BY_ROUTE.items():
        path = fetch_model(model)
        with (
            servers.llmrun(path, []) as ours,
            servers.llama_server(programs, path, [f"--{route}"]) as theirs,
            httpx.Client(timeout=300, trust_env=False) as client,
        ):
            for name, workload in _WORKLOADS.items():
                pairs = []
                for lap in range(1 + 2 * laps):
                    bodies = _bodies(route, workload, rng)
                    texts_per_s = {}
                    for server in running_order((theirs, ours), lap):
                        seconds = _time_requests(client, f"http://127.0.0.1:{server.port}/v1/{route}", bodies)
                        texts_per_s[server] = workload.texts * workload.requests / seconds
                    if lap > 0:  # the first is a warm-up
                        pairs.append([texts_per_s[ours], texts_per_s[theirs]])
                ratios = [our_speed / their_speed for our_speed, their_speed in pairs]
                speed = statistics.median(our_speed for our_speed, _ in pairs)
                print(f"| {route} | {name} | {speed:.0f} | {median_and_range(ratios)} |", flush=True)
                results[f"{route}: {name}"] = pairs
    return results


def _bodies(route: str, workload: _Workload, rng: random.Random) -> list[dict[str, Any]]:
    """Returns the requests of one lap."""

    def text(words: int) -> str:
        source = document(words, rng, lambda each: len(each.split()))
        return " ".join(source.split()[:words])[:_MAX_TEXT_CHARACTERS]

    def batch() -> list[str]:
        return [text(rng.randrange(workload.min_words, workload.max_words)) for _ in range(workload.texts)]

    batches = [batch() for _ in range(workload.requests)]
    if route == "embeddings":
        return [{"input": texts} for texts in batches]
    return [{"query": text(_QUERY_WORDS)[:_MAX_QUERY_CHARACTERS], "documents": texts} for texts in batches]


def _time_requests(client: httpx.Client, url: str, bodies: Sequence[dict[str, Any]]) -> float:
    """Sends the requests one after another, and returns the seconds that they took."""
    started = time.perf_counter()
    for body in bodies:
        client.post(url, json=body).raise_for_status()
    return time.perf_counter() - started

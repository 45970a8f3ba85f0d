"""Races llmrun against llama-server on embedding and reranking, over HTTP."""

import random
import statistics
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from benchmarks.workloads import document
from llmrun.store.fetch import fetch_model

# The least and most words of a text, the texts of a request, and the requests of a lap.
_LOADS = {"one query at a time": (5, 15, 1, 32), "64 sentences": (8, 30, 64, 1), "16 passages": (60, 80, 16, 1)}
_MOST_CHARACTERS = 480  # so that even a table of punctuation fits 512 tokens
_MODELS = {"embeddings": "all-minilm", "rerank": "ms-marco-minilm"}


def race_embedding(programs: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    print("\n| Route | Workload | llmrun, texts/s | Over llama-server | Range |\n|---|---|---|---|---|")
    results = {}
    for route, model in _MODELS.items():
        path = fetch_model(model)
        with (
            servers.llmrun(path, []) as ours,
            servers.llama_server(programs, path, [f"--{route}"]) as theirs,
            httpx.Client(timeout=300, trust_env=False) as client,
        ):
            for name, load in _LOADS.items():
                ports = [ours.port, theirs.port]
                _, *pairs = (_lap(client, ports, route, load, rng, lap) for lap in range(1 + 2 * laps))
                ratios, speed = [a / b for a, b in pairs], statistics.median(a for a, _ in pairs)
                spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
                print(f"| {route} | {name} | {speed:.0f} | {statistics.median(ratios):.2f} | {spread} |", flush=True)
                results[f"{route}: {name}"] = pairs
    return results


def _lap(
    client: httpx.Client, ports: list[int], route: str, load: tuple[int, ...], rng: random.Random, lap: int
) -> list[float]:
    least, most, count, requests = load

    def text(words: int) -> str:
        return " ".join(document(words, rng, lambda each: len(each.split())).split()[:words])[:_MOST_CHARACTERS]

    batches = [[text(rng.randrange(least, most)) for _ in range(count)] for _ in range(requests)]
    bodies = [
        {"input": each} if route == "embeddings" else {"query": text(8)[:28], "documents": each} for each in batches
    ]
    speeds = {}
    for port in ports if lap % 2 else reversed(ports):
        started = time.perf_counter()
        for body in bodies:
            client.post(f"http://127.0.0.1:{port}/v1/{route}", json=body).raise_for_status()
        speeds[port] = count * requests / (time.perf_counter() - started)
    return [speeds[port] for port in ports]

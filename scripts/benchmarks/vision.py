"""Compares llmrun with llama-server on images, each with its default flags: in its replies, and in its speed."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from benchmarks.client import ask, run_lap
from benchmarks.comparison import median_with_range, run_in_turn
from benchmarks.pictures import draw, image_part
from llmrun.errors import Error
from llmrun.store.gguf_header import read_header
from llmrun.store.projectors import find_projector

DEFAULT_MODEL = "smolvlm:256m"

_SIZES = ((640, 480), (480, 640), (512, 512), (1280, 720), (300, 900), (1920, 400), (97, 61), (2400, 1000))
_COMPARED_IMAGES = 10
_REPLY_TOKENS = 32
_QUESTIONS = (
    "What is in this image?",
    "Which word is written here?",
    "Name the colours that you see.",
    "How many shapes are there?",
    "Describe the background.",
    "Is there a circle?",
    "Write a caption for it.",
    "Where is the largest shape?",
)


def compare_vision(model: Path, programs: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints the tables, and returns the replies and the laps."""
    projector = find_projector(read_header(model)).projector
    if not projector:
        raise Error(f"{model.name} has no projector. Give a model that sees, such as {DEFAULT_MODEL}.")
    flags = ["--mmproj", str(projector.path)]
    with servers.llmrun(model, []) as ours, servers.llama_server(programs, model, flags, match_llmrun=False) as theirs:
        results: dict[str, Any] = {"replies": _compare_replies(ours.port, theirs.port, rng)}
        print("\n| Workload | llmrun, s | Over llama-server |\n|---|---|---|")
        for name, users in {"First token with one image": 1, "Eight users who ask about one image": 8}.items():
            parts = [image_part(draw(rng)) for _ in range(laps)]
            requests = [[_body(part, question) for question in _QUESTIONS[:users]] for part in parts]
            by_server = run_in_turn({"ours": ours, "theirs": theirs}, requests)
            own_s, their_s = (
                [lap.first_token_s if users == 1 else lap.seconds for lap in side] for side in by_server.values()
            )
            ratios = [other / own for own, other in zip(own_s, their_s, strict=True)]
            print(f"| {name} | {median_with_range(own_s)} | {median_with_range(ratios)} |", flush=True)
            results[name] = {side: [asdict(lap) for lap in own] for side, own in by_server.items()}
        print("\n| Server | A stream's longest wait while another user's image is read, s |\n|---|---|")
        for server in (ours, theirs):
            waits = [_longest_wait_s(server.port, image_part(draw(rng))) for _ in range(laps)]
            print(f"| {server.name} | {median_with_range(waits)} |", flush=True)
            results[f"waits of {server.name}"] = waits
    return results


def _body(part: dict[str, Any], question: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    return {"messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True}


def _compare_replies(our_port: int, their_port: int, rng: random.Random) -> list[dict[str, Any]]:
    """Where two greedy replies part, the gap is how much likelier llama-server found its token than llmrun's."""
    print(
        "\n| Image | Prompt tokens, llmrun and llama-server | Equal tokens | Gap where they part |\n|---|---|---|---|"
    )
    rows = []
    for size, question, _ in zip(itertools.cycle(_SIZES), itertools.cycle(_QUESTIONS), range(_COMPARED_IMAGES)):
        body = _body(image_part(draw(rng, size)), question) | {"ignore_eos": False, "logprobs": True, "top_logprobs": 5}
        answers = [ask(port, "/v1/chat/completions", body) for port in (our_port, their_port)]
        ours, theirs = (each["choices"][0]["logprobs"]["content"] for each in answers)
        pairs = list(zip(ours, theirs, strict=False))  # llama-server lists the end token too
        equal = next((index for index, (a, b) in enumerate(pairs) if a["token"] != b["token"]), len(pairs))
        texts = [each["choices"][0]["message"]["content"] for each in answers]
        gap = "" if texts[0].strip() == texts[1].strip() else _gap(ours[equal:], theirs[equal:])
        counts = [each["usage"]["prompt_tokens"] for each in answers]
        print(f"| {size[0]} x {size[1]} | {counts[0]}, {counts[1]} | {equal} of {len(ours)} | {gap} |", flush=True)
        rows.append({"size": size, "prompt_tokens": counts, "texts": texts, "gap": gap})
    return rows


def _gap(ours: list[Any], theirs: list[Any]) -> str:
    """If one reply has ended, the other's runner-up stands for the end token."""
    if not (ours and theirs):
        first, second, *_ = (ours or theirs)[0]["top_logprobs"]
        return f"{first['logprob'] - second['logprob']:.3f}, at an end"
    rival = next((each for each in theirs[0]["top_logprobs"] if each["token"] == ours[0]["token"]), None)
    return f"{theirs[0]['logprob'] - rival['logprob']:.3f}" if rival else "beyond the top five"


def _longest_wait_s(port: int, part: dict[str, Any]) -> float:
    """Streams a reply of text, and sends an image as soon as that has begun."""
    body = {"messages": [{"role": "user", "content": "Tell a long story."}], "ignore_eos": True, "stream": True}
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    with ThreadPoolExecutor(1) as other, httpx.stream("POST", url, json=body, timeout=None, trust_env=False) as reply:
        events = (line for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        lap = other.submit(run_lap, port, [_body(part, _QUESTIONS[0])])
        times = [time.perf_counter()]
        for _ in events:
            times.append(time.perf_counter())
            if lap.done():
                break
        lap.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))

"""What a request past a limit costs a server, and how the cost grows below them."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import servers
from llmrun.config.units import MIB

Body = dict[str, Any]

_COMPLETE, _COUNT = "/v1/completions", "/v1/messages/count_tokens"
_TURN = {"role": "user", "content": "Some words for a message. " * 4}

_PAST: dict[str, tuple[str, Callable[[], Body]]] = {
    "A body of 33 MiB": (_COMPLETE, lambda: {"prompt": "a" * 33 * MIB}),
    "A prompt of 30 MiB": (_COMPLETE, lambda: {"prompt": "word " * 6 * MIB}),
    "2 million token ids": (_COMPLETE, lambda: {"prompt": [1] * 2_000_000}),
    "8 million empty lists": (_COMPLETE, lambda: {"prompt": "a", "metadata": [[]] * 8_000_000}),
    "500,000 unknown fields": ("/tokenize", lambda: {str(each): 0 for each in range(500_000)}),
    "100,000 messages": ("/v1/chat/completions", lambda: {"messages": [_TURN] * 100_000}),
    "A million stop strings": (_COMPLETE, lambda: {"prompt": "a", "stop": ["a"] * 10**6}),
    "A schema of 30 MiB": (_COMPLETE, lambda: {"prompt": "a", "json_schema": {"enum": ["a" * 30] * 900_000}}),
}
_BELOW: dict[str, tuple[str, Callable[[int], Body]]] = {
    "100 kB to tokenise": ("/tokenize", lambda times: {"content": "Some words in a text. " * 4500 * times}),
    "5,000 special tokens": ("/tokenize", lambda times: {"content": "<|im_start|>a" * 5000 * times}),
    "500 messages to count": (_COUNT, lambda times: {"messages": [_TURN] * 500 * times}),
    "50 tools to count": (
        _COUNT,
        lambda times: {
            "messages": [_TURN],
            "tools": [{"name": f"f{each}", "input_schema": {}} for each in range(50 * times)],
        },
    ),
}


def measure_limits(model: Path) -> dict[str, Any]:
    """Each request gets a new server, so that its peak of memory is its own."""
    results = {name: _cost(model, path, body()) for name, (path, body) in _PAST.items()}
    for name, (path, sized) in _BELOW.items():
        results |= {f"{name}, times {times}": _cost(model, path, sized(times)) for times in (1, 10)}
    print("\n| Request | Status | Processor time, s | Growth of the peak memory, MiB |\n|---|---|---|---|")
    for name, (status, seconds, mebibytes) in results.items():
        print(f"| {name} | {status} | {seconds:.2f} | {mebibytes:.0f} |")
    return results


def _cost(model: Path, path: str, body: Body) -> tuple[int, float, float]:
    with (
        servers.llmrun(model, ["-c", "8192"]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}") as client,
    ):
        client.post(_COUNT, json={"messages": [_TURN], "tools": [{"name": "f", "input_schema": {}}]}, timeout=60)
        family = [server.process, *server.process.children()]
        before = _used(family)
        status = client.post(path, content=json.dumps(body, separators=(",", ":")), timeout=600).status_code
        time.sleep(0.2)
        seconds, mebibytes = (now - then for now, then in zip(_used(family), before, strict=True))
        return status, seconds, mebibytes


def _used(family: list[psutil.Process]) -> tuple[float, float]:
    """As Linux counts them."""
    peaks = (Path(f"/proc/{each.pid}/status").read_text().partition("VmHWM:")[2].split()[0] for each in family)
    return sum(sum(each.cpu_times()[:2]) for each in family), sum(map(int, peaks)) / 1024

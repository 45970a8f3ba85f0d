"""Measures what a request past a limit costs a server, and how the cost of an allowed one grows with its size."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks import servers
from llmrun.config.units import MIB

Body = dict[str, Any]

_COMPLETE = "/v1/completions"
_COUNT = "/v1/messages/count_tokens"
_MESSAGE = {"role": "user", "content": "Some words for a message. " * 4}

# Each has a route, and a function that makes the body.
_REFUSED: dict[str, tuple[str, Callable[[], Body]]] = {
    "A body of 65 MiB": (_COMPLETE, lambda: {"prompt": "a" * 65 * MIB}),
    "A prompt of 60 MiB": (_COMPLETE, lambda: {"prompt": "word " * 12 * MIB}),
    "2 million token ids": (_COMPLETE, lambda: {"prompt": [1] * 2_000_000}),
    "8 million empty lists": (_COMPLETE, lambda: {"prompt": "a", "metadata": [[]] * 8_000_000}),
    "100,000 messages": ("/v1/chat/completions", lambda: {"messages": [_MESSAGE] * 100_000}),
    "A million stop strings": (_COMPLETE, lambda: {"prompt": "a", "stop": ["a"] * 10**6}),
    "A schema of 60 MiB": (_COMPLETE, lambda: {"prompt": "a", "json_schema": {"enum": ["a" * 30] * 1_800_000}}),
}
# These functions take a factor for the body's size.
_ANSWERED: dict[str, tuple[str, Callable[[int], Body]]] = {
    "100 kB to tokenise": ("/tokenize", lambda times: {"content": "Some words in a text. " * 4500 * times}),
    "5,000 special tokens": ("/tokenize", lambda times: {"content": "<|im_start|>a" * 5000 * times}),
    "50,000 unknown fields": (
        _COUNT,
        lambda times: {"messages": [_MESSAGE]} | dict.fromkeys(map(str, range(50_000 * times)), 0),
    ),
    "500 messages to count": (_COUNT, lambda times: {"messages": [_MESSAGE] * 500 * times}),
    "50 tools to count": (
        _COUNT,
        lambda times: {
            "messages": [_MESSAGE],
            "tools": [{"name": f"f{each}", "input_schema": {}} for each in range(50 * times)],
        },
    ),
}


class _Cost(NamedTuple):
    status: int
    processor_s: float
    peak_growth_mib: float


def measure_limits(model: Path) -> dict[str, Any]:
    """Prints and returns each request's cost. It reads /proc, so it runs only on Linux."""
    results = {name: _cost(model, route, make_body()) for name, (route, make_body) in _REFUSED.items()}
    for name, (route, make_sized_body) in _ANSWERED.items():
        for times in (1, 10):
            results[f"{name}, times {times}"] = _cost(model, route, make_sized_body(times))
    print("\n| Request | Status | Processor time, s | Growth of the peak memory, MiB |\n|---|---|---|---|")
    for name, cost in results.items():
        print(f"| {name} | {cost.status} | {cost.processor_s:.2f} | {cost.peak_growth_mib:.0f} |")
    return results


def _cost(model: Path, route: str, body: Body) -> _Cost:
    """Sends the request to a new server, so that no earlier request has raised the peak of its memory."""
    with (
        servers.llmrun(model, ["-c", "8192"]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False) as client,
    ):
        warm_up = {"messages": [_MESSAGE], "tools": [{"name": "f", "input_schema": {}}]}
        client.post(_COUNT, json=warm_up, timeout=60)
        processes = [server.process, *server.process.children()]
        before_s = _processor_s(processes)
        before_mib = _peak_mib(processes)
        response = client.post(route, content=json.dumps(body, separators=(",", ":")), timeout=600)
        time.sleep(0.2)  # so that work after the answer counts too
        return _Cost(response.status_code, _processor_s(processes) - before_s, _peak_mib(processes) - before_mib)


def _processor_s(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def _peak_mib(processes: list[psutil.Process]) -> float:
    """Returns the sum of the processes' peak resident memory."""
    total_kib = 0
    for process in processes:
        status = Path(f"/proc/{process.pid}/status").read_text()
        total_kib += int(status.partition("VmHWM:")[2].split()[0])
    return total_kib / 1024

"""Times streamed chat completions.

The client shares the servers' cores, so it parses nothing until a reply has ended.
"""

import contextlib
import http.client
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from llmrun.errors import Error

_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Lap:
    """Holds the timings of requests that were sent together. Its fields are the format in which laps are stored."""

    seconds: float  # until the last reply ended
    first_token_s: float  # the mean over the requests
    per_token_s: float  # the mean over the requests
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    text: str  # the first request's reply

    @property
    def tokens_per_s(self) -> float:
        return self.output_tokens / self.seconds


def run_lap(port: int, bodies: Sequence[dict[str, Any]]) -> Lap:
    """Sends all the requests at once, and waits for their replies. Raises if one is shorter than its `max_tokens`."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: _stream(port, body), bodies))
    return Lap(
        seconds=time.perf_counter() - started,
        first_token_s=statistics.fmean(each.first_token_s for each in replies),
        per_token_s=statistics.fmean(each.per_token_s for each in replies),
        prompt_tokens=sum(each.prompt_tokens for each in replies),
        cached_tokens=sum(each.cached_tokens for each in replies),
        output_tokens=sum(each.output_tokens for each in replies),
        text=replies[0].text,
    )


def count_tokens(port: int, text: str) -> int:
    return len(ask(port, "/tokenize", {"content": text})["tokens"])


def ask(port: int, path: str, body: dict[str, Any]) -> Any:
    """Posts a request, and returns its whole answer."""
    with _post(port, path, body) as response:
        return json.load(response)


def read_plan(port: int) -> Any:
    """Returns the plan of an llmrun server's first model."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/status")
        return json.load(connection.getresponse())["models"][0]["plan"]


def _stream(port: int, body: dict[str, Any]) -> Lap:
    """Sends one request, and returns it as a lap of its own."""
    started = time.perf_counter()
    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    with _post(port, "/v1/chat/completions", streamed) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line.removeprefix(b"data: "))) for at, line in lines]

    ended_at, last = events[-1]
    output_tokens = body["max_tokens"]
    if usage := last.get("usage"):
        is_whole = usage["completion_tokens"] == output_tokens
    else:  # llama-cpp-python streams no usage
        is_whole = last["choices"][0]["finish_reason"] == "length"
    if not is_whole:
        raise Error(f"The server on port {port} did not write {output_tokens} tokens: {last}")

    pieces = [(at, choice["delta"].get("content") or "") for at, event in events for choice in event["choices"]]
    first_token_at = next(at for at, text in pieces if text)
    return Lap(
        seconds=ended_at - started,
        first_token_s=first_token_at - started,
        per_token_s=(ended_at - first_token_at) / max(1, output_tokens - 1),
        prompt_tokens=usage.get("prompt_tokens", 0) if usage else 0,
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"] if usage else 0,
        output_tokens=output_tokens,
        text="".join(text for _, text in pieces),
    )


@contextlib.contextmanager
def _post(port: int, path: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_S)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Error(f"The server on port {port} answered {path} with {response.status}: {response.read()!r}")
        yield response

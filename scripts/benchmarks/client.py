"""A streaming client that does as little as it can while a reply arrives, since it shares the servers' cores."""

import contextlib
import http.client
import json
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from llmrun.errors import Error


@dataclass(frozen=True)
class Lap:
    seconds: float
    first_token_s: float  # the mean over the clients, as is the next
    per_token_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    text: str  # the first client's

    @property
    def tokens_per_s(self) -> float:
        return self.output_tokens / self.seconds


def run_lap(port: int, bodies: Sequence[dict[str, Any]]) -> Lap:
    """Sends all the requests at once."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        laps = list(pool.map(lambda body: _stream(port, body), bodies))
    return Lap(
        time.perf_counter() - started,
        statistics.fmean(lap.first_token_s for lap in laps),
        statistics.fmean(lap.per_token_s for lap in laps),
        sum(lap.prompt_tokens for lap in laps),
        sum(lap.cached_tokens for lap in laps),
        sum(lap.output_tokens for lap in laps),
        laps[0].text,
    )


def count_tokens(port: int, text: str) -> int:
    with _post(port, "/tokenize", {"content": text}) as response:
        return len(json.load(response)["tokens"])


def _stream(port: int, body: dict[str, Any]) -> Lap:
    started = time.perf_counter()
    with _post(
        port, "/v1/chat/completions", {**body, "stream": True, "stream_options": {"include_usage": True}}
    ) as reply:
        events = [(time.perf_counter(), line[6:]) for line in reply if line.startswith(b"data: {")]
    ended, last = events[-1][0], json.loads(events[-1][1])
    usage, tokens = last.get("usage") or {}, body["max_tokens"]  # llama-cpp-python streams none
    if not (usage["completion_tokens"] == tokens if usage else last["choices"][0]["finish_reason"] == "length"):
        raise Error(f"The server on port {port} did not write {tokens} tokens: {last}")
    texts = [(at, each["delta"].get("content") or "") for at, data in events for each in json.loads(data)["choices"]]
    first, text = next(at for at, piece in texts if piece), "".join(piece for _, piece in texts)
    cached = usage["prompt_tokens_details"]["cached_tokens"] if usage else 0
    per_token_s = (ended - first) / max(1, tokens - 1)
    return Lap(ended - started, first - started, per_token_s, usage.get("prompt_tokens", 0), cached, tokens, text)


@contextlib.contextmanager
def _post(port: int, path: str, body: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1800)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Error(f"The server on port {port} answered {path} with {response.status}: {response.read()!r}")
        yield response

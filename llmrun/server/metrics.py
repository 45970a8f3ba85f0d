"""Gives the counts of /status in Prometheus' format. A metric that llama-server has too keeps its name there."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmrun.server.http import Json

# Each metric's help text, and how to read its value from a model's status.
_METRICS: dict[str, tuple[str, Callable[[Json], float]]] = {
    "llamacpp:prompt_tokens_total": ("Prompt tokens computed", lambda s: s["prompt_tokens"] - s["cached_tokens"]),
    "llamacpp:prompt_tokens_cached_total": ("Prompt tokens found in the cache", lambda s: s["cached_tokens"]),
    "llamacpp:prompt_seconds_total": ("Time to first tokens", lambda s: s["prefill_s"]),
    "llamacpp:tokens_predicted_total": ("Tokens written", lambda s: s["completion_tokens"]),
    "llamacpp:tokens_predicted_seconds_total": ("Time from first to last tokens", lambda s: s["decode_s"]),
    "llamacpp:requests_processing": ("Open requests, running or queued", lambda s: s["requests"]),
    "llamacpp:spec_decode_num_draft_tokens_total": ("Tokens drafted", lambda s: s["draft_tokens"]),
    "llamacpp:spec_decode_num_accepted_tokens_total": ("Drafted tokens accepted", lambda s: s["draft_tokens_accepted"]),
    "llmrun_replies_total": ("Finished replies, and requests to embed or rerank", lambda s: s["replies"]),
    "llmrun_cached_tokens_total": ("Prompt tokens found in the cache", lambda s: s["cached_tokens"]),
    "llmrun_draft_tokens_total": ("Tokens drafted", lambda s: s["draft_tokens"]),
    "llmrun_draft_tokens_accepted_total": ("Drafted tokens accepted", lambda s: s["draft_tokens_accepted"]),
    "llmrun_recoveries_total": ("Failovers", lambda s: s["recoveries"]),
    "llmrun_ready": ("Whether the model is loaded", lambda s: s["state"] == "ready"),
    "llmrun_workers_away": ("Workers that don't answer", lambda s: _count_away(s["workers"])),
}


class _StatusCollector(Collector):
    """Reports one snapshot of the pool's status, with a sample of each metric for each model."""

    def __init__(self, statuses: list[Json]) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[Metric]:
        for name, (help_text, read) in _METRICS.items():
            family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = family_type(name, help_text, labels=["model"])
            for status in self._statuses:
                family.add_metric([status["name"]], float(read(status)))
            yield family
        busy = CounterMetricFamily(
            "llmrun_worker_busy_seconds_total", "Time that a worker has spent on a model", labels=["model", "worker"]
        )
        for status in self._statuses:
            for worker in status["workers"]:
                busy.add_metric([status["name"], worker["name"]], worker["busy_s"])
        yield busy


def metrics_of(statuses: list[Json], of_requests: CollectorRegistry) -> bytes:
    """Returns the body of /metrics for the result of `Pool.status`. Presets that share a model are counted once."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector([each for each in statuses if each["loaded_as"] == each["name"]]))
    return generate_latest(registry) + generate_latest(of_requests)


def _count_away(workers: list[Json]) -> int:
    return sum(1 for each in workers if each["state"] == "away")

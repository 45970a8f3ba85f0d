"""The log has a line for each request, and /metrics its errors and times. Neither has a prompt or a key."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmrun.server.request_record import RequestRecord
from tests.support.processes import wait_until

SECRET = "hunter2"
CHAT = {"model": "m", "messages": [{"role": "user", "content": SECRET}]}
FIGURES = r"model=m prompt=5 cached=0 completion=\d+ drafted=0 accepted=0 prefill=5\.0tok/s decode=[\d.]+tok/s"


@pytest.fixture
def line_of(scripted, caplog):
    caplog.set_level(logging.INFO, "llmrun.requests")

    def send(path, body=None, **options):
        caplog.clear()
        scripted.client.request("GET" if body is None else "POST", path, json=body, **options)
        (record,) = wait_until(lambda: [each for each in caplog.records if each.name == "llmrun.requests"])
        assert SECRET not in record.getMessage() and record.getMessage().isprintable()
        return record.getMessage()

    return send


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/messages", CHAT | {"max_tokens": 9}),
        ("/v1/responses", {"model": "m", "input": SECRET}),
        ("/api/chat", CHAT),
        ("/completion", {"prompt": SECRET}),
        ("/llmrun/v1/stream", CHAT),
    ],
)
def test_a_reply_in_any_api(line_of, path, body):
    line = line_of(f"{path}?key={SECRET}", body, headers={"Authorization": f"Bearer {SECRET}"})
    assert re.fullmatch(rf"127\.0\.0\.1 POST {path} 200 [\d.]+s {FIGURES} finish=stop first_token=[\d.]+s", line)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/chat/completions", CHAT | {"top_p": 7}, r'400 .* reason="top_p must be a number from 0 to 1, not 7\."'),
        ("/v1/chat/completions", {"messages": SECRET}, '400 .* reason="messages'),
        ("/v1/chat/completions", {"messages": [[SECRET]]}, r'400 .* reason="messages'),
        ("/v1/chat/completions", CHAT | {"regex": f"({SECRET}", "grammar": SECRET}, '400 .* reason="'),
        ("/api/chat", {"messages": [{"role": SECRET}]}, '400 .* reason="messages.*role must be'),
        ("/v1/completions", {"prompt": f"Fail {SECRET}", "stream": True}, '200 .* reason="It broke."'),
        ("/unload", {"model": "a\nb\x1b"}, '404 .* model=m reason="There is no model ..."'),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": 4111111111}]}, r'not \.\.\."$'),
        ("/llmrun/v1/find", {"model": SECRET}, "404"),
        ("/nowhere/%1b%0a", None, 'GET /nowhere/%1B%0A 404 .* reason="GET'),
    ],
)
def test_a_refusal_has_its_reason(line_of, path, body, expected):
    assert re.search(expected, line_of(path, body))


def test_a_refusal_before_any_route_is_logged_and_a_poll_is_not(line_of, scripted, caplog):
    assert "403" in (line := line_of("/status", headers={"Origin": "https://foe.example"})) and "A page from" in line
    caplog.clear()
    for path in ("/health", "/status", "/metrics"):
        scripted.client.get(path)
    assert not [each for each in caplog.records if each.name == "llmrun.requests"]


@pytest.mark.parametrize(
    "message",
    [
        f"The chat template rejects this conversation: no role {SECRET}",
        f"The grammar is wrong: at {SECRET}",
        f"It can't be b'{SECRET}",
        f"It can't be \"it's {SECRET}\"",
        f"It failed\n{SECRET}",
    ],
)
def test_a_reason_ends_before_its_first_quotation(message):
    record = RequestRecord("", "", "")
    record.note_reason(message)
    assert SECRET not in record.reason and message.startswith(record.reason.removesuffix(" ...")) and record.reason[5:]


def test_metrics_count_errors_and_times_under_few_labels(line_of, scripted):
    def samples():
        families = text_string_to_metric_families(scripted.client.get("/metrics").text)
        return {(each.name, *sorted(each.labels.values())): each.value for one in families for each in one.samples}

    before = samples()
    line_of("/v1/completions", {"prompt": "Hi"})
    line_of("/v1/completions", {"prompt": "Fail", "stream": True})
    line_of("/v1/completions", {"prompt": "Hi", "top_p": 7, "model": "made-up"})
    line_of("/made-up")
    added = {key: value - before.get(key, 0) for key, value in samples().items()}
    assert {key: value for key, value in added.items() if value and key[0].endswith(("_total", "_count"))} == {
        ("llmrun_requests_total", "/v1/completions", "200", "m"): 2,
        ("llmrun_requests_total", "/v1/completions", "400", "m"): 1,
        ("llmrun_requests_total", "", "404", "other"): 1,
        ("llmrun_request_errors_total", "/v1/completions", "200", "m"): 1,
        ("llmrun_request_errors_total", "/v1/completions", "400", "m"): 1,
        ("llmrun_request_errors_total", "", "404", "other"): 1,
        ("llmrun_request_seconds_count", "/v1/completions", "m"): 1,
        ("llmrun_time_to_first_token_seconds_count", "/v1/completions", "m"): 1,
        ("llmrun_time_per_output_token_seconds_count", "/v1/completions", "m"): 1,
    }

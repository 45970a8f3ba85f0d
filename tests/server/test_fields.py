"""What the fields that clients send ask of the engine, which are ignored, and which are refused."""

import pytest

from llmrun.server.ignored_fields import HEADER

CHAT, COMPLETE, RESPOND, MESSAGE = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
BASES = {CHAT: {"messages": HI}, COMPLETE: {"prompt": "Hi"}, RESPOND: {"input": HI}, MESSAGE: {"messages": HI}}
CONVERSATIONS = [CHAT, RESPOND, MESSAGE]
F = {"name": "f"}
DOCUMENT = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Body"}}


def post(scripted, route, fields):
    return scripted.client.post(route, json=BASES[route] | {"seed": 1} | fields)


def command(scripted, route, fields):
    response = post(scripted, route, fields)
    assert response.status_code == 200, response.text
    return scripted.commands[-1]


@pytest.mark.parametrize("route", BASES)
def test_the_newer_samplers_pass_through(scripted, route):
    settings = {"typical_p": 0.5, "top_n_sigma": 1.5, "xtc_probability": 0.25, "xtc_threshold": 0.2}
    sampling = command(scripted, route, settings).sampling
    assert {name: getattr(sampling, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"max_tokens": 9, "max_completion_tokens": 5, "n_predict": -1}, {"max_tokens": 5}),
        ({"top_k": 20.0, "stop": ["", "END"]}, {"top_k": 20, "stop": "END"}),
        ({"stop": "", "grammar": "", "logit_bias": []}, {}),
        ({"extra_params": {"min_p": 0.5}}, {"min_p": 0.5}),
        ({"rep_pen": 1.1, "repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"repeat_penalty": 1.1}),
        ({"dry_sequence_breakers": '["a", "b"]'}, {"dry_sequence_breakers": ["a", "b"]}),
        ({"mirostat": 0, "dynatemp_range": 0.0, "adaptive_target": -0.01, "min_keep": 0, "min_tokens": 0}, {}),
        ({"guided_json": '{"const": 1}'}, {"json_schema": {"const": 1}}),
        ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
        ({"structured_outputs": {"choice": ["a.b", "c"]}}, {"regex": r"a\.b|c"}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
    ],
)
def test_another_servers_spelling_means_the_same(scripted, sent, meant):
    for route in BASES:
        assert command(scripted, route, sent) == command(scripted, route, meant)


def test_both_penalties_apply_where_both_are_asked_for(scripted):
    sampling = command(scripted, CHAT, {"repeat_penalty": 1.5, "repetition_penalty": 1.5}).sampling
    assert (sampling.repeat_penalty, sampling.repetition_penalty) == (1.5, 1.5)


@pytest.mark.parametrize(
    ("route", "sent", "meant"),
    [
        (CHAT, {"messages": [HI[0] | {"audio": "", "function_call": []}]}, {}),
        (RESPOND, {"tools": [F | {"type": False}]}, {"tools": [F]}),
        (MESSAGE, {"stop": "a", "stop_sequences": ["b"]}, {"stop": "a"}),
        (MESSAGE, {"tool_choice": {"disable_parallel_tool_use": 0}}, {}),
    ],
)
def test_a_loose_value_keeps_the_meaning_that_it_was_released_with(scripted, route, sent, meant):
    assert command(scripted, route, sent) == command(scripted, route, meant)


def test_a_response_repeats_the_requests_hints(scripted):
    sent = {
        "reasoning": {"effort": None, "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "client_metadata": {"a": "b"},
        "truncation": "disabled",
        "background": False,
    }
    response = post(scripted, RESPOND, sent | {"odd": 1}).json()
    assert {name: response.get(name) for name in sent} == sent and "odd" not in response


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        (CHAT, {"functions": [F]}, "functions"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning_format": "none"}, "reasoning_format"),
        (CHAT, {"reasoning_effort": "huge", "model": "plain"}, "reasoning_effort"),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (CHAT, {"guided_regex": "a", "regex": "b"}, "disagree"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        (COMPLETE, {"adaptive_target": 0.5}, "adaptive_target"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"stop_token_ids": [1]}, "stop_token_ids"),
        (COMPLETE, {"suffix": "a", "echo": True}, "suffix"),
        (RESPOND, {"dynatemp_range": 0.5}, "dynatemp_range"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPOND, {"tools": [{"type": "web_search"}, F], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPOND, {"input": [{"type": "compaction"}]}, "compaction"),
        (MESSAGE, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        (MESSAGE, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGE, {"tools": [F | {"allowed_callers": ["code_execution"]}]}, "allowed_callers"),
        (RESPOND, {"tools": [F | {"allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        (MESSAGE, {"system": [DOCUMENT | {"citations": {"enabled": True}}]}, "citations"),
        (MESSAGE, {"n": 2}, "support n"),
    ],
)
def test_a_bad_value_or_what_cannot_be_honoured_is_refused(scripted, route, fields, named):
    response = post(scripted, route, fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


@pytest.mark.parametrize(
    ("route", "without", "added", "named"),
    [
        (CHAT, {}, {"verbosity": "low", "mirostat_tau": 5, "system": "So"}, "verbosity, mirostat_tau, system"),
        (CHAT, {"model": "plain"}, {"reasoning_effort": "high"}, "reasoning_effort"),
        (RESPOND, {}, {"text": {"verbosity": "low"}, "truncation": "auto"}, "text.verbosity, truncation"),
        (RESPOND, {"tools": [F]}, {"tools": [{"type": "web_search"}, F]}, "tools[web_search]"),
        (RESPOND, {}, {"input": [{"type": "web_search_call"}, *HI]}, "input[web_search_call]"),
        (MESSAGE, {}, {"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
        (MESSAGE, {}, {"output_config": {"effort": "utmost"}}, "output_config.effort"),
        (MESSAGE, {"tools": [F]}, {"tools": [F, {"type": "advisor_1", "name": "a"}]}, "tools[advisor_1]"),
    ],
)
def test_a_hint_or_a_vendors_tool_among_functions_is_ignored_by_name(scripted, route, without, added, named):
    expected = command(scripted, route, without)
    response = post(scripted, route, without | added)
    assert (response.status_code, response.headers[HEADER], scripted.commands[-1]) == (200, named, expected)


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_any_keyword_reaches_the_template(scripted, route):
    fields = {"chat_template_kwargs": {"note": "Noted.", "preserve_thinking": True}}
    response = post(scripted, route, fields)
    assert scripted.commands[-1].prompt.startswith("Noted.") and HEADER not in response.headers


@pytest.mark.parametrize(("route", "key"), [(CHAT, "messages"), (RESPOND, "input")])
def test_a_last_message_is_continued_or_closed_on_request(scripted, route, key):
    begun = {key: [*HI, {"role": "assistant", "content": "1, 2,"}]}
    unprompted = begun | {"add_generation_prompt": False}
    assert command(scripted, route, begun).prompt.endswith("1, 2,<|done|><|turn|>assistant\n")
    assert command(scripted, route, unprompted).prompt.endswith("1, 2,<|done|>")
    assert command(scripted, route, unprompted | {"continue_final_message": True}).prompt.endswith("1, 2,")


@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, 9),
        ({"reasoning": {"max_tokens": 9}}, 9),
        ({"reasoning_budget_tokens": 9}, 9),
        ({"thinking_budget_tokens": 9}, 9),
        ({"thinking_token_budget": 9}, 9),
        ({"thinking_budget": 9, "reasoning_budget": 20}, 9),
        ({"thinking_budget_tokens": -1}, 500),
        ({"reasoning_budget": -1}, None),
    ],
)
def test_each_spelling_of_a_budget_reaches_the_engine(scripted, route, fields, budget):
    assert command(scripted, route, fields | {"model": "keen"}).reasoning_budget == budget


@pytest.mark.parametrize(
    ("route", "fields", "start"),
    [
        (CHAT, {}, "[]"),
        (CHAT, {"reasoning": {"effort": "low"}}, "[low]"),
        (CHAT, {"reasoning": "low", "thinking": True}, "[low]"),
        (CHAT, {"reasoning": False}, "[off]"),
        (CHAT, {"reasoning_effort": False}, "[off]"),
        (RESPOND, {"reasoning": {"effort": False}}, "[off]"),
        (CHAT, {"thinking": False}, "[off]"),
        (CHAT, {"enable_thinking": False}, "[off]"),
        (CHAT, {"reasoning_effort": "high", "thinking": {"type": "disabled"}}, "[off]"),
        (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "[off]"),
        (RESPOND, {"model": "keen", "reasoning": {"summary": "auto"}}, "[high]"),
        (MESSAGE, {"output_config": {"effort": "high"}}, "[off]"),
        (MESSAGE, {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}}, "[low]"),
        (MESSAGE, {"thinking": {"type": "enabled", "budget_tokens": 8000}}, "[medium]"),
        (MESSAGE, {"chat_template_kwargs": {"reasoning_effort": "low"}}, "[low]"),
        (MESSAGE, {"model": "keen"}, "[high]"),
        (MESSAGE, {"model": "keen", "thinking": {"type": "disabled"}}, "[off]"),
    ],
)
def test_reasoning_follows_the_request_and_then_the_models_default(scripted, route, fields, start):
    assert command(scripted, route, fields).prompt.startswith(start)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "hiding", "marker"),
    [
        (CHAT, {"include_reasoning": False}, "reasoning_content"),
        (RESPOND, {"reasoning": {"exclude": True}}, "reasoning_text"),
        (MESSAGE, {"thinking": {"type": "adaptive", "display": "omitted"}}, "signature"),
    ],
)
def test_reasoning_is_left_out_on_request(scripted, route, hiding, marker, stream):
    fields = {"enable_thinking": True, "stream": stream}
    assert marker in post(scripted, route, fields).text
    hidden = post(scripted, route, fields | hiding)
    assert hidden.status_code == 200 and marker not in hidden.text


def test_a_suffix_asks_for_the_middle(scripted):
    assert command(scripted, COMPLETE, {"suffix": "Bye"}).infill.suffix == "Bye"
    assert command(scripted, COMPLETE, {"suffix": ""}).infill is None


def test_what_other_vendors_left_in_a_history_is_read_as_far_as_it_is_text(scripted):
    items = [
        *HI,
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "+line"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "Done"},
    ]
    prompt = command(scripted, RESPOND, {"input": items}).prompt
    assert "<fn=patch><arg=input>\n+line\n</arg>" in prompt and "tool\nDone" in prompt
    searched = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}, {"type": "text", "text": "Found"}]
    messages = [*HI, {"role": "assistant", "content": searched}, {"role": "user", "content": [DOCUMENT]}]
    prompt = command(scripted, MESSAGE, {"messages": messages, "tools": [F | {"input_examples": [{"b": 77}]}]}).prompt
    assert all(each in prompt for each in ("assistant\nFound<|done|>", "user\nTitle\nBody<|done|>", "77"))


def test_apply_template_gives_the_prompt_of_a_chat(scripted):
    fields = {"tools": [F], "reasoning_effort": "low", "top_k": 3}
    rendered = scripted.client.post("/apply-template", json=BASES[CHAT] | fields).json()
    assert rendered == {"prompt": command(scripted, CHAT, fields).prompt}


@pytest.mark.parametrize(
    ("path", "route", "start"), [("/chat/completions", CHAT, "data: {"), ("/responses", RESPOND, "event: response.")]
)
def test_a_route_without_v1_streams_in_its_own_dialect(scripted, path, route, start):
    assert scripted.client.post(path, json=BASES[route] | {"stream": True}).text.startswith(start)


def test_an_unknown_route_is_refused_in_the_dialect_of_its_neighbours(scripted):
    assert scripted.client.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert scripted.client.get("/v1/messages").json()["type"] == "error"
    assert "no such route" in scripted.client.post("/api/nothing").json()["error"]


def test_a_models_card_says_whether_it_is_loaded(scripted):
    cards = scripted.client.get("/models").json()["data"]
    assert (cards[0]["id"], cards[0]["aliases"], cards[0]["status"]) == ("m", ["m"], {"value": "unloaded"})
    assert scripted.client.get("/v1/models/M:latest").json() == cards[0]

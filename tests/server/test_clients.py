"""The three official clients on real models: whole, streamed, a round with a tool, structured output, errors."""

import math
from typing import Literal

import anthropic
import httpx
import ollama
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import running_server, wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
LONG = [{"role": "user", "content": "word " * 2000}]
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives the weather in a city.", "parameters": PARAMETERS}
GREEDY = {"temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Paris"]
    is_large: bool


@pytest.fixture(scope="module")
def url(model_path, embedder_path, reranker_path, tmp_path_factory):
    paths = {"chat": model_path, "vectors": embedder_path, "scores": reranker_path}
    presets = tmp_path_factory.mktemp("presets") / "presets.toml"
    presets.write_text("".join(f"[presets.{name}]\nmodel = '{path}'\n" for name, path in paths.items()))
    with running_server("chat", "--presets", presets, "-c", 1024, "--local") as server:
        yield server.url


@pytest.fixture
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def llama(url):
    return ollama.Client(url)


def test_chat_completions(gpt):
    chat, asked = (
        gpt.chat.completions,
        {"model": "chat", "tools": [{"type": "function", "function": WEATHER}], **GREEDY},
    )
    first = chat.create(messages=OSLO, tool_choice="required", parallel_tool_calls=False, **asked)
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "weather")
    messages = [*OSLO, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = chat.create(messages=messages, max_tokens=2, **asked)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert chat.parse(model="chat", messages=FRANCE, response_format=Capital).choices[0].message.parsed.city == "Paris"
    any_json = chat.create(model="chat", messages=FRANCE, response_format={"type": "json_object"}, max_tokens=3)
    assert any_json.choices[0].message.content.startswith("{")
    (echoed,) = gpt.completions.create(model="chat", prompt="One two", echo=True, logprobs=0, max_tokens=1).choices
    assert echoed.text == "".join(echoed.logprobs.tokens) and echoed.logprobs.token_logprobs[0] is None


def test_responses(gpt):
    asked = {"model": "chat", "input": FRANCE, "max_output_tokens": 6, **GREEDY}
    whole = gpt.responses.create(**asked)
    assert "Paris" in whole.output_text and whole.incomplete_details.reason == "max_output_tokens"
    assert list(gpt.responses.create(stream=True, **asked))[-1].response.output_text == whole.output_text
    asked = {"model": "chat", "tools": [{"type": "function", **WEATHER}], "instructions": "Be brief.", **GREEDY}
    first = gpt.responses.create(input=OSLO, tool_choice={"type": "function", "name": "weather"}, **asked)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Rain"}
    second = gpt.responses.create(input=[*OSLO, *first.output, result], max_output_tokens=2, **asked)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert gpt.responses.parse(model="chat", input=FRANCE, text_format=Capital).output_parsed.city == "Paris"
    for wrong, words in (({"input": LONG}, "exceeds the context window"), ({"previous_response_id": "a"}, "stores no")):
        with pytest.raises(openai.BadRequestError, match=words):
            gpt.responses.create(**{"model": "chat", "input": "Hi"} | wrong)


def test_messages(claude):
    asked = {"model": "chat", "max_tokens": 60, "extra_body": GREEDY}
    whole = claude.messages.create(messages=FRANCE, stop_sequences=["Paris"], **asked)
    assert (whole.stop_reason, whole.stop_sequence) == ("stop_sequence", "Paris")
    with claude.messages.stream(messages=FRANCE, stop_sequences=["Paris"], **asked) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text == "The capital of France is "
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    assert claude.messages.create(messages=begun, **asked | {"max_tokens": 1}).content[0].text == " Paris"
    assert claude.messages.parse(messages=FRANCE, output_format=Capital, **asked).parsed_output.city == "Paris"

    def with_tools(mark):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={mark};"}, {"type": "text", "text": "Hi"}]
        return {"model": "chat", "system": system, "tools": [{"name": "weather", "input_schema": PARAMETERS}]}

    first = claude.messages.create(
        messages=OSLO, tool_choice={"type": "tool", "name": "weather"}, **asked | with_tools(1)
    )
    assert first.stop_reason == "tool_use" and first.content[0].input["city"] in ("Oslo", "Lima")
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": [{"type": "text", "text": "Rain"}]}
    messages = [*OSLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    usage = claude.messages.create(messages=messages, max_tokens=2, **with_tools(2)).usage
    assert usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    counted = claude.messages.count_tokens(messages=messages, **with_tools(3))
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023 maximum"):
        claude.messages.create(messages=LONG, stream=True, **asked)
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(messages=FRANCE, **asked | {"model": "other"})
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_ollama(llama):
    options = {"num_predict": 6, "num_ctx": 512, **GREEDY}
    whole = llama.chat("chat", FRANCE, options=options)
    assert "Paris" in whole.message.content and (whole.done_reason, whole.eval_count) == ("length", 6)
    parts = list(llama.generate("chat", FRANCE[0]["content"], stream=True, options=options))
    assert "".join(each.response for each in parts) == whole.message.content and parts[-1].done
    assert Capital.model_validate_json(llama.chat("chat", FRANCE, format=Capital.model_json_schema()).message.content)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
    messages = [*OSLO, call, {"role": "tool", "tool_name": "weather", "content": "Rain"}]
    assert llama.chat("chat", messages, tools=[{"function": WEATHER}], options=options).prompt_eval_count > 150
    for wrong, words in (
        ({"messages": LONG}, "input length exceeds the context length"),
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"think": True}, "does not support thinking"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"messages": [{"role": "user", "images": [b"png"]}]}, "no vision"),
    ):
        with pytest.raises(ollama.ResponseError, match=words):
            llama.chat("chat", **{"messages": FRANCE} | wrong)


def test_vectors_and_scores_and_keeping_a_model_alive(url, gpt, llama):
    texts = ["Bread is baked.", "Paris is the capital of France."]
    ours = gpt.embeddings.create(model="vectors", input=texts, dimensions=64)
    assert sum(each**2 for each in ours.data[1].embedding) == pytest.approx(1) and ours.usage.prompt_tokens == 15
    assert "vectors" in [each.name for each in llama.ps().models]
    theirs = llama.embed("vectors", texts, dimensions=64, keep_alive="100ms")
    assert theirs.embeddings[1] == pytest.approx(ours.data[1].embedding, abs=1e-6)
    wait_until(lambda: "vectors" not in [each.name for each in llama.ps().models])
    body = {"model": "scores", "query": FRANCE[0]["content"], "documents": texts, "top_n": 1, "return_documents": True}
    (best,) = httpx.post(f"{url}/v1/rerank", json=body, timeout=60).json()["results"]
    assert (best["index"], best["document"]["text"]) == (1, texts[1])


def test_the_context_is_published_and_tokens_are_counted(url, gpt, claude, llama):
    assert {each.id: each.context_length for each in gpt.models.list()} == {"chat": 1024, "vectors": 512, "scores": 512}
    assert (
        claude.models.retrieve("chat").max_input_tokens == llama.show("chat").modelinfo["llama.context_length"] == 1024
    )
    props = httpx.get(f"{url}/props?model=chat").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (1024, 8)
    assert llama.show("vectors").capabilities == ["embedding"] and len(llama.list().models) == 3

    def written():
        families = {each.name: each for each in text_string_to_metric_families(httpx.get(f"{url}/metrics").text)}
        return sum(each.value for each in families["llamacpp:tokens_predicted"].samples)

    before = written()
    assert llama.generate("chat", "Once upon a", raw=True, options={"num_predict": 2}).eval_count == written() - before


def test_vectors_and_scores_in_the_forms_of_other_servers(url):
    def post(path, **body):
        return httpx.post(url + path, json=body, timeout=60)

    asked = {"model": "scores", "query": FRANCE[0]["content"]}
    texts = ["Bread is baked.", "Paris is the capital of France."]
    for path in ("/rerank", "/reranking", "/v1/reranking", "/v2/rerank"):
        results = post(path, documents=texts, max_tokens_per_doc=4096, **asked).json()["results"]
        assert [each["index"] for each in results] == [1, 0]
    (best,) = post("/rerank", texts=texts, top_n=1, return_text=True, **asked).json()
    assert best == {"index": 1, "score": pytest.approx(results[0]["relevance_score"], abs=1e-3), "text": texts[1]}
    assert post("/rerank", documents=[], **asked).status_code == 400
    assert post("/v1/rerank", documents=[], **asked).json()["results"] == []

    def embed(**fields):
        return post("/v1/embeddings", model="vectors", **fields)

    raw = embed(content="Hi", embd_normalize=-1).json()["data"][0]["embedding"]
    assert math.hypot(*raw) > 2
    long = LONG[0]["content"]
    for cut in ({"truncate": "END"}, {"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 512}):
        assert embed(input=long, **cut).json()["usage"]["prompt_tokens"] == 512
    error = embed(input=long, truncate="NONE").json()["error"]
    assert error["code"] == "context_length_exceeded" and "too large to process" in error["message"]
    assert "-c 100" in embed(input="Hi", truncate_prompt_tokens=100).text


def test_embedding_and_reranking_count_in_the_metrics(url):
    def counts(model):
        samples = [s for each in text_string_to_metric_families(httpx.get(f"{url}/metrics").text) for s in each.samples]
        values = {each.name: each.value for each in samples if each.labels["model"] == model}
        return values["llmrun_replies_total"], values["llamacpp:prompt_tokens_total"]

    for path, body in (
        ("/v1/embeddings", {"model": "vectors", "input": "Hi"}),
        ("/v1/rerank", {"model": "scores", "query": "Hi", "documents": ["Bye"]}),
    ):
        replies, tokens = counts(body["model"])
        usage = httpx.post(url + path, json=body, timeout=60).json()["usage"]
        assert counts(body["model"]) == (replies + 1, tokens + usage["prompt_tokens"])


def test_a_prompt_is_counted_as_it_is_used(url, gpt):
    used = gpt.responses.create(model="chat", input=FRANCE, max_output_tokens=1).usage.input_tokens
    assert gpt.responses.input_tokens.count(model="chat", input=FRANCE).input_tokens == used
    counted = httpx.post(f"{url}/chat/completions/input_tokens", json={"model": "chat", "messages": FRANCE, "top_k": 1})
    assert counted.json()["input_tokens"] == used
    with pytest.raises(openai.BadRequestError, match="FIM"):
        gpt.completions.create(model="chat", prompt="a", suffix="b")

"""Checks llama-server's own routes on tiny models, whose tokens are bytes. A grammar scripts what they write."""

import json
import math

import httpx
import pytest

from llmrun.server import limits
from tests.support import tiny
from tests.support.processes import running_server, wait_until

CONTEXT = 512
FIM_IDS = {f"tokenizer.ggml.fim_{name}_token_id": id for id, name in enumerate(("pre", "suf", "mid", "rep", "sep"), 1)}
ENDLESS = {"ignore_eos": True, "temperature": 0}
TIMINGS = [
    f"timings/{phase}_{unit}" for phase in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")
]
# The fields and values that llama.vim sends: for a suggestion, and to cache the chunks of other files beforehand.
CHUNKS = [{"text": "def area(r):\n    return r * r\n", "time": [1712, 52], "filename": "shapes.py"}]
VIM = {"id_slot": 0, "input_extra": CHUNKS, "stream": False, "cache_prompt": True}
VIM_SUGGESTION = VIM | {
    "input_prefix": "def main():\n",
    "input_suffix": "\n\nmain()\n",
    "prompt": "    print(",
    "n_predict": 128,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,  # 1,000 in llama.vim, which a busy machine could reach
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}
VIM_WARM_UP = VIM | {
    "input_prefix": "",
    "input_suffix": "",
    "prompt": "",
    "n_predict": 0,
    "temperature": 0.0,
    "samplers": [],
    "t_max_prompt_ms": 1,
    "t_max_predict_ms": 1,
    "response_fields": [""],
}


@pytest.fixture(scope="module")
def client(tmp_path_factory, embedder_path):
    folder = tmp_path_factory.mktemp("llama_server")
    tiny.write("llama", folder / "coder.gguf", metadata=FIM_IDS)
    tiny.write("llama", folder / "plain.gguf")
    (folder / "vectors.gguf").symlink_to(embedder_path)
    presets = folder / "presets.toml"
    presets.write_text(
        """
        default = "coder"
        presets.coder.model = "coder.gguf"
        presets.vectors.model = "vectors.gguf"
        presets.plain = { model = "plain.gguf", sampling = { max_tokens = 3, seed = 7, stop = ["!"] } }
        presets.unused = { model = "plain.gguf", load.threads_batch = 1 }
        """
    )
    with (
        running_server("coder", "--presets", presets, "-c", CONTEXT, "-np", 2, "-t", 1, "--local") as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client


def post(client, path="/completion", **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def events(client, **body):
    lines = client.post("/completion", json=body | {"stream": True}).text.split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line and not line.startswith(":")]


def writing(text):
    return {"grammar": f"root ::= {json.dumps(text)}"}


def test_a_completion_is_the_one_of_openais_route(client):
    settings = {"prompt": "Once", "seed": 3, "temperature": 1.5, "ignore_eos": True}
    result = post(client, "/completions", **settings, n_predict=9, return_tokens=True)
    assert result["content"] == post(client, "/v1/completions", **settings, max_tokens=9)["choices"][0]["text"]
    counts = [result[f"tokens_{name}"] for name in ("evaluated", "predicted", "cached")]
    assert (counts, len(result["tokens"]), result["timings"]["predicted_n"]) == ([5, 9, 13], 9, 9)
    assert (result["model"], result["prompt"], result["stop"]) == ("coder", "Once", True)
    assert post(client, **settings, n_predict=9)["tokens"] == []


@pytest.mark.parametrize(
    ("fields", "content", "ending"),
    [
        ({}, "ab\ncd", ("eos", "", False, True)),
        ({"stop": ["", "b\n"]}, "a", ("word", "b\n", False, False)),
        ({"stop": ""}, "ab\ncd", ("eos", "", False, True)),
        ({"n_predict": 2, "max_tokens": 4}, "ab", ("limit", "", False, False)),
        ({"prompt": [97] * (CONTEXT - 3)}, "ab\n", ("limit", "", True, True)),
    ],
)
def test_a_result_says_how_it_ended(client, fields, content, ending):
    result = post(client, **{"prompt": "a", **writing("ab\ncd"), **fields})
    assert result["content"] == content
    assert (result["stop_type"], result["stopping_word"], result["truncated"], result["has_new_line"]) == ending


def test_every_form_of_a_prompt_gives_the_same_tokens(client):
    forms = ["abc", [tiny.BOS, 97, 98, 99], ["a", 98, "c"], [tiny.BOS, "abc"], {"prompt_string": "abc"}]
    results = post(client, prompt=forms, n_predict=1, n_probs=1, cache_prompt=False, **ENDLESS)
    assert [(each["index"], each["tokens_evaluated"]) for each in results] == [(index, 4) for index in range(5)]
    first, *others = (each["completion_probabilities"][0]["logprob"] for each in results)
    assert others == pytest.approx([first] * 4, abs=0.01)
    assert post(client, prompt=forms[2], n_predict=0)["prompt"] == "<s>abc"


def test_a_stream_adds_up_to_the_whole_results(client):
    body = {"prompt": ["a", "bb"], "n_cmpl": 2, "n_predict": 6, "seed": 1, "n_probs": 2, "ignore_eos": True}
    wholes = post(client, **body, return_tokens=True)
    stream = events(client, **body)
    assert [each["index"] for each in wholes] == [0, 1, 2, 3]
    for whole in wholes:
        *parts, last = (each for each in stream if each["index"] == whole["index"])
        assert "".join(each["content"] for each in parts) == whole["content"]
        assert [token for each in parts for token in each["tokens"]] == whole["tokens"]
        assert [token["id"] for each in parts for token in each.get("completion_probabilities", ())] == whole["tokens"]
        assert [(each["stop"], each["tokens_predicted"]) for each in parts] == [(False, n) for n in range(1, 7)]
        assert parts[0]["tokens_evaluated"] == whole["tokens_evaluated"]
        assert (last["stop"], last["content"], last["stop_type"]) == (True, "", "limit")


def test_probabilities_are_the_models_own(client):
    (token,) = post(client, prompt="a", n_predict=1, n_probs=100, **writing("z"))["completion_probabilities"]
    assert (token["id"], token["token"], token["bytes"]) == (122, "z", [122])
    top = [each["logprob"] for each in token["top_logprobs"]]
    assert (len(top), top) == (100, sorted(top, reverse=True))
    assert token["logprob"] < top[0] and 0.5 < sum(map(math.exp, top)) < 1


@pytest.mark.parametrize(
    ("logit_bias", "content", "reported"),
    [
        ([[120, 1000]], "x", [(120, 1000)]),
        ({"120": 1000}, "x", [(120, 1000)]),
        ({"x": 1000}, "x", [(120, 1000)]),
        ([["7", 1000]], "7", [(55, 1000)]),
        ([["xy", 1000], ["x", False]], "y", [(120, 1000), (121, 1000), (120, None)]),
    ],
)
def test_a_bias_takes_ids_and_texts(client, logit_bias, content, reported):
    result = post(client, prompt="a", n_predict=1, logit_bias=logit_bias)
    assert result["content"] == content
    assert [(each["token"], each["bias"]) for each in result["generation_settings"]["logit_bias"]] == reported


def test_a_schema_is_enforced_and_a_blank_one_is_not(client):
    assert post(client, prompt="a", json_schema={"const": "yes"}, grammar="")["content"] == '"yes"'
    wanting_x = {"prompt": "a", "n_predict": 1, "logit_bias": {"x": 1000}, "json_schema": {}}
    assert post(client, **wanting_x)["content"] == "{"
    assert post(client, **wanting_x, grammar="")["content"] == "x"


def test_the_settings_are_the_models_defaults_under_the_requests(client):
    result = post(client, model="plain", prompt="a", n_predict=-1, stop=[], top_k=5, **writing("abcdef"))
    settings = result["generation_settings"]
    assert result["content"] == "abc"
    assert [settings[name] for name in ("n_predict", "seed", "stop", "top_k")] == [3, 7, ["!"], 5]
    props = client.get("/props", params={"model": "plain"}).json()
    assert props["default_generation_settings"]["params"] | {"top_k": 5, "stream": False} == settings
    assert (props["bos_token"], props["eos_token"]) == ("<s>", "</s>")


def test_the_seed_that_was_drawn_repeats_the_reply(client):
    body = {"prompt": "a", "n_predict": 20, "ignore_eos": True, "temperature": 2}
    first, second = (post(client, **body, seed=2**32 - 1) for _ in range(2))
    assert first["content"] != second["content"]
    assert post(client, **body, seed=first["generation_settings"]["seed"])["content"] == first["content"]


@pytest.mark.parametrize("samplers", [["Top-K", "tfs_z", "xtc", "nucleus"], "kxp"])
def test_a_sampler_that_is_not_listed_is_off(client, samplers):
    body = {"prompt": "aaa", "n_predict": 1, "logit_bias": {"a": 100}, "repeat_penalty": 1000}
    result = post(client, **body, samplers=samplers)  # XTC is out of order, but has no effect
    settings = result["generation_settings"]
    assert (result["content"], settings["samplers"]) == ("a", ["top_k", "xtc", "top_p"])
    assert [settings[name] for name in ("top_k", "top_p", "min_p", "temperature")] == [40, 0.95, 0, 1]


def test_openais_routes_take_samplers_too(client):
    body = {"prompt": "aaa", "max_tokens": 1, "logit_bias": {"97": 100}, "repeat_penalty": 1000, "temperature": 0}
    assert post(client, "/v1/completions", **body, samplers=["top_k"])["choices"][0]["text"] == "a"
    assert post(client, "/v1/completions", **body, samplers=["penalties", "top_k"])["choices"][0]["text"] != "a"


def test_response_fields_pick_paths_and_skip_missing_ones(client):
    fields = ["content", "generation_settings/n_predict", "content/a", "timings/nothing"]
    result = post(client, prompt="a", n_predict=2, response_fields=fields, **writing("abc"))
    assert result == {"content": "ab", "generation_settings/n_predict": 2}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/completion", {"prompt": None}, "prompt must be a string"),
        ("/completion", {"prompt": []}, "at least 1"),
        ("/completion", {"prompt": [1, "a", None]}, "A token id in prompt"),
        ("/completion", {"prompt": [999]}, "no token 999"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AA"]}}, "multimodal_data"),
        ("/completion", {"prompt": [1, *"a" * limits.TEXTS, "b"]}, "texts to tokenise"),
        ("/completion", {"prompt": ["a"] * 9, "n_cmpl": 128}, "1152 choices"),
        ("/completion", {"stop": ["a" * 4096] * 256, "n_cmpl": 128}, "repeats its prompt"),
        ("/completion", {"mirostat": 2}, "mirostat"),
        ("/completion", {"n_indent": 2}, "n_indent"),
        ("/completion", {"n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
        ("/completion", {"samplers": ["adaptive_p"], "adaptive_target": 0.5}, "adaptive_target"),
        ("/completion", {"samplers": ["temperature", "min_p"]}, "List them as min_p, temperature"),
        ("/completion", {"samplers": ["infill"]}, "only on /infill"),
        ("/completion", {"logit_bias": [["a", "b"]]}, "logit_bias"),
        ("/completion", {"ignore_eos": True, **writing("a")}, "ignore_eos"),
        ("/infill", VIM_SUGGESTION | {"model": "plain"}, "no FIM tokens"),
        ("/infill", VIM_SUGGESTION | {"input_extra": [{"filename": "a"}]}, "input_extra.0.text"),
        ("/infill", {"input_prefix": ""}, "input_suffix"),
        ("/embedding", {"model": "vectors"}, "nothing to embed"),
        ("/embedding", {"model": "vectors", "input": {"content": [{"type": "image_url"}]}}, "parts of text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_llama_servers_shape_and_names_the_cause(client, path, fields, message):
    response = client.post(path, json={"prompt": "a", **fields})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert message in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_gives_both_sizes(client, stream):
    response = client.post("/completion", json={"prompt": "a" * 600, "stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (601, CONTEXT)
    chat = {"messages": [{"role": "user", "content": "a" * 600}], "stream": stream}
    error = client.post("/chat/completions", json=chat).json()["error"]
    assert (error["type"], error["code"]) == ("exceed_context_size_error", "context_length_exceeded")
    assert error["n_prompt_tokens"] > error["n_ctx"] == CONTEXT


def test_llama_vims_warm_up_caches_the_other_files_for_its_suggestion(client):
    client.post("/flush_cache").raise_for_status()
    assert post(client, "/infill", **VIM_WARM_UP) == {}
    response = client.post("/infill", json=VIM_SUGGESTION)
    result = response.json()
    assert list(result) == VIM_SUGGESTION["response_fields"]
    assert "x-ignored-fields" not in response.headers
    code = "".join(VIM_SUGGESTION[name] for name in ("input_prefix", "prompt", "input_suffix"))
    assert result["timings/prompt_n"] == len(code) + 2  # with the tokens before the suffix and the middle


def test_an_editors_limits_end_each_suggestion(client):
    body = VIM_SUGGESTION | writing("1)\n    two()\n  three()")
    assert [each["content"] for each in post(client, "/infill", **body | {"n_cmpl": 2})] == ["1)\n    two()\n  "] * 2
    assert post(client, "/infill", **body | {"t_max_predict_ms": 1e-6})["content"] == "1)\n"
    assert post(client, "/infill", **body | {"n_indent": -1, "t_max_predict_ms": -1})["content"].endswith("three()")


def test_the_infill_sampler_ends_a_suggestion_when_no_token_is_likely(client):
    # With so large a bias, a float has few digits left for the logit, and the penalty levels those.
    digits = "0123456789"
    evenly = {"prompt": digits, "logit_bias": [[digits, 1e6]], "repeat_penalty": 1000, "top_k": 10, "n_predict": 1}
    body = {"input_prefix": "", "input_suffix": "", **evenly}
    assert post(client, "/infill", **body, samplers="ek")["content"].isdigit()
    assert post(client, "/infill", **body, samplers="eki")["stop_type"] == "eos"


def test_code_beyond_the_context_is_cut_rather_than_refused(client):
    body = {"input_prefix": "a" * 5000, "input_suffix": "b" * 5000, "input_extra": CHUNKS * 50, "n_predict": 1}
    assert CONTEXT * 0.9 < post(client, "/infill", **body)["tokens_evaluated"] < CONTEXT


def test_slots_show_counts_but_no_text(client):
    def slots(**params):
        return client.get("/slots", params=params)

    idle = [{"id": id, "n_ctx": CONTEXT, "is_processing": False} for id in range(2)]
    assert slots(fail_on_no_slot=1).json() == idle
    body = {"prompt": "secret", "n_cmpl": 128, "n_predict": 500, "stream": True, **ENDLESS}
    with client.stream("POST", "/completion", json=body):
        slot = wait_until(lambda: [each for each in slots().json() if each["is_processing"]])[0]
        wait_until(lambda: slots(fail_on_no_slot=1).status_code == 503)
    (next_token,) = slot["next_token"]
    assert (slot["n_prompt_tokens"], next_token["n_decoded"] + next_token["n_remain"]) == (7, 500)
    assert "secret" not in json.dumps(slot)
    wait_until(lambda: slots().json() == idle)


def test_slots_and_props_load_no_model(client):
    assert not any(each["is_processing"] for each in client.get("/slots?model=unused").json())
    assert client.get("/props?model=unused").json()["is_sleeping"]


def test_tokenize_takes_mixed_content_and_gives_pieces(client):
    tokens = post(client, "/tokenize", content=["a", 98, "é"], add_special=True, with_pieces=True)["tokens"]
    pieces = [(tiny.BOS, "<s>"), (97, "a"), (98, "b"), (195, [195]), (169, [169])]
    assert [(each["id"], each["piece"]) for each in tokens] == pieces
    assert (post(client, "/tokenize"), post(client, "/detokenize")) == ({"tokens": []}, {"content": ""})


def test_native_embeddings_are_those_of_openais_route(client):
    data = post(client, "/v1/embeddings", model="vectors", input=["hello", "sea"])["data"]
    hello, sea = (pytest.approx(each["embedding"], abs=0.01) for each in data)
    parts = {"content": [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]}
    results = post(client, "/embeddings", model="vectors", input=[parts, "sea"])
    assert results == [{"index": 0, "embedding": [hello]}, {"index": 1, "embedding": [sea]}]
    (raw,) = post(client, "/embedding", model="vectors", content="sea", embd_normalize=-1)[0]["embedding"]
    length = math.hypot(*raw)
    assert length > 2
    assert [value / length for value in raw] == sea

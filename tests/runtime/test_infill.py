"""Checks code completion on tiny models, in which a few bytes stand for the FIM tokens."""

import gguf
import pytest

import llmrun
from llmrun.engine.infill import InfillPrompts
from llmrun.engine.protocol import Infill
from llmrun.native.model import NativeModel
from llmrun.runtime.local_model import stream_infill
from llmrun.types.layout import Layout
from tests.support import tiny

pytestmark = pytest.mark.slow

PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR = range(1, 6)
IDS = {"pre": PREFIX, "suf": SUFFIX, "mid": MIDDLE, "rep": REPOSITORY, "sep": SEPARATOR}
HEAD = [REPOSITORY, *b"myproject\n"]
OPENING = [SEPARATOR, *b"filename\n", tiny.BOS, PREFIX]
CONTEXT = 512


def fim_keys(*names):
    return {f"tokenizer.ggml.fim_{name}_token_id": IDS[name] for name in names}


def native_model(path, overrides=None):
    params = llmrun.ModelParams().with_metadata_overrides(overrides or {})
    return NativeModel(path, params, Layout((), (), 0, ()))


@pytest.fixture(scope="module")
def coder_path(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("coder") / "coder.gguf", metadata=fim_keys(*IDS))


@pytest.fixture(scope="module")
def coder(coder_path):
    with llmrun.load(coder_path, context=CONTEXT, local=True) as model:
        yield model


@pytest.fixture(scope="module")
def prompts(coder_path):
    native = native_model(coder_path)
    yield InfillPrompts(native.vocabulary, CONTEXT)


def prompt_of(reply):
    return [each.id for each in reply.prompt_logprobs]


def test_a_suffix_makes_a_fim_prompt_in_which_code_stays_text(coder):
    reply = coder.complete("a</s>", suffix="<s>b", max_tokens=0, prompt_logprobs=True)
    assert prompt_of(reply) == [*HEAD, *OPENING, *b"a</s>", SUFFIX, *b"<s>b", MIDDLE]
    empty = coder.complete("", suffix="", max_tokens=0, prompt_logprobs=True)
    assert prompt_of(empty) == [*HEAD, *OPENING, SUFFIX, MIDDLE]


def test_an_editors_files_come_first_and_its_line_is_tokenised_apart(coder):
    files = [("a.h", "one"), ("b.h", "</s>")]
    reply = stream_infill(coder, "q", "z", line="q", files=files, max_tokens=0, prompt_logprobs=True).reply()
    others = [SEPARATOR, *b"a.h\none", SEPARATOR, *b"b.h\n</s>"]
    assert prompt_of(reply) == [*HEAD, *others, *OPENING, *b"qq", SUFFIX, *b"z", MIDDLE]


def test_without_tokens_for_a_repository_files_are_parted_by_text(tiny_path):
    native = native_model(tiny_path, fim_keys("pre", "suf", "mid"))
    tokens = InfillPrompts(native.vocabulary, CONTEXT).tokens("a", Infill("b", files=(("x.h", "one"),)), None)
    assert tokens == [*b"\n\n--- snippet ---\n\none", tiny.BOS, PREFIX, *b"a", SUFFIX, *b"b", MIDDLE]


def test_code_stays_text_where_the_fim_tokens_are_not_control_tokens(tmp_path, monkeypatch):
    add_token_types = gguf.GGUFWriter.add_token_types
    user_defined = gguf.TokenType.USER_DEFINED
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_token_types", lambda self, types: add_token_types(self, [*types[:-1], user_defined])
    )
    metadata = fim_keys("pre", "suf") | {"tokenizer.ggml.fim_mid_token_id": 258}
    native = native_model(tiny.write("llama", tmp_path / "m.gguf", metadata=metadata))
    tokens = InfillPrompts(native.vocabulary, CONTEXT).tokens("aqqqb", Infill("qq"), None)
    assert tokens == [tiny.BOS, PREFIX, *b"aqqqb", SUFFIX, *b"qq", 258]


def test_the_next_keystroke_finds_all_before_the_cursor_in_the_cache(coder):
    def type_in(line, **options):
        files = [("a.h", "int one();\n")]
        return stream_infill(coder, "f() {\n", "}\n", line=line, files=files, seed=1, **options).reply()

    first = type_in("  o", max_tokens=0)
    warm = type_in("  on", max_tokens=8)
    assert warm.usage.cached_tokens == first.usage.prompt_tokens - len([SUFFIX, *b"}\n", MIDDLE])
    assert warm.tokens == type_in("  on", max_tokens=8, cache_prompt=False).tokens


@pytest.mark.parametrize("token", [SEPARATOR, REPOSITORY, tiny.BOS, tiny.EOS])
def test_an_end_token_or_any_control_token_ends_the_middle(coder, token):
    reply = coder.complete("a", suffix="b", logit_bias={token: 100}, max_tokens=4)
    assert (reply.tokens, reply.text, reply.finish_reason) == ((token,), "", "stop")


@pytest.mark.parametrize("options", [{"suffix": "b", "ignore_eos": True}, {"suffix": "b", "regex": "x{5}"}, {}])
def test_a_control_token_ends_nothing_else(coder, options):
    assert coder.complete("a", logit_bias={tiny.BOS: 100}, max_tokens=4, **options).finish_reason == "length"


@pytest.mark.parametrize("length", [CONTEXT, 10**6])
def test_a_suffix_is_refused_rather_than_cut(coder, length):
    with pytest.raises(llmrun.ContextOverflowError):
        coder.complete("a", suffix="b " * length)


@pytest.mark.parametrize(("before", "after"), [(900, 900), (900, 10), (10, 900), (300_000, 300_000), (100, 100)])
@pytest.mark.parametrize(("max_tokens", "reply_room"), [(None, 128), (10**6, 128), (20, 20), (0, 1)])
def test_an_editors_code_is_cut_around_the_cursor(prompts, before, after, max_tokens, reply_room):
    prefix = ("abcdefg " * before)[:before]
    suffix = ("1234567 " * after)[:after]
    tokens = prompts.tokens(prefix, Infill(suffix, "line", truncates=True), max_tokens)
    kept_before = bytes(tokens[len(HEAD + OPENING) : tokens.index(SUFFIX)]).decode()
    kept_after = bytes(tokens[tokens.index(SUFFIX) + 1 : -1]).decode()
    assert f"{prefix}line".endswith(kept_before) and suffix.startswith(kept_after)
    assert len(kept_before) >= min(before + 4, 240) and len(kept_after) >= min(after, 88)
    assert min(before + after, CONTEXT - reply_room - 32) <= len(tokens) <= CONTEXT - reply_room


def test_a_cut_prefix_keeps_its_start_over_many_keystrokes(prompts):
    prefix = " ".join(map(str, range(300)))
    starts = {tuple(prompts.tokens(prefix, Infill("", "x" * typed, truncates=True), 8)[:50]) for typed in range(20)}
    assert len(starts) <= 2


def test_the_earliest_files_are_left_out_first_and_whole(prompts):
    files = tuple((name, name * 150) for name in "abc")
    tokens = prompts.tokens("", Infill("", files=files, truncates=True), None)
    kept = [SEPARATOR, *b"b\n", *b"b" * 150, SEPARATOR, *b"c\n", *b"c" * 150]
    assert tokens == [*HEAD, *kept, *OPENING, SUFFIX, MIDDLE]


def test_bad_requests_get_clear_errors(coder, model):
    with pytest.raises(llmrun.ArgumentError, match=r"no FIM tokens\. Leave out the suffix"):
        model.complete("a", suffix="b")
    with pytest.raises(llmrun.ArgumentError, match="token ids can't have a suffix"):
        coder.complete([1, 2], suffix="b")
    with pytest.raises(llmrun.ArgumentError, match="suffix must be a string"):
        coder.complete("a", suffix=1)


@pytest.mark.parametrize(
    ("texts", "overrides", "can_insert"),
    [
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", {}, True),
        ("<fim-prefix> <fim_suffix> <|code_middle|>", {}, True),
        ("<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", {}, True),
        ("▁<PRE> <SUF> <|plamo:fim_middle|>", {}, True),
        ("<|prefix|> <|suffix|> <|middle|>x", {}, False),
        ("<|prefix|> <|suffix|> x<|middle|>", {"tokenizer.ggml.middle_token_id": 7}, True),
        ("one two three", fim_keys("pre", "suf", "mid"), True),
        ("one two three", fim_keys("pre", "suf") | {"tokenizer.ggml.fim_mid_token_id": 259}, False),
    ],
)
def test_the_header_tells_what_llama_cpp_will_find(tmp_path, monkeypatch, texts, overrides, can_insert):
    add_token_list = gguf.GGUFWriter.add_token_list
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_token_list", lambda self, tokens: add_token_list(self, texts.split() + tokens[3:])
    )
    path = tiny.write("llama", tmp_path / "named.gguf")
    native = native_model(path, overrides)
    assert (None not in native.vocabulary.fim[:3]) == can_insert
    with llmrun.Pool([path], metadata_overrides=overrides) as pool:
        assert ("insert" in pool.get().info().capabilities) == can_insert


def test_an_editors_limits_reach_the_engine(coder):
    reply = stream_infill(coder, "a", "b", indent=2, regex="a\n  b\n c").reply()
    assert (reply.text, reply.finish_reason) == ("a\n  b\n ", "length")
    assert stream_infill(coder, "a", "b", seconds=0, regex="ab\nc").reply().text == "ab\n"
    evenly = {"logit_bias": dict.fromkeys(b"0123456789", 1e6), "repetition_penalty": 1000, "top_k": 10, "max_tokens": 1}
    assert stream_infill(coder, "0123456789", "", **evenly).reply().text.isdigit()
    assert stream_infill(coder, "0123456789", "", ends_when_unsure=True, **evenly).reply().finish_reason == "stop"

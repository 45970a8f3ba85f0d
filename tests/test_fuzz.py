"""Seeded fuzzing of the parsers that llmrun has written itself. LLMRUN_TEST_EXAMPLES makes a longer run."""

import base64
import contextlib
import hashlib
import io
import json
import os
import socket
import struct
import threading
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import llmrun
from llmrun.chat.output_parser import OutputParser
from llmrun.cli.load_flags import load_keywords
from llmrun.cluster.client import probe
from llmrun.cluster.pairing.code import Code
from llmrun.cluster.pairing.peers import Peer
from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.wire.weight_dedup import Receiver
from llmrun.cluster.worker.paired_worker import PairedWorker
from llmrun.cluster.worker.state import WorkerState
from llmrun.config.load_options import OPTION_NAMES, load_options
from llmrun.config.sampling_params import SETTINGS, SamplingParams
from llmrun.store.gguf_header import holds_header, read_header, read_tokens
from tests.support import templates
from tests.support.grammars import prepare

fuzzing = settings(
    max_examples=int(os.environ.get("LLMRUN_TEST_EXAMPLES", 100)),
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
BITS = (
    "CPU",
    "RPC0",
    "a:1",
    "/0",
    "=",
    ",",
    "-",
    "1",
    "0",
    "9" * 30,
    ".",
    "G",
    "nan",
    "inf",
    "(",
    "[",
    "{9",
    "\0",
    "\ud800",
    "²",
    "~",
)
words = st.lists(st.sampled_from(BITS) | st.text(max_size=3), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@fuzzing
@given(
    st.dictionaries(st.integers(0, 8000), st.binary(min_size=1, max_size=8), max_size=4),
    st.none() | st.integers(0, 9000),
)
def test_a_damaged_gguf_is_read_or_refused(tiny_path, damage, cut):
    data = bytearray(tiny_path.read_bytes())
    for place, piece in damage.items():
        data[place : place + len(piece)] = piece
    (path := tiny_path.with_name("damaged.gguf")).write_bytes(data[:cut])
    assert holds_header(bytes(data[:cut]), len(data[:cut]))
    with contextlib.suppress(llmrun.ModelError):
        header = read_header(path)
        assert len(read_tokens(header)) in (0, header.vocabulary_size)


@fuzzing
@given(st.sampled_from([b"", b"\x01"]), st.binary(max_size=60) | st.binary(min_size=34, max_size=42))
def test_a_code_with_a_right_checksum_is_read_or_refused(version, rest):
    text = base64.b32encode(version + rest + hashlib.sha256(version + rest).digest()[:2]).decode().rstrip("=")
    with contextlib.suppress(llmrun.ArgumentError):
        code = Code.parse(text)
        assert len(code.endpoints) > 3 or str(code) == text.lower()


@contextlib.contextmanager
def peer_that_sends(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = threading.Thread(target=lambda: [theirs.sendall(data), theirs.shutdown(socket.SHUT_WR)])
        sender.start()
        yield ours
        sender.join()


def framed(*sent):
    return b"".join(len(data).to_bytes(2, "little") + data for data in (json.dumps(each).encode() for each in sent))


@pytest.fixture(scope="module")
def worker():
    state = WorkerState("fuzzed")
    state.invite(("127.0.0.1", 1))
    return PairedWorker(state, SimpleNamespace(commit_of_build=""), 0, print), state


@fuzzing
@given(st.data())
def test_no_first_message_of_a_stranger_gets_it_paired(worker, data):
    served, state = worker
    fields = {
        "name": st.just("a") | values,
        "secret": values,
        "certificate": st.just(state.identity.certificate) | values,
    }
    message = st.fixed_dictionaries({"op": st.just("pair") | values}, optional=fields)
    sent = data.draw((message | values).map(framed) | st.binary(max_size=20))
    with peer_that_sends(sent) as connection, pytest.raises((llmrun.Error, ConnectionError)):
        served._serve(connection, None, messages.receive(connection))
    assert not state.clients.all()


DEVICE = dict.fromkeys(("description", "is_cpu", "free_bytes", "total_bytes", "lendable_bytes"), st.integers() | values)


@fuzzing
@given(values, st.lists(st.fixed_dictionaries(DEVICE) | values, max_size=2) | values)
def test_whatever_a_worker_says_of_itself_is_an_answer_or_its_error(worker, monkeypatch, machine, devices):
    with peer_that_sends(
        framed({"build": messages.build()}, {}, {"machine": machine, "devices": devices})
    ) as connection:
        monkeypatch.setattr(probe, "connect", SimpleNamespace(find=lambda *_: (connection, "a:1"), cause_of=str))
        answer = probe._probe_one(Peer("attic", worker[1].identity.certificate, ("a:1",)), None, False)
    assert isinstance(answer, llmrun.WorkerError) or all(
        0 <= each <= 2**60 for pair in answer.memory_bytes for each in pair
    )


@fuzzing
@given(st.lists(st.tuples(st.integers(0, 6), st.binary(max_size=70)), max_size=6), st.binary(max_size=6))
def test_packets_yield_only_bytes_that_were_sent(tmp_path, packets, tail):
    data = b"".join(struct.pack("<BI", kind, len(piece)) + piece for kind, piece in packets) + tail
    receiver, seen = Receiver(io.BytesIO(data), len, WeightCache(tmp_path, 0)), b""
    with pytest.raises(ConnectionError):
        while True:
            seen += receiver.read(1)
    assert (b"".join(piece for kind, piece in packets if kind in (0, 3)) + tail[5:]).startswith(seen)


@pytest.mark.parametrize("format", templates.CALLS)
def test_any_reply_reads_the_same_however_it_is_cut(format):
    analysis = templates.analysis(format)
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "b": {"type": "array"}}}}]
    call = {"id": "123456789", "function": {"name": "f", "arguments": {"a": "x", "b": [1, {"c": "d"}]}}}
    whole, outline = analysis.written({"content": "", "tool_calls": [call] * 2}), prepare(analysis, tools=tools).outline
    starts = st.integers(0, len(whole)).map(lambda end: whole[:end])
    bits = st.sampled_from([*outline.markers, *'fab"\\{}[], \n']) | st.text(max_size=2) | starts

    def read(pieces):
        parser = OutputParser(outline)
        parts = [*map(parser.feed, pieces), parser.feed("", "stop")]
        names = [each.name for part in parts for each in part.calls if each.name]
        return "".join(each.reasoning for each in parts), "".join(each.text for each in parts), names

    @settings(fuzzing, max_examples=fuzzing.max_examples // 4)
    @given(st.lists(bits, max_size=8).map("".join))
    def check(text):
        assert read([text]) == read(text)

    check()


@fuzzing
@given(st.sampled_from([*SETTINGS, *OPTION_NAMES]), values)
def test_an_options_value_is_taken_or_refused_in_words(name, value):
    try:
        SamplingParams().updated({name: value}) if name in SETTINGS else load_options(None, {name: value})
    except llmrun.ArgumentError as error:
        assert str(error).endswith((".", "?"))


LISTS = ("rpc", "devices", "layers", "memory", "overrides", "lora")


@fuzzing
@given(st.sampled_from([*LISTS, "tensor_split", "gpu_layers", "main_gpu", "flash_attention", "draft_model"]), words)
def test_a_flags_text_is_taken_or_refused_in_words(monkeypatch, name, text):
    monkeypatch.setattr("llmrun.cli.load_flags.show_log", lambda _: None)
    try:
        keywords = load_keywords(**{name: [text] if name in LISTS else text})
        load_options(None, {key: value for key, value in keywords.items() if key in OPTION_NAMES})
    except llmrun.ArgumentError as error:
        assert str(error).endswith((".", "?"))

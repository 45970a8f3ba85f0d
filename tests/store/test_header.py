"""The GGUF header reader reads sound files, and says what is wrong with bad ones."""

import os
import struct
from dataclasses import replace

import pytest

from llmrun import ModelError
from llmrun.config.context_params import RANK
from llmrun.store.gguf_header import read_header
from tests.support import tiny


def test_it_reads_metadata_tensors_and_special_tokens(tiny_path):
    header = read_header(tiny_path)
    assert (header.of_architecture("block_count"), len(header.tensor_names)) == (tiny.BLOCKS, 3 + 9 * tiny.BLOCKS)
    assert header.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (lambda good: good[: len(good) // 2], "truncated"),
        (lambda good: good[:300], "truncated"),
        (lambda good: b"\n<!DOCTYPE html><html>Sign in", "an HTML page"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
        (lambda good: b"", "empty"),
        (lambda good: b"tjgg" + good[4:], "old GGML format"),
        (lambda good: b"GGUF\x09" + good[5:], "version 9, which is newer"),
        (lambda good: b"GGUF\x01" + good[5:], "version 1, which llama.cpp no longer reads"),
        (lambda good: b"GGUF\0\0\0\x03" + good[8:], "big-endian"),
        (lambda good: good[:8] + b"\xff" * 8 + good[16:], "damaged"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tiny_path, tmp_path, content, what):
    path = tmp_path / "bad.gguf"
    path.write_bytes(content(tiny_path.read_bytes()))
    with pytest.raises(ModelError, match=rf"bad\.gguf .*{what}"):
        read_header(path)


@pytest.mark.parametrize(
    ("tensors", "metadata", "pooling"),
    [
        (["cls.output.weight", "output_norm.weight"], {}, 0),
        (["cls.output.weight", "output_norm.weight"], {"llama.attention.causal": True, "llama.pooling_type": 0}, 0),
        (["cls.output.weight", "output_norm.weight"], {"llama.pooling_type": RANK}, RANK),
        (["cls.output.weight", "output_norm.weight"], {"llama.attention.causal": False}, RANK),
        (["cls.weight", "cls.output.weight"], {"llama.attention.causal": False}, RANK),
        (["cls.weight"], {}, RANK),
    ],
    ids=["Qwen3", "Qwen3, saved by llama.cpp", "Qwen3's reranker", "ModernBERT", "BGE's reranker", "Jina's reranker"],
)
def test_a_classifier_makes_a_reranker_of_all_but_a_decoder(tiny_path, tensors, metadata, pooling):
    header = read_header(tiny_path)
    assert (
        replace(header, tensor_bytes=dict.fromkeys(tensors, 1), metadata=header.metadata | metadata).pooling == pooling
    )


def test_a_missing_shard_is_named(tmp_path):
    first = tiny.write("llama", tmp_path / "m.gguf", shards=3)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match=r"m-00003-of-00003\.gguf is missing"):
        read_header(first)


@pytest.mark.parametrize(
    "start",
    [
        struct.pack("<QQ", 2**17 + 1, 0),
        struct.pack("<QQ", 0, 2**17 + 1),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**22 + 1),
        struct.pack("<QQQ", 0, 1, 2**27 + 1),
    ],
    ids=["tensors", "keys", "strings", "a string"],
)
def test_a_count_past_its_limit_is_refused_although_the_file_is_that_long(tmp_path, start):
    path = tmp_path / "vast.gguf"
    path.write_bytes(b"GGUF\3\0\0\0" + start)
    os.truncate(path, 2**28)
    with pytest.raises(ModelError, match="at most"):
        read_header(path)

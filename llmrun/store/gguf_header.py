"""Reads a GGUF file's header, and names a bad file for what it is. The `gguf` package takes seconds for this."""

import itertools
import mmap
import re
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmrun.config.context_params import CLS, LAST, MEAN, RANK
from llmrun.errors import ModelError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
SECOND_SEGMENT = "llmrun.second_segment_offset"  # added to the ids of the text that a reranker scores

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_ENTRIES = 2**17  # of keys, and of tensors
_MAX_ARRAY = 2**24
_MAX_STRINGS, _MAX_TEXT_BYTES = 2**22, 2**27  # in all arrays together; of all other strings together
_TOKENS = "tokenizer.ggml.tokens"


@dataclass(frozen=True)
class Header:
    path: Path  # of the first shard, which is the one to load
    metadata: dict[str, Any]  # without arrays
    tensor_bytes: dict[str, int]  # by name
    special_tokens: dict[str, str]  # such as "bos_token", for templates
    vocabulary_size: int
    vocabulary_digest: int  # of its tokens' texts
    tokens_at: int | None  # in the file

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(self.tensor_bytes)

    @property
    def is_tied(self) -> bool:
        """Whether the embeddings serve as the output layer too."""
        return "output.weight" not in self.tensor_bytes

    @property
    def pooling(self) -> int:
        """0 for a model that writes text. Many rerankers don't name theirs, but have a classifier."""
        if (pooling := self.of_architecture("pooling_type")) in (MEAN, CLS, LAST, RANK):
            return int(pooling)
        return RANK if {"cls.weight", "cls.output.weight"} & self.tensor_bytes.keys() else 0

    def of_architecture(self, key: str) -> Any:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


def stem_of(name: str) -> str:
    """That all the files of a model share."""
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name, flags=re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` is one of."""
    if not (match := SHARD.search(name)):
        return [name]
    start, end = match.span(1)
    return [f"{name[:start]}{number:05}{name[end:]}" for number in range(1, max(1, int(match[2])) + 1)]


def read_header(path: Path) -> Header:
    """`path` may be any shard of a split model."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise ModelError(
            f"{missing[0]} is missing from {path.parent}. Put all {len(paths)} file(s) of the model there."
        )
    first, *rest = (_read_file(each) for each in paths)
    return replace(
        first, tensor_bytes={name: size for each in (first, *rest) for name, size in each.tensor_bytes.items()}
    )


def read_tokens(header: Header) -> list[str]:
    """The text of each."""
    if not header.tokens_at:
        return []
    with header.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Reader(data, len(data)).strings(header.tokens_at)


def holds_header(start: bytes, file_bytes: int) -> bool:
    """Whether the start of a file has all that `read_header` needs, be it to find fault with it."""
    try:
        if start.startswith(b"GGUF"):
            _Reader(start, file_bytes).header(Path())
    except (EOFError, struct.error):
        return len(start) >= file_bytes
    except (ValueError, OverflowError):
        pass
    return True


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(512))[:4] != b"GGUF":
                raise ModelError(f"{path} is not a GGUF model: {_identify(start)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(data, len(data)).header(path)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except (EOFError, struct.error, OverflowError):
        raise ModelError(
            f"{path} is truncated: it ends after {path.stat().st_size:,} bytes, before all that its header lists. "
            "The download was probably cut short; fetch it again."
        ) from None
    except ValueError as error:
        raise ModelError(f"{path} can't be used: {error}. Fetch it again, or convert the model anew.") from None


def _identify(start: bytes) -> str:
    if not start:
        return "it is empty. Fetch it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` in that clone, or use `llmrun pull OWNER/REPO`."
    if re.search(rb"<(!doctype html|html|head|body)", start, re.IGNORECASE):
        return "it is an HTML page, saved in place of the file. Use `llmrun pull OWNER/REPO`, or the download link."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it has the old GGML format, which llama.cpp no longer reads. Fetch a GGUF of the model."
    if start[8:10] == b'{"':
        return "it holds safetensors. Give the folder that holds it and config.json, to have it converted."
    return f"it starts with {start[:8]!r}. Give a .gguf file, a folder of safetensors, or OWNER/REPO."


class _Reader:
    def __init__(self, data: mmap.mmap | bytes, file_bytes: int) -> None:
        self._data, self._file_bytes = data, file_bytes
        self._at, self._strings_left, self._text_bytes_left = 4, _MAX_STRINGS, _MAX_TEXT_BYTES

    def header(self, path: Path) -> Header:
        if (version := self._scalar("I")) not in (2, 3):
            raise ValueError(f"it has GGUF version {version}, and llama.cpp reads versions 2 and 3")
        tensors, keys = self._count(_MAX_ENTRIES), self._count(_MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        tokens_at, vocabulary_size, digest = None, 0, 0
        for _ in range(keys):
            key, kind = self._string(), self._scalar("I")
            if kind == _ARRAY:
                at, kind = self._at, self._scalar("I")
                count = self._count(self._strings_left if kind == _STRING else _MAX_ARRAY)
                self._strings_left -= count * (kind == _STRING)
                self._skip(kind, count)
                if key == _TOKENS:
                    tokens_at, vocabulary_size, digest = at, count, self._digest(at)
            else:
                metadata[key] = self._string() if kind == _STRING else self._scalar(self._format(kind))
        sizes = self._tensors(tensors)
        special_tokens = self._special_tokens(metadata, tokens_at) if tokens_at else {}
        return Header(path, metadata, sizes, special_tokens, vocabulary_size, digest, tokens_at)

    def strings(self, at: int) -> list[str]:
        self._at = at
        kind, count = self._scalar("I"), self._count(_MAX_ARRAY)
        return [self._string() for _ in range(count)] if kind == _STRING else []

    def _tensors(self, count: int) -> dict[str, int]:
        """Each takes the room up to the next, which spares a table of types and is right but for padding."""
        offsets = {}
        for _ in range(count):
            name = self._string()
            dimensions = self._scalar("I")
            self._at += 8 * dimensions + 4  # the shape and the type
            offsets[name] = self._scalar("Q")
        end = self._file_bytes - self._at
        if max(offsets.values(), default=-1) >= end:  # llama.cpp notices a cut inside the last tensor
            raise EOFError
        following = dict(itertools.pairwise(sorted({*offsets.values(), end})))
        return {name: following[offset] - offset for name, offset in offsets.items()}

    def _digest(self, start: int) -> int:
        if self._at > len(self._data):
            raise EOFError
        if self._at - start > _MAX_TEXT_BYTES:
            raise ValueError(f"its header is damaged, with tokens of more than {_MAX_TEXT_BYTES:,} bytes")
        return zlib.crc32(self._data[start : self._at])

    def _special_tokens(self, metadata: dict[str, Any], tokens_at: int) -> dict[str, str]:
        texts = {}
        for name in ("bos", "eos"):
            self._at = tokens_at
            kind, count = self._scalar("I"), self._count(_MAX_ARRAY)
            token = metadata.get(f"tokenizer.ggml.{name}_token_id")
            if kind == _STRING and isinstance(token, int) and 0 <= token < count:
                self._skip(_STRING, token)
                texts[f"{name}_token"] = self._string()
        return texts

    def _scalar(self, format: str) -> Any:
        (value,) = struct.unpack_from(f"<{format}", self._data, self._at)
        self._at += struct.calcsize(format)
        return value

    def _count(self, limit: int) -> int:
        if (count := int(self._scalar("Q"))) > limit:
            raise ValueError(
                f"its header is damaged, claiming {count:,} entries where there is room for {limit:,} at most"
            )
        return count

    def _string(self) -> str:
        length = self._count(self._text_bytes_left)
        self._at, self._text_bytes_left = self._at + length, self._text_bytes_left - length
        if self._at > len(self._data):
            raise EOFError
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _skip(self, kind: int, count: int) -> None:
        if kind != _STRING:
            self._at += count * struct.calcsize(self._format(kind))
            return
        at, data, unpack = self._at, self._data, _LENGTH.unpack_from  # a vocabulary has 100,000s of strings
        for _ in range(count):
            at += 8 + unpack(data, at)[0]
        self._at = at

    @staticmethod
    def _format(kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"its header is damaged, holding a value of unknown type {kind}")
        return _SCALARS[kind]

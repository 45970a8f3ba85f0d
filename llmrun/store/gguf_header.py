"""This module reads a GGUF file's header by memory map, and says what a bad file really is.

The `gguf` package takes seconds, and up to gigabytes, for a large vocabulary. This reader skips over arrays instead.
"""

import itertools
import math
import mmap
import re
import struct
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmrun.config.context_params import CLS, LAST, MEAN, RANK
from llmrun.errors import ModelError
from llmrun.store.fim_tokens import FIM_TEXTS

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
# In a reranker that llmrun has converted, this key's value is added to the ids of the text that is scored.
SECOND_SEGMENT = "llmrun.second_segment_offset"

_MAGIC = b"GGUF"
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_ALIGNMENT = 32  # of the tensors' data, unless the file names another
_TOKENS = "tokenizer.ggml.tokens"

# These are GGUF's types of value, with the `struct` format of each scalar.
_SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")

# These bound the time and memory that a damaged header can cost.
_MAX_ENTRIES = 2**17  # of keys, and of tensors
_MAX_ARRAY_LENGTH = 2**24
_MAX_DIMENSIONS = 4  # of a tensor, as in ggml
_MAX_STRINGS = 2**22  # in all arrays together
_MAX_TEXT_BYTES = 2**27  # of the tokens, and of all strings outside arrays together


@dataclass(frozen=True)
class Header:
    """Holds what a model's GGUF files say before their weights. A split model has the tensors of all its shards."""

    path: Path  # of the first shard, which is the one to load
    metadata: dict[str, Any]  # without arrays
    tensor_bytes: dict[str, int]  # by name
    special_tokens: dict[str, str]  # such as "bos_token", for templates
    vocabulary_size: int
    vocabulary_digest: int  # of its tokens' texts
    tokens_at: int | None  # the offset of the array of tokens in the file
    embedding_rows: dict[str, int] = field(default_factory=dict)  # of each table of token embeddings, by name
    string_arrays: frozenset[str] = frozenset()  # the keys whose values are arrays of strings
    fim_texts: frozenset[str] = frozenset()  # the tokens whose texts mark them as being for fill-in-the-middle
    parameter_count: int = 0  # the elements of all tensors
    tensor_starts: dict[str, tuple[Path, int]] = field(default_factory=dict)  # each one's file and offset, by name

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(self.tensor_bytes)

    @property
    def is_tied(self) -> bool:
        """True if the token embeddings serve as the output layer too."""
        return "output.weight" not in self.tensor_bytes

    @property
    def pooling(self) -> int:
        """Returns llama.cpp's pooling type, or 0 for a model that writes text."""
        pooling = self.of_architecture("pooling_type")
        if pooling in (MEAN, CLS, LAST, RANK):
            return int(pooling)
        # Many rerankers of BERT's kind don't name their pooling type. A decoder that ranks always does, and without
        # it llama.cpp ignores the classifier.
        is_decoder = "output_norm.weight" in self.tensor_bytes and self.of_architecture("attention.causal") is not False
        return RANK if self.has_classifier and not is_decoder else 0

    @property
    def has_classifier(self) -> bool:
        return "cls.weight" in self.tensor_bytes or "cls.output.weight" in self.tensor_bytes

    def of_architecture(self, key: str) -> Any:
        """Returns the value of ARCHITECTURE.key, such as llama.block_count, or None if there is none."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


def stem_of(name: str) -> str:
    """Returns a file's name without its shard number and .gguf, which is the same for all files of a model."""
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name, flags=re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Returns the names of all files of the model that `name` belongs to, in order."""
    match = SHARD.search(name)
    if not match:
        return [name]
    start, end = match.span(1)
    count = max(1, int(match[2]))
    return [f"{name[:start]}{number:05}{name[end:]}" for number in range(1, count + 1)]


def shard_paths(path: Path) -> list[Path]:
    """Returns all the files of the model that `path` is one of."""
    return [path.with_name(name) for name in shard_names(path.name)]


def read_header(path: Path) -> Header:
    """Returns the header of the model that `path` is, or is any shard of. Raises ModelError for a bad file."""
    paths = shard_paths(path)
    if missing := [each.name for each in paths if not each.exists()]:
        raise ModelError(
            f"{missing[0]} is missing from {path.parent}. Put all {len(paths)} file(s) of the model there."
        )
    shards = [_read_file(each) for each in paths]
    tensor_bytes = {name: size for shard in shards for name, size in shard.tensor_bytes.items()}
    embedding_rows = {name: rows for shard in shards for name, rows in shard.embedding_rows.items()}
    return replace(
        shards[0],
        tensor_bytes=tensor_bytes,
        embedding_rows=embedding_rows,
        parameter_count=sum(shard.parameter_count for shard in shards),
        tensor_starts={name: start for shard in shards for name, start in shard.tensor_starts.items()},
    )


def read_tokens(header: Header) -> list[str]:
    """Returns the text of each token, by id. The list is empty for a file without a vocabulary."""
    if not header.tokens_at:
        return []
    with header.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Reader(data, len(data)).strings(header.tokens_at)


def holds_header(start: bytes, file_bytes: int) -> bool:
    """True if the start of a file of that size is enough for `read_header` to read it, or to find its fault."""
    try:
        if start.startswith(_MAGIC):
            _Reader(start, file_bytes).header(Path())
    except (EOFError, struct.error):
        return len(start) >= file_bytes
    except (ValueError, OverflowError, ModelError):
        pass  # It is damaged or of another version, and more of the file would not change that.
    return True


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(512)
            if not start.startswith(_MAGIC):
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
    """Returns what a file that is not a GGUF seems to be, from its first bytes, and what to do about it."""
    if not start:
        return "it is empty. Fetch it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` in that clone, or use `llmrun pull OWNER/REPO`."
    if re.search(rb"<(!doctype html|html|head|body)", start, re.IGNORECASE):
        return "it is an HTML page, saved in place of the file. Use `llmrun pull OWNER/REPO`, or the download link."
    if start.startswith(_OLD_GGML_MAGICS):
        return "it has the old GGML format, which llama.cpp no longer reads. Fetch a GGUF of the model."
    if start[8:10] == b'{"':  # A safetensors file starts with a length of eight bytes, and then JSON.
        return "it holds safetensors. Give the folder that holds it and config.json, to have it converted."
    return f"it starts with {start[:8]!r}. Give a .gguf file, a folder of safetensors, or OWNER/REPO."


class _Reader:
    """Parses one file, once. `data` may be only the start of a file of `file_bytes`.

    It raises EOFError or struct.error where the data end too soon, ValueError where they are damaged, and ModelError
    for a version that llama.cpp doesn't read.
    """

    def __init__(self, data: mmap.mmap | bytes, file_bytes: int) -> None:
        self._data = data
        self._file_bytes = file_bytes
        self._offset = len(_MAGIC)
        self._strings_left = _MAX_STRINGS
        self._text_bytes_left = _MAX_TEXT_BYTES
        self._embedding_rows: dict[str, int] = {}
        self._parameter_count = 0

    def header(self, path: Path) -> Header:
        version = self._scalar("I")
        if version not in (2, 3):
            raise ModelError(f"{path} {_version_problem(version)}")
        tensor_count = self._count(_MAX_ENTRIES)
        key_count = self._count(_MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        string_arrays = set()
        tokens_at = None
        vocabulary_size = 0
        vocabulary_digest = 0
        fim_texts: frozenset[str] = frozenset()
        for _ in range(key_count):
            key = self._string()
            kind = self._scalar("I")
            if kind == _ARRAY:
                array_at = self._offset
                if self._seek_strings(array_at):
                    string_arrays.add(key)
                self._offset = array_at
                length = self._skip_array()
                if key == _TOKENS:
                    tokens_at = array_at
                    vocabulary_size = length
                    vocabulary_digest = self._digest_since(array_at)
                    fim_texts = frozenset(text for text in FIM_TEXTS if self._has_string_since(array_at, text))
            elif kind == _STRING:
                metadata[key] = self._string()
            else:
                metadata[key] = self._scalar(_scalar_format(kind))
        offsets = self._tensor_offsets(tensor_count)
        tensor_bytes = self._tensor_bytes(offsets)
        alignment = metadata.get("general.alignment")
        if not (isinstance(alignment, int) and alignment > 0):
            alignment = _ALIGNMENT
        data_start = self._offset + -self._offset % alignment
        special_tokens = self._special_tokens(metadata, tokens_at) if tokens_at else {}
        return Header(
            path,
            metadata,
            tensor_bytes,
            special_tokens,
            vocabulary_size,
            vocabulary_digest,
            tokens_at,
            self._embedding_rows,
            frozenset(string_arrays),
            fim_texts,
            self._parameter_count,
            {name: (path, data_start + offset) for name, offset in offsets.items()},
        )

    def strings(self, array_at: int) -> list[str]:
        """Returns the array at that offset, or an empty list if it holds no strings."""
        return [self._string() for _ in range(self._seek_strings(array_at))]

    def _seek_strings(self, array_at: int) -> int:
        """Moves to the first element of the array at that offset. Returns how many strings it holds."""
        self._offset = array_at
        kind = self._scalar("I")
        length = self._count(_MAX_ARRAY_LENGTH)
        return length if kind == _STRING else 0

    def _tensor_offsets(self, count: int) -> dict[str, int]:
        """Returns each tensor's offset from the start of the data."""
        offsets = {}
        for _ in range(count):
            name = self._string()
            dimensions = self._scalar("I")
            shape = struct.unpack_from(f"<{min(dimensions, _MAX_DIMENSIONS)}Q", self._data, self._offset)
            self._parameter_count += math.prod(shape)
            if dimensions == 2 and name.endswith("token_embd.weight"):
                self._embedding_rows[name] = shape[1]
            self._offset += 8 * dimensions + 4  # past the shape and the type
            offsets[name] = self._scalar("Q")
        return offsets

    def _tensor_bytes(self, offsets: dict[str, int]) -> dict[str, int]:
        """Returns each tensor's size, as the distance to the next. That includes padding, but needs no type table."""
        data_bytes = self._file_bytes - self._offset
        if max(offsets.values(), default=-1) >= data_bytes:  # llama.cpp notices a cut inside the last tensor.
            raise EOFError
        next_offset = dict(itertools.pairwise(sorted({*offsets.values(), data_bytes})))
        return {name: next_offset[offset] - offset for name, offset in offsets.items()}

    def _digest_since(self, start: int) -> int:
        if self._offset > len(self._data):
            raise EOFError
        if self._offset - start > _MAX_TEXT_BYTES:
            raise ValueError(f"its header is damaged, with tokens of more than {_MAX_TEXT_BYTES:,} bytes")
        return zlib.crc32(self._data[start : self._offset])

    def _has_string_since(self, start: int, text: str) -> bool:
        """Searches for the text with its length in front, which is far quicker than reading every string."""
        data = text.encode()
        return self._data.find(_LENGTH.pack(len(data)) + data, start, self._offset) >= 0

    def _special_tokens(self, metadata: dict[str, Any], tokens_at: int) -> dict[str, str]:
        texts = {}
        for name in ("bos", "eos"):
            vocabulary_size = self._seek_strings(tokens_at)
            token_id = metadata.get(f"tokenizer.ggml.{name}_token_id")
            if isinstance(token_id, int) and 0 <= token_id < vocabulary_size:
                self._skip_strings(token_id)
                texts[f"{name}_token"] = self._string()
        return texts

    def _scalar(self, format: str) -> Any:
        (value,) = struct.unpack_from(f"<{format}", self._data, self._offset)
        self._offset += struct.calcsize(format)
        return value

    def _count(self, limit: int) -> int:
        count = int(self._scalar("Q"))
        if count > limit:
            raise ValueError(
                f"its header is damaged, claiming {count:,} entries where there is room for {limit:,} at most"
            )
        return count

    def _string(self) -> str:
        length = self._count(self._text_bytes_left)
        self._text_bytes_left -= length
        start = self._offset
        self._offset += length
        if self._offset > len(self._data):
            raise EOFError
        return self._data[start : self._offset].decode(errors="replace")

    def _skip_array(self) -> int:
        """Moves past an array, and returns its length."""
        kind = self._scalar("I")
        if kind == _STRING:
            length = self._count(self._strings_left)
            self._strings_left -= length
            self._skip_strings(length)
        else:
            length = self._count(_MAX_ARRAY_LENGTH)
            self._offset += length * struct.calcsize(_scalar_format(kind))
        return length

    def _skip_strings(self, count: int) -> None:
        # The loop uses only locals, since a vocabulary has hundreds of thousands of strings.
        offset = self._offset
        data = self._data
        length_bytes = _LENGTH.size
        unpack_length = _LENGTH.unpack_from
        for _ in range(count):
            offset += length_bytes + unpack_length(data, offset)[0]
        self._offset = offset


def _version_problem(version: int) -> str:
    """Says why llama.cpp doesn't read a file of that GGUF version, and what to do."""
    if version == 0:
        return "has no GGUF version, so it is damaged. Fetch it again."
    if version == 1:
        return "has GGUF version 1, which llama.cpp no longer reads. Take a newer GGUF of the model."
    if version & 0xFFFF == 0:  # a small number with its bytes reversed
        return "is a big-endian GGUF, as made for IBM Z. Take a little-endian GGUF of the model."
    return f"has GGUF version {version}, which is newer than llmrun's llama.cpp. Update llmrun, or take another GGUF."


def _scalar_format(kind: int) -> str:
    if kind not in _SCALAR_FORMATS:
        raise ValueError(f"its header is damaged, holding a value of unknown type {kind}")
    return _SCALAR_FORMATS[kind]

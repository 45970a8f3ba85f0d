"""Wraps a model's tokenizer, and keeps very long or hostile texts from making it slow."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmrun.errors import ArgumentError
from llmrun.native.library import llama

# llama.cpp's time grows with the square of the markers in one text, so a text with many is tokenised in parts.
_MOST_MARKERS = 2**10
_PART_CHARACTERS = 2**13
_MARKER = re.compile(r"<[^<>\n]{1,60}>|\[[^\[\]\n]{1,60}\]")

_LONG_TEXT_CHARACTERS = 2**18  # these take a good part of a second
_SLICE_CHARACTERS = 2**16
_CUT_TOKENS = 16  # at most so many tokens come of cutting a word or a marker in two

# These are bits of llama_token_attr.
_CONTROL = 1 << 3
_USER_DEFINED = 1 << 4
_STRIPS_LEFT = 1 << 7


class FimTokens(NamedTuple):
    """The ids of a model's tokens for fill-in-the-middle, with None for each that it lacks."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None  # before a repository's name
    separator: int | None  # before each file's name


class Vocabulary:
    """The engine's real `Tokenizer`. Any thread may use it, for as long as its model is loaded."""

    def __init__(self, model: int) -> None:
        self._vocab = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self._vocab)
        # A GGUF may have no tokenizer. llama.cpp then aborts on any call that takes or returns text.
        self._has_text: bool = llama.llama_vocab_type(self._vocab) != llama.LLAMA_VOCAB_TYPE_NONE
        self.end_tokens = frozenset(t for t in range(self.size) if llama.llama_vocab_is_eog(self._vocab, t))
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        self.suppressed_tokens = frozenset(t for t in suppressed[: count.value] if 0 <= t < self.size)
        bos = llama.llama_vocab_bos(self._vocab)
        # This is what the model wants before a prompt, which may be nothing.
        self.bos: list[int] = [bos] if bos >= 0 and llama.llama_vocab_get_add_bos(self._vocab) else []
        self._pieces: dict[int, tuple[bytes, bool]] = {}

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns the text's tokens. `add_special` frames them, and `parse_special` reads control tokens as such."""
        parts = self.quick_parts(text, parse_special)
        if len(parts) == 1:
            return self._tokenize(text, add_special, parse_special)
        before, after = self.frame() if add_special else ([], [])
        runs = (self._tokenize(each, False, parse_special) for each in parts)
        return [*before, *itertools.chain.from_iterable(runs), *after]

    def quick_parts(self, text: str, parse_special: bool = True) -> list[str]:
        """Returns the text in parts that llama.cpp tokenises quickly, and to the same tokens. Usually there is one."""
        has_few_markers = text.count("<") + text.count("[") <= _MOST_MARKERS
        return [text] if has_few_markers else list(self._parts(text, parse_special))

    def _parts(self, text: str, parse_special: bool) -> Iterator[str]:
        """Cuts the text just before special tokens, where llama.cpp cuts too, so that the tokens stay the same."""

        @functools.cache
        def is_special(marker: str) -> bool:
            tokens = self._tokenize(marker, False, parse_special)
            if len(tokens) != 1 or self.piece(tokens[0])[0] != marker.encode():  # it may be the unknown token
                return False
            attributes = llama.llama_vocab_get_attr(self._vocab, tokens[0])
            return bool(attributes & (_CONTROL | _USER_DEFINED)) and not attributes & _STRIPS_LEFT

        def next_cut(earliest: int) -> int | None:
            for marker in _MARKER.finditer(text, earliest):
                if is_special(marker[0]):
                    return marker.start()
            return None

        start = 0
        while cut := next_cut(start + _PART_CHARACTERS):
            yield text[start:cut]
            start = cut
        yield text[start:]

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        if not self._has_text:
            raise ArgumentError("This model's file has no tokenizer, so it can't read or write text. Send token ids.")
        data = text.encode()
        room = len(data) // 2 + 16
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = llama.llama_tokenize(self._vocab, data, len(data), tokens, room, add_special, parse_special)
            if count >= 0:
                return tokens[:count]
            room = -count  # llama.cpp gives the size that it needs as a negative number

    def enough_of(self, text: str, tokens: int) -> str:
        """Returns the text, or for a very long one a start of it that already has more than that many tokens."""
        if len(text) <= _LONG_TEXT_CHARACTERS:
            return text
        count = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            count += len(self.tokenize(text[end - _SLICE_CHARACTERS : end])) - _CUT_TOKENS
            if count > tokens:
                return text[:end]
        return text

    def prompt(self, text: str) -> list[int]:
        """Tokenises a prompt, with exactly one BOS where the model wants one, whether or not the template wrote it."""
        tokens = self.tokenize(text)
        return tokens if tokens[:1] == self.bos else self.bos + tokens

    def frame(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the model wants before and after a text."""
        framed = self.tokenize("a", add_special=True)
        bare = self.tokenize("a")
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    @functools.cached_property
    def fim(self) -> FimTokens:
        """Returns the FIM tokens that llama.cpp has found, in the metadata or by their texts."""
        tokens = (
            llama.llama_vocab_fim_pre(self._vocab),
            llama.llama_vocab_fim_suf(self._vocab),
            llama.llama_vocab_fim_mid(self._vocab),
            llama.llama_vocab_fim_rep(self._vocab),
            llama.llama_vocab_fim_sep(self._vocab),
        )
        return FimTokens(*(token if token >= 0 else None for token in tokens))

    @property
    def between_texts(self) -> list[int]:
        """Returns the special tokens that a reranker wants between the query and a text."""
        eos: int = llama.llama_vocab_eos(self._vocab)
        separator: int = llama.llama_vocab_sep(self._vocab)
        tokens = []
        if llama.llama_vocab_get_add_eos(self._vocab):
            tokens.append(eos if eos >= 0 else separator)
        if llama.llama_vocab_get_add_sep(self._vocab):
            tokens.append(separator)
        return [token for token in tokens if token >= 0]  # -1 stands for a token that the model lacks

    def detokenize(self, tokens: Sequence[int]) -> str:
        # llama_detokenize would also "clean up" spaces before punctuation, and so not invert tokenize.
        text = b"".join(self.piece(token)[0] for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def piece(self, token: int) -> tuple[bytes, bool]:
        """Returns a token's bytes, and whether it is a control token."""
        if token not in self._pieces:
            self.check([token])
            self._pieces[token] = self._read_piece(token) if self._has_text else (b"", False)
        return self._pieces[token]

    def check(self, tokens: Sequence[int]) -> None:
        """Refuses an id out of range, which would make llama.cpp throw through the C interface."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise ArgumentError(f"This model has no token {token}. Its ids run from 0 to {self.size - 1}.")

    @functools.cached_property
    def _adds_space(self) -> bool:
        """Tells whether tokenising puts a space in front of a text, as SentencePiece does."""
        return b"".join(self.piece(token)[0] for token in self.tokenize("a")) == b" a"

    def _read_piece(self, token: int) -> tuple[bytes, bool]:
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            size = llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
            if size >= 0:
                return buffer.raw[:size], bool(llama.llama_vocab_is_control(self._vocab, token))
            room = -size

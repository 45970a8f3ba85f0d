"""A model's tokenizer. Safe to use from any thread."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from llmrun.errors import ArgumentError
from llmrun.native.library import llama

_LONG_TEXT = 2**18  # characters, which take a good part of a second
_PART, _MOST_MARKERS = 2**13, 2**10  # llama.cpp's time grows with the square of the markers in one text
_MARKER = re.compile(r"<[^<>\n]{1,60}>|\[[^\[\]\n]{1,60}\]")
_CONTROL, _USER_DEFINED, _STRIPS_LEFT = 1 << 3, 1 << 4, 1 << 7
_SLICE, _CUT_TOKENS = 2**16, 16  # at most so many tokens come of cutting a word or a marker in two


class Vocabulary:
    def __init__(self, model: int) -> None:
        self._vocab = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self._vocab)
        self.end_tokens = frozenset(t for t in range(self.size) if llama.llama_vocab_is_eog(self._vocab, t))
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        self.suppressed_tokens = frozenset(t for t in suppressed[: count.value] if 0 <= t < self.size)
        bos = llama.llama_vocab_bos(self._vocab)
        self._bos: int | None = bos if bos >= 0 and llama.llama_vocab_get_add_bos(self._vocab) else None
        self._pieces: dict[int, tuple[bytes, bool]] = {}

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        if text.count("<") + text.count("[") <= _MOST_MARKERS:
            return self._tokenize(text, add_special, parse_special)
        before, after = self.frame() if add_special else ([], [])
        parts = (self._tokenize(each, False, parse_special) for each in self._parts(text, parse_special))
        return [*before, *itertools.chain.from_iterable(parts), *after]

    def _parts(self, text: str, parse_special: bool) -> Iterator[str]:
        """Cut just before special tokens, where llama.cpp cuts too."""

        @functools.cache
        def is_special(marker: str) -> bool:
            token, *more = self._tokenize(marker, False, parse_special) or [0, 0]
            if self.piece(token)[0] != marker.encode():  # such as the unknown token
                return False
            attributes = llama.llama_vocab_get_attr(self._vocab, token)
            return not more and bool(attributes & (_CONTROL | _USER_DEFINED)) and not attributes & _STRIPS_LEFT

        start = 0
        while cut := next((each for each in _MARKER.finditer(text, start + _PART) if is_special(each[0])), None):
            yield text[start : (start := cut.start())]
        yield text[start:]

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        room = len(data) // 2 + 16
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = llama.llama_tokenize(self._vocab, data, len(data), tokens, room, add_special, parse_special)
            if count >= 0:
                return tokens[:count]
            room = -count

    def enough_of(self, text: str, tokens: int) -> str:
        """The text; or, of a long one, a start that already has more than that many tokens."""
        count = 0
        for end in range(_SLICE, len(text) if len(text) > _LONG_TEXT else 0, _SLICE):
            if (count := count + len(self.tokenize(text[end - _SLICE : end])) - _CUT_TOKENS) > tokens:
                return text[:end]
        return text

    def prompt(self, text: str) -> list[int]:
        """With exactly one BOS where the model wants one, whether or not the template wrote it."""
        tokens = self.tokenize(text)
        return tokens if self._bos is None or tokens[:1] == [self._bos] else [self._bos, *tokens]

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model wants before and after a text."""
        framed, bare = (self.tokenize("a", add_special=each) for each in (True, False))
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    @property
    def between_texts(self) -> list[int]:
        eos, sep = llama.llama_vocab_eos(self._vocab), llama.llama_vocab_sep(self._vocab)
        ends: list[int] = [eos if eos >= 0 else sep] * llama.llama_vocab_get_add_eos(self._vocab)
        return [each for each in (*ends, *[sep] * llama.llama_vocab_get_add_sep(self._vocab)) if each >= 0]

    def detokenize(self, tokens: Sequence[int]) -> str:
        # llama_detokenize would also "clean up" spaces before punctuation, and so not invert tokenize.
        text = b"".join(self.piece(token)[0] for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def piece(self, token: int) -> tuple[bytes, bool]:
        """A token's bytes, and whether it is a control token."""
        if token not in self._pieces:
            self.check([token])
            self._pieces[token] = self._read_piece(token)
        return self._pieces[token]

    def check(self, tokens: Sequence[int]) -> None:
        """An id out of range makes llama.cpp throw through the C interface."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise ArgumentError(f"This model has no token {token}. Its ids run from 0 to {self.size - 1}.")

    @functools.cached_property
    def _adds_space(self) -> bool:
        return b"".join(self.piece(token)[0] for token in self.tokenize("a")) == b" a"

    def _read_piece(self, token: int) -> tuple[bytes, bool]:
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            size = llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
            if size >= 0:
                return buffer.raw[:size], bool(llama.llama_vocab_is_control(self._vocab, token))
            room = -size

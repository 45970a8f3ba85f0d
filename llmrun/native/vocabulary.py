"""A model's tokenizer. Safe to use from any thread."""

import ctypes
import functools
from collections.abc import Sequence

from llmrun.errors import ArgumentError
from llmrun.native.library import llama

LONG_TEXT = 2**18  # characters, which take a good part of a second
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
        for end in range(_SLICE, len(text) if len(text) > LONG_TEXT else 0, _SLICE):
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

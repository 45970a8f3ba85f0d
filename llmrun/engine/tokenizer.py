"""What the engine needs of a tokenizer. `native.vocabulary.Vocabulary` is the real one."""

from typing import Protocol


class Tokenizer(Protocol):
    size: int
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int]

    def piece(self, token: int) -> tuple[bytes, bool]: ...
    def tokenize(self, text: str, *, parse_special: bool = True) -> list[int]: ...
    def __hash__(self) -> int: ...

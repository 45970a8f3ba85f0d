"""Says what requests and sampler stages may ask of a tokenizer, so that they can be tested without a model.

`native/vocabulary.py` implements it.
"""

from typing import Protocol


class Tokenizer(Protocol):
    """A vocabulary that any thread may use. `native.vocabulary.Vocabulary` is the real one."""

    size: int
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int]  # those that the model's file says must never be drawn

    def piece(self, token: int) -> tuple[bytes, bool]:
        """Returns a token's bytes, and whether it is a control token."""

    def tokenize(self, text: str, *, parse_special: bool = True) -> list[int]:
        """Returns the text's tokens, with none added before or after."""

    def __hash__(self) -> int:
        """Lets what is worked out from a vocabulary be cached by it."""

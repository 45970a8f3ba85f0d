"""Tells from a GGUF's header whether llama.cpp will find the three tokens for fill-in-the-middle (FIM).

llama.cpp takes each from the metadata, or else knows it by its text. The engine asks llama.cpp itself.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class _Sources(NamedTuple):
    """Lists the places where llama.cpp looks for one of the tokens."""

    keys: tuple[str, ...]  # each stands in tokenizer.ggml.KEY_token_id
    texts: tuple[str, ...]


def _sources(word: str, short: str, deepseek_word: str) -> _Sources:
    spellings = ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>", "<|plamo:fim_{}|>")
    texts = [spelling.format(word) for spelling in spellings]
    texts += [f"<{short.upper()}>", f"▁<{short.upper()}>", f"<｜fim▁{deepseek_word}｜>"]  # noqa: RUF001
    return _Sources((f"fim_{short}", word), tuple(texts))


_TOKENS = (_sources("prefix", "pre", "begin"), _sources("suffix", "suf", "hole"), _sources("middle", "mid", "end"))
FIM_TEXTS = tuple(text for token in _TOKENS for text in token.texts)


def has_fim_tokens(metadata: Mapping[str, object], texts: Collection[str], vocabulary_size: int) -> bool:
    """Says whether a model has all three. `texts` are those of FIM_TEXTS that are in its vocabulary."""

    def is_found(token: _Sources) -> bool:
        ids = (metadata.get(f"tokenizer.ggml.{key}_token_id") for key in token.keys)
        is_named = any(isinstance(id, int) and 0 <= id < vocabulary_size for id in ids)
        return is_named or any(text in texts for text in token.texts)

    return all(map(is_found, _TOKENS))

"""This module finds which of llama.cpp's tokenizers a tokenizer.json is.

llama.cpp has its pre-tokenizers built in. A tokenizer is converted only if one of them is exactly its own: a near
match would run, and quietly give the model tokens that it wasn't trained on.
"""

from typing import Any, NamedTuple

from llmrun.store.convert.hf_config import unsupported

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerKind(NamedTuple):
    """The GGUF metadata that selects one of llama.cpp's tokenizers."""

    model: str  # "gpt2" is BPE, and "llama" is SentencePiece
    pre_tokenizer: str
    space_prefix: str | None = None  # when a space is put before the text: "always", or only for its "first" part


# A key is the steps of the normaliser and the pre-tokenizer, as `_describe` names them, and then the model's flags.
_KINDS: dict[tuple[str, ...], TokenizerKind] = {
    ("bytes by words",): TokenizerKind("gpt2", "gpt-2"),
    ("single digits", "bytes by words"): TokenizerKind("gpt2", "smollm"),
    (f"split {LLAMA3_PATTERN}", "bytes", "ignore_merges"): TokenizerKind("gpt2", "llama-bpe"),
    (f"split {TEKKEN_PATTERN}", "bytes", "ignore_merges"): TokenizerKind("gpt2", "tekken"),
    ("prepend", "mark spaces", "byte_fallback"): TokenizerKind("llama", "default", space_prefix="always"),
    ("metaspace first", "byte_fallback"): TokenizerKind("gpt2", "gemma4", space_prefix="first"),
}


def tokenizer_kind(tokenizer: dict[str, Any], name: str) -> TokenizerKind:
    """Returns the kind of a tokenizer.json. Raises ModelError if llama.cpp has no exact match for it."""
    model = tokenizer.get("model", {})
    steps = steps_of(tokenizer.get("normalizer")) + steps_of(tokenizer.get("pre_tokenizer"))
    flags = [flag for flag in ("ignore_merges", "byte_fallback") if model.get(flag)]
    key = (*map(_describe, steps), *flags)
    if model.get("type", "BPE") != "BPE" or key not in _KINDS:
        raise unsupported(name, "llmrun knows no splitter in llama.cpp that equals its tokenizer's")
    return _KINDS[key]


def steps_of(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the steps of a normaliser, pre-tokenizer or post-processor, with nested sequences flattened."""
    if not step:
        return []
    if step.get("type") != "Sequence":
        return [step]
    parts = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [each for part in parts for each in steps_of(part)]


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes by words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return f"split {pattern}"
        case {"type": "Prepend", "prepend": "▁"}:
            return "prepend"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "mark spaces"
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}:
            return f"metaspace {scheme}"
    return "other"

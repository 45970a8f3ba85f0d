"""Finds llama.cpp's name for a tokenizer.json.

llama.cpp has its text splitters built in. A tokenizer is converted only if one of them is exactly its own: a near
match would run, and quietly give the model tokens that it wasn't trained on.
"""

from typing import Any

from llmrun.store.convert.hf_config import unsupported

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# By the steps of the normaliser and pre-tokenizer, and the model's flags: llama.cpp's model and splitter, and
# when a space is put before the text.
_KINDS: dict[tuple[str, ...], tuple[str, str, str | None]] = {
    ("bytes by words",): ("gpt2", "gpt-2", None),
    ("single digits", "bytes by words"): ("gpt2", "smollm", None),
    (f"split {_LLAMA3}", "bytes", "ignore_merges"): ("gpt2", "llama-bpe", None),
    (f"split {_TEKKEN}", "bytes", "ignore_merges"): ("gpt2", "tekken", None),
    ("prepend", "mark spaces", "byte_fallback"): ("llama", "default", "always"),
    ("metaspace first", "byte_fallback"): ("gpt2", "gemma4", "first"),
}


def tokenizer_kind(tokenizer: dict[str, Any], name: str) -> tuple[str, str, str | None]:
    model = tokenizer.get("model", {})
    steps = (
        *(_describe(step) for part in ("normalizer", "pre_tokenizer") for step in steps_of(tokenizer.get(part))),
        *(flag for flag in ("ignore_merges", "byte_fallback") if model.get(flag)),
    )
    if model.get("type", "BPE") != "BPE" or steps not in _KINDS:
        raise unsupported(name, "llmrun knows no splitter in llama.cpp that equals its tokenizer's")
    return _KINDS[steps]


def steps_of(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step or step.get("type") != "Sequence":
        return [step] if step else []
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

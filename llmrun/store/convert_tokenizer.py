"""Writes a tokenizer.json as GGUF metadata.

llama.cpp has its text splitters built in and picks one by name. A tokenizer is converted only if one of them is
exactly its own: a near match would run, and quietly give the model tokens that it wasn't trained on.
"""

import re
from pathlib import Path
from typing import Any

import gguf

from llmrun.store.llama_config import read_object, unsupported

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


def write_tokenizer(writer: Any, folder: Path, config: dict[str, Any], name: str) -> None:
    tokenizer = read_object(folder / "tokenizer.json")
    settings = read_object(folder / "tokenizer_config.json", required=False)
    model = tokenizer["model"]
    steps = (
        *(_describe(step) for part in ("normalizer", "pre_tokenizer") for step in _flatten(tokenizer.get(part))),
        *(flag for flag in ("ignore_merges", "byte_fallback") if model.get(flag)),
    )
    if model.get("type", "BPE") != "BPE" or steps not in _KINDS:
        raise unsupported(name, "llmrun knows no splitter in llama.cpp that equals its tokenizer's")
    kind, splitter, space = _KINDS[steps]

    tokens, types = _vocabulary(tokenizer, config["vocab_size"], name)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_add_space_prefix(space == "always")
    if space == "first":
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", space)
    if kind == "llama":  # which merges the pair that makes the token with the highest score
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges])

    _write_special_tokens(writer, tokenizer, settings, config, {token: id for id, token in enumerate(tokens)})
    if template := _chat_template(folder, settings):
        writer.add_chat_template(template)


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    parts = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [each for part in parts for each in _flatten(part)]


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


def _vocabulary(tokenizer: dict[str, Any], size: int, name: str) -> tuple[list[str], list[int]]:
    byte_fallback = tokenizer["model"].get("byte_fallback")
    entries = {
        id: (token, gguf.TokenType.BYTE if byte_fallback and re.fullmatch(r"<0x..>", token) else gguf.TokenType.NORMAL)
        for token, id in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", ()):
        if any(added.get(flag) for flag in ("lstrip", "rstrip", "single_word")):
            raise unsupported(name, f"its token {added['content']!r} depends on the spaces around it")
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if max(entries) >= size:
        raise unsupported(name, f"its tokenizer has token {max(entries)}, but its weights only {size} tokens")
    # The embeddings are often padded beyond the last token.
    padded = [entries.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(size)]
    return [token for token, _ in padded], [kind for _, kind in padded]


def _write_special_tokens(
    writer: Any, tokenizer: dict[str, Any], settings: dict[str, Any], config: dict[str, Any], ids: dict[str, int]
) -> None:
    special = {}
    for role in ("bos", "eos", "unk", "pad"):
        named = settings.get(f"{role}_token")
        id = ids.get(named["content"] if isinstance(named, dict) else named or "", config.get(f"{role}_token_id"))
        id = id[0] if isinstance(id, list) and id else id
        if isinstance(id, int) and 0 <= id < config["vocab_size"]:
            special[role] = id
            getattr(writer, f"add_{role}_token_id")(id)
    # A chat model may end its turn with another token than its tokenizer's EOS. GGUF has room for two more.
    ends = config.get("eos_token_id")
    others = [id for id in (ends if isinstance(ends, list) else [ends]) if id is not None and id != special.get("eos")]
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), reversed(others), strict=False):
        add(id)

    templates = [step["single"] for step in _flatten(tokenizer.get("post_processor")) if "single" in step]
    writer.add_add_bos_token(any("SpecialToken" in template[0] for template in templates))
    writer.add_add_eos_token(any("SpecialToken" in template[-1] for template in templates))


def _chat_template(folder: Path, settings: dict[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")

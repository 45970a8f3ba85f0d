"""Writes a tokenizer.json as GGUF metadata."""

import re
from pathlib import Path
from typing import Any

import gguf

from llmrun.store.convert.hf_config import read_object, unsupported
from llmrun.store.convert.tokenizer_kind import steps_of, tokenizer_kind


def write_tokenizer(writer: Any, folder: Path, config: dict[str, Any], name: str) -> None:
    tokenizer = read_object(folder / "tokenizer.json")
    settings = read_object(folder / "tokenizer_config.json", required=False)
    model = tokenizer["model"]
    kind, splitter, space = tokenizer_kind(tokenizer, name)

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

    templates = [step["single"] for step in steps_of(tokenizer.get("post_processor")) if "single" in step]
    writer.add_add_bos_token(any("SpecialToken" in template[0] for template in templates))
    writer.add_add_eos_token(any("SpecialToken" in template[-1] for template in templates))


def _chat_template(folder: Path, settings: dict[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")

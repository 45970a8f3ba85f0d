"""This module writes a Llama's tokenizer.json, special tokens and chat template as GGUF metadata."""

import re
from pathlib import Path
from typing import Any

import gguf

from llmrun.store.convert.hf_config import read_object, unsupported
from llmrun.store.convert.tokenizer_kind import steps_of, tokenizer_kind


def write_tokenizer(writer: Any, folder: Path, config: dict[str, Any], name: str) -> None:
    """Adds the tokenizer to the GGUF writer. Raises ModelError if llama.cpp would not tokenize exactly as it does."""
    tokenizer = read_object(folder / "tokenizer.json")
    settings = read_object(folder / "tokenizer_config.json", required=False)
    model = tokenizer["model"]
    kind = tokenizer_kind(tokenizer, name)

    tokens, types = _vocabulary(tokenizer, config["vocab_size"], name)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_tokenizer_model(kind.model)
    writer.add_tokenizer_pre(kind.pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_add_space_prefix(kind.space_prefix == "always")
    if kind.space_prefix == "first":
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", kind.space_prefix)
    if kind.model == "llama":
        writer.add_token_scores(_scores(tokens, merges))
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges])

    ids = {token: token_id for token_id, token in enumerate(tokens)}
    _write_special_tokens(writer, settings, config, ids)
    # The post-processor's template for a single text says whether special tokens go before and after it.
    templates = [step["single"] for step in steps_of(tokenizer.get("post_processor")) if "single" in step]
    writer.add_add_bos_token(any("SpecialToken" in template[0] for template in templates))
    writer.add_add_eos_token(any("SpecialToken" in template[-1] for template in templates))
    if chat_template := _chat_template(folder, settings):
        writer.add_chat_template(chat_template)


def _vocabulary(tokenizer: dict[str, Any], size: int, name: str) -> tuple[list[str], list[int]]:
    """Returns the text and the GGUF type of each of `size` tokens."""
    has_byte_fallback = tokenizer["model"].get("byte_fallback")
    entries = {}
    for token, token_id in tokenizer["model"]["vocab"].items():
        is_byte = has_byte_fallback and re.fullmatch(r"<0x..>", token)
        entries[token_id] = (token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
    for added in tokenizer.get("added_tokens", ()):
        if any(added.get(flag) for flag in ("lstrip", "rstrip", "single_word")):
            raise unsupported(name, f"its token {added['content']!r} depends on the spaces around it")
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if max(entries) >= size:
        raise unsupported(name, f"its tokenizer has token {max(entries)}, but its weights only {size} tokens")
    # The embeddings are often padded beyond the last token.
    padded = [entries.get(token_id, (f"[PAD{token_id}]", gguf.TokenType.UNUSED)) for token_id in range(size)]
    return [token for token, _ in padded], [kind for _, kind in padded]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Returns scores that follow the order of the merges.

    llama.cpp's SentencePiece has no list of merges. It merges the pair that makes the token with the highest score.
    """
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _write_special_tokens(writer: Any, settings: dict[str, Any], config: dict[str, Any], ids: dict[str, int]) -> None:
    special_ids = {}
    for role in ("bos", "eos", "unk", "pad"):
        token_id = _special_token_id(role, settings, config, ids)
        if token_id is not None:
            special_ids[role] = token_id
            getattr(writer, f"add_{role}_token_id")(token_id)
    # A chat model may end its reply with another token than its tokenizer's EOS. GGUF has room for two more.
    end_ids = config.get("eos_token_id")
    if not isinstance(end_ids, list):
        end_ids = [end_ids]
    other_ids = [each for each in end_ids if each is not None and each != special_ids.get("eos")]
    if other_ids:
        writer.add_eot_token_id(other_ids[-1])
    if len(other_ids) > 1:
        writer.add_eom_token_id(other_ids[-2])


def _special_token_id(role: str, settings: dict[str, Any], config: dict[str, Any], ids: dict[str, int]) -> int | None:
    """Returns the id of the token that tokenizer_config.json names for the role, or else the id in config.json."""
    named = settings.get(f"{role}_token") or ""
    text = named["content"] if isinstance(named, dict) else named
    token_id = ids.get(text, config.get(f"{role}_token_id"))
    if isinstance(token_id, list) and token_id:
        token_id = token_id[0]
    if isinstance(token_id, int) and 0 <= token_id < config["vocab_size"]:
        return token_id
    return None


def _chat_template(folder: Path, settings: dict[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")

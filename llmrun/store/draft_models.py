"""This module finds a model on disk that could draft for a larger one. It downloads nothing."""

import math
from collections.abc import Iterable
from pathlib import Path

from llmrun.store.gguf_header import Header, read_tokens
from llmrun.store.gguf_kinds import peek_header, why_no_model
from llmrun.store.library import Library
from llmrun.store.ollama_layouts import ollama_layout

# A family's sizes pad their vocabularies differently, and may rename a few special tokens.
_ODD_TOKENS_SHARE = 0.002
# Both are of the target's bytes. A larger model guesses better, and a smaller one more quickly.
_MOST_SHARE = 1 / 6
_BEST_SHARE = 1 / 20
_LEAST_TARGET_BYTES = 2**29  # a step of a smaller model is too short for any other to draft in


def find_draft_model(target: Header, folders: Iterable[Path]) -> Header | None:
    """Returns a much smaller model with the target's vocabulary, of those that `llmrun ls` shows with these folders."""
    target_bytes = sum(target.tensor_bytes.values())
    if target_bytes < _LEAST_TARGET_BYTES:
        return None
    listed = Library(models_dir=[folder for folder in folders if folder.is_dir()]).on_disk()
    small = [each for each in listed if 0 < each.size_bytes <= _MOST_SHARE * target_bytes]
    for model in sorted(small, key=lambda each: abs(math.log(each.size_bytes / target_bytes / _BEST_SHARE))):
        header = peek_header(model.path)
        if header and _writes_text(header) and not vocabulary_mismatch(header, target):
            return header
    return None


def vocabulary_mismatch(draft: Header, target: Header) -> str | None:
    """Says how two vocabularies differ, unless they are so alike that one model can draft for the other."""
    if draft.vocabulary_digest == target.vocabulary_digest:
        return None
    ours = read_tokens(draft)
    theirs = read_tokens(target)
    odd = abs(len(ours) - len(theirs)) + sum(a != b for a, b in zip(ours, theirs, strict=False))
    if odd <= _ODD_TOKENS_SHARE * len(theirs):
        return None
    return f"their vocabularies, of {len(ours)} and {len(theirs)} tokens, differ in {odd}"


def _writes_text(header: Header) -> bool:
    layout = ollama_layout(header)
    return not (header.pooling or why_no_model(header) or (layout and not layout.loads))

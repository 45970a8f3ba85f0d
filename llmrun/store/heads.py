"""This module finds a model's draft head: inside its file, beside it on disk, or among its repository's files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from llmrun.config.heads import Head, HeadKind
from llmrun.errors import ModelError
from llmrun.store.gguf_header import Header, shard_names
from llmrun.store.gguf_kinds import head_kind, peek_header
from llmrun.store.model_files import files_near, model_name_of, whole_models
from llmrun.store.quants import named_quant, quant_rank

_MOST_TOKENS = 16  # in a draft that is made token by token
_DFLASH_BLOCK_TOKENS = 16  # unless the header has another number
# The words in the paths of heads that llmrun runs, with the best kind first.
_WORDS = (r"mtp|nextn|assistant", r"eagle3?", r"dflash(?!\d)")
_DFLASH_VARIANTS = {"markov_w1.weight": "DSpark", "selector_hidden.weight": "DFlash 2"}  # by a tensor of their own


def head_of(header: Header, target: Header) -> Head:
    """Describes the head in a file of its own. Raises ModelError if it can't draft for the target."""
    kind = head_kind(header)
    assert kind
    architecture = str(header.metadata.get("general.architecture"))
    if reason := _why_unsuitable(header, kind, target):
        raise ModelError(f"{header.path.name} can't draft for {target.path.name}: {reason}, or leave out -md.")
    head = Head(kind, architecture, header.path, _MOST_TOKENS, header.tensor_bytes.get("token_embd.weight", 0))
    if kind is not HeadKind.DFLASH:
        return head
    block_tokens = int(header.of_architecture("block_size") or _DFLASH_BLOCK_TOKENS)
    return replace(head, most_tokens=block_tokens - 1, is_causal=bool(header.of_architecture("attention.causal")))


def find_head(target: Header) -> Head | None:
    """Returns the head inside the model's file, or else the best one beside it that suits the model."""
    if has_own_head(target):
        return Head(HeadKind.MTP, str(target.metadata.get("general.architecture")), None, _MOST_TOKENS)
    paths = files_near(target.path)
    for name in _ranked(paths, target.path.name):
        header = peek_header(paths[name])
        if header and is_head_for(header, target):
            return head_of(header, target)
    return None


def is_head_for(header: Header, target: Header) -> bool:
    """True for the file of a head that llmrun runs and that has the target's shape."""
    kind = head_kind(header)
    return bool(kind and not _why_unsuitable(header, kind, target))


def has_own_head(header: Header) -> bool:
    """True for a model whose file has an MTP block after its own."""
    return bool(header.of_architecture("nextn_predict_layers")) and any(".nextn." in x for x in header.tensor_names)


def head_in_repository(sizes: Mapping[str, int], model: str) -> list[str]:
    """Returns the files of the head that goes with one of a repository's models, by names and sizes alone."""
    models = {shard for each in whole_models(sizes) for shard in each.shards}
    whole = (name for name in sizes if name not in models and all(shard in sizes for shard in shard_names(name)))
    return next((shard_names(name) for name in _ranked(whole, model)), [])


def _ranked(names: Iterable[str], model: str) -> list[str]:
    """Returns the names that may be a head's: by kind, then those named after the model, then by their quants."""
    ranks = {}
    for name in names:
        kinds = [index for index, word in enumerate(_WORDS) if re.search(word, name, re.IGNORECASE)]
        is_first_file = name.lower().endswith(".gguf") and name == shard_names(name)[0]
        if kinds and is_first_file and "mmproj" not in name.lower():
            is_namesake = model_name_of(name) == model_name_of(model)
            quant = named_quant(name)
            ranks[name] = (kinds[-1], not is_namesake, quant != named_quant(model), quant_rank(quant, 0), name)
    return sorted(ranks, key=ranks.__getitem__)


def _why_unsuitable(header: Header, kind: HeadKind, target: Header) -> str | None:
    """Returns what is wrong and what to take, or None."""
    variants = [name for tensor, name in _DFLASH_VARIANTS.items() if tensor in header.tensor_bytes]
    if any("lilicorr" in key for key in header.metadata):
        variants.append("LiliCorr")
    if variants:
        return f"llmrun doesn't run {variants[0]} heads. Take an MTP, EAGLE-3 or DFlash head"
    if kind is HeadKind.DFLASH and "tokenizer.ggml.mask_token_id" not in header.metadata:
        return "it names no mask token. Take another GGUF of the head"

    width_keys = {HeadKind.ASSISTANT: "embedding_length_out", HeadKind.EAGLE3: "target_hidden_size"}
    architectures = {HeadKind.MTP: header.metadata.get("general.architecture"), HeadKind.ASSISTANT: "gemma4"}
    architecture = target.metadata.get("general.architecture")
    width = header.of_architecture(width_keys.get(kind, "embedding_length"))
    ours = (architectures.get(kind, architecture), width, header.vocabulary_size)
    theirs = (architecture, target.of_architecture("embedding_length"), target.vocabulary_size)
    if ours != theirs:
        shape = "a {} of width {} with {} tokens"
        return f"it is a head for {shape.format(*ours)}, not {shape.format(*theirs)}. Take one made for this model"
    return None

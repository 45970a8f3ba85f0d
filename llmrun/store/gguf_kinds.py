"""This module tells a model from the other things that come as GGUF files, by the header."""

import functools
from collections.abc import Iterable
from pathlib import Path

from llmrun.config.heads import HeadKind
from llmrun.errors import ModelError
from llmrun.store.gguf_header import Header, read_header
from llmrun.store.model_files import may_be_companion
from llmrun.store.projector_headers import is_projector

# These architectures read another model's hidden states. DSpark's heads have DFlash's.
_HEAD_ARCHITECTURES = {"eagle3": HeadKind.EAGLE3, "dflash": HeadKind.DFLASH, "gemma4-assistant": HeadKind.ASSISTANT}


def why_no_model(header: Header) -> str | None:
    """Returns what the file is and what to do, as the rest of a sentence about it, or None if it is a model."""
    architecture = header.metadata.get("general.architecture")
    kind = header.metadata.get("general.type")
    if is_projector(header):
        return "is a projector for images or audio, not a model. Give the model that it belongs to; see also --mmproj."
    if kind == "adapter":
        return "is a LoRA adapter, not a model. Give the model itself; adapters go in --lora."
    if kind == "imatrix":
        return "is an importance matrix (imatrix) for making quants, not a model. Give one of the quants."
    if architecture == "controlvector":
        return "is a control vector, not a model. Give the model that it belongs to."
    if not header.tensor_names:
        return "is a GGUF vocabulary, not a model. Give a file that has the weights."
    if header.tensor_names == ("per_layer_token_embd.weight",):
        return "is a table of per-layer embeddings, not a model. Give a GGUF that holds the whole model."
    if head_kind(header):
        return (
            "is a drafter head, not a model: it only guesses tokens from another model's hidden states. "
            "Give the model that it belongs to; heads go in -md."
        )
    return None


def head_kind(header: Header) -> HeadKind | None:
    """Returns the kind of a file that holds a draft head and no model, or None for any other."""
    if _is_lone_mtp_head(header) and header.metadata.get("general.architecture") not in _HEAD_ARCHITECTURES:
        return HeadKind.MTP
    return _HEAD_ARCHITECTURES.get(header.metadata.get("general.architecture", ""))


def peek_header(path: Path) -> Header | None:
    """Returns the file's header, or None if it can't be read. A file is read once for as long as it is unchanged."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return _cached_header(path, stat.st_size, stat.st_mtime_ns)


def candidate_sizes(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Returns the sizes of these files in a folder, but for those whose headers show that they are no models.

    Reading a header takes up to 0.1 s, so it is done only for names that suggest a companion.
    """
    sizes = {}
    for name in names:
        header = peek_header(folder / name) if may_be_companion(name) else None
        if header and why_no_model(header):
            continue
        try:
            sizes[name] = (folder / name).stat().st_size
        except OSError:  # It has just been deleted, or is a link to nothing.
            continue
    return sizes


@functools.lru_cache(maxsize=256)
def _cached_header(path: Path, size_bytes: int, modified_ns: int) -> Header | None:
    try:
        return read_header(path)
    except ModelError:
        return None


def _is_lone_mtp_head(header: Header) -> bool:
    """True for a file with the MTP block, which comes after the model's own blocks, and without those."""
    has_head = any(".nextn." in name for name in header.tensor_names)
    return has_head and not any(name.startswith("blk.0.") for name in header.tensor_names)

"""This module reads quantisation types from file names, and chooses which quant of a model to take."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from llmrun.errors import ModelError
from llmrun.store.gguf_header import shard_names

QUANT = re.compile(r"(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}){0,3}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)", re.IGNORECASE)

# The best come first. Near 4.5 bits a weight, a model loses little and runs fast everywhere.
_FOUR_BITS = ("Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0")
_MORE_BITS = ("Q5_K_M", "Q5_K_S", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
_THREE_BITS = ("Q3_K_L", "Q3_K_M", "Q3_K_S")
_PREFERENCE = ("Q4_K_M", "MXFP4", "MXFP4_MOE", "UD-Q4_K_M", "UD-Q4_K_XL", *_FOUR_BITS, *_MORE_BITS, *_THREE_BITS)

# llmrun can make these, since they need no importance matrix.
CONVERTIBLE = ("Q4_K_M", *_FOUR_BITS, *_MORE_BITS, *_THREE_BITS, "Q2_K", "F16", "BF16", "F32")

_SMALL_MODEL_BYTES = 2e9  # a billion weights of 16 bits
_QUANT_IN_NAME = re.compile(rf"(?:^|[-_./])({QUANT.pattern})(?=[-_./])", re.IGNORECASE)
_COMPANION = re.compile(r"(^|[-_.])mmproj|^(mtp|eagle3?|dflash)[-_.]", re.IGNORECASE)


def quant_of(name: str) -> str:
    """Returns the quant that a path names. A file that names none goes by its own name, in capitals."""
    return named_quant(name) or PurePosixPath(shard_names(name)[0]).stem.upper()


def named_quant(name: str) -> str:
    """Returns the last quant in a path, so the file's before its folder's, or an empty string if there is none."""
    found = _QUANT_IN_NAME.findall(name)
    return str(found[-1]).upper() if found else ""


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """Returns each quant's shards among these files. Quants that lack a shard are left out."""
    models: dict[str, list[str]] = {}
    # Where a quant is there both whole and split, or in variants, the shortest name is the plain one.
    for name in sorted(files, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _is_companion(name):
            shards = shard_names(name)
            if all(shard in files for shard in shards):
                models.setdefault(quant_of(name), shards)
    return models


def quant_sizes(file_sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns each quant's bytes over all of its shards."""
    return {quant: sum(file_sizes[name] for name in names) for quant, names in gguf_models(file_sizes).items()}


def _is_companion(name: str) -> bool:
    """True for a GGUF that is no model: a vision projector, a draft head or an importance matrix."""
    file = PurePosixPath(name).name
    if _COMPANION.search(file):
        return True
    # A model that was made with an importance matrix often says so in its name, but then names its quant too.
    return "imatrix" in file.lower() and not _QUANT_IN_NAME.search(file)


def best_quant(sizes: Mapping[str, int]) -> str:
    """Returns the preferred one of these quants. Among unfamiliar ones, that is the largest that isn't floats."""
    for quant in _PREFERENCE:
        if quant in sizes:
            return quant
    quantised = [quant for quant in sizes if not re.fullmatch(r"BF16|FP?(16|32)", quant)]
    return max(quantised, key=sizes.__getitem__) if quantised else min(sizes, key=sizes.__getitem__)


def conversion_quant(wanted: str | None, weights_bytes: int) -> str:
    """Returns the quant to convert to, by default one for that size. Raises ModelError if it can't be made."""
    if wanted is None:
        # Small models suffer most from few bits, and gain least.
        return "Q8_0" if weights_bytes < _SMALL_MODEL_BYTES else "Q4_K_M"
    if wanted not in CONVERTIBLE:
        raise ModelError(f"llmrun can't quantise to {wanted}. Pick one of: {', '.join(CONVERTIBLE)}.")
    return wanted

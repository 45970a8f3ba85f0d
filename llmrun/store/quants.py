"""Quantisation names, and which of a repository's GGUF files to take."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from llmrun.errors import ModelError
from llmrun.store.gguf_header import shard_names

QUANT = re.compile(r"(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}){0,3}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)", re.IGNORECASE)

# Best first: near 4.5 bits a weight loses little and runs fast everywhere. These need no importance matrix to make.
CONVERTIBLE = (
    *("Q4_K_M", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_K_M", "Q5_K_S", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "F16", "BF16", "F32"),
)
_PREFERENCE = ("Q4_K_M", "MXFP4", "MXFP4_MOE", "UD-Q4_K_M", "UD-Q4_K_XL", *CONVERTIBLE[1:-4])
_QUANT_IN_NAME = re.compile(rf"(?:^|[-_./])({QUANT.pattern})(?=[-_./])", re.IGNORECASE)
_COMPANION = re.compile(r"(^|[-_.])mmproj|^(mtp|eagle3?|dflash)[-_.]", re.IGNORECASE)


def quant_of(name: str) -> str:
    """From a file's name, or else its folder's. A file without one goes by its own name."""
    return named_quant(name) or PurePosixPath(shard_names(name)[0]).stem.upper()


def named_quant(name: str) -> str:
    found = _QUANT_IN_NAME.findall(name)
    return str(found[-1]).upper() if found else ""


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """Each quant's files. Quants that lack a shard are left out."""
    models: dict[str, list[str]] = {}
    # Where a quant is there both whole and split, or in variants, the shortest name is the plain one.
    for name in sorted(files, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _is_companion(name):
            shards = shard_names(name)
            if all(shard in files for shard in shards):
                models.setdefault(quant_of(name), shards)
    return models


def quant_sizes(file_sizes: Mapping[str, int]) -> dict[str, int]:
    return {quant: sum(file_sizes[name] for name in names) for quant, names in gguf_models(file_sizes).items()}


def _is_companion(name: str) -> bool:
    """A vision projector, a draft head or an importance matrix. Models made with the last often name it too."""
    file = PurePosixPath(name).name
    return bool(_COMPANION.search(file)) or ("imatrix" in file.lower() and not _QUANT_IN_NAME.search(file))


def best_quant(sizes: Mapping[str, int]) -> str:
    """Of a repository's quants, by their sizes. Among unfamiliar ones, the largest that isn't plain floats."""
    for quant in _PREFERENCE:
        if quant in sizes:
            return quant
    quantised = [quant for quant in sizes if not re.fullmatch(r"BF16|FP?(16|32)", quant)]
    return max(quantised, key=sizes.__getitem__) if quantised else min(sizes, key=sizes.__getitem__)


def conversion_quant(wanted: str | None, weights_bytes: int) -> str:
    if wanted is None:
        # Small models suffer most from few bits, and gain least. 2 GB of 16-bit weights is a billion of them.
        return "Q8_0" if weights_bytes < 2e9 else "Q4_K_M"
    if wanted not in CONVERTIBLE:
        raise ModelError(f"llmrun can't quantise to {wanted}. Pick one of: {', '.join(CONVERTIBLE)}.")
    return wanted

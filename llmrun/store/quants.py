"""This module reads quantisation types from file names, and says which quants of a model are the better to take."""

import re
from pathlib import PurePosixPath

from llmrun.errors import ModelError
from llmrun.store.gguf_header import shard_names

QUANT = re.compile(r"(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}){0,3}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)", re.IGNORECASE)

# The best come first. Near 4.5 bits a weight, a model loses little and runs fast everywhere.
# Q4_K and its like also stand for a publisher's own mix, such as Q4_K_XL.
_PREFERENCE = (
    *("Q4_K_M", "MXFP4", "MXFP4_MOE", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0"),
    *("Q5_K_M", "Q5_K", "Q5_K_S", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "Q8_K"),
    *("Q3_K", "Q3_K_L", "Q3_K_M", "Q3_K_S"),
)

# llmrun can make these, since they need no importance matrix.
CONVERTIBLE = (
    *("Q4_K_M", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0"),
    *("Q5_K_M", "Q5_K_S", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "F16", "BF16", "F32"),
)

_SMALL_MODEL_BYTES = 2e9  # a billion weights of 16 bits
_QUANT_IN_NAME = re.compile(rf"(?:^|[-_./])({QUANT.pattern})(?=[-_./])", re.IGNORECASE)


def quant_of(name: str) -> str:
    """Returns the quant that a path names. A file that names none goes by its own name, in capitals."""
    return named_quant(name) or PurePosixPath(shard_names(name)[0]).stem.upper()


def named_quant(name: str) -> str:
    """Returns the last quant in a path, so the file's before its folder's, or an empty string if there is none."""
    found = _QUANT_IN_NAME.findall(name)
    return str(found[-1]).upper() if found else ""


def is_floats(quant: str) -> bool:
    """True for weights that are not quantised."""
    return bool(re.fullmatch(r"BF16|FP?(16|32)", quant))


def quant_rank(quant: str, size_bytes: int) -> tuple[int, int]:
    """Returns a key that sorts the better quant first. Of unfamiliar ones that is the largest. Floats come last."""
    if is_floats(quant):
        return len(_PREFERENCE) + 1, size_bytes
    mix = quant.removeprefix("UD-")
    for name in (mix, re.sub(r"_K_\w+", "_K", mix)):
        if name in _PREFERENCE:
            return _PREFERENCE.index(name), 0
    return len(_PREFERENCE), -size_bytes


def conversion_quant(wanted: str | None, weights_bytes: int) -> str:
    """Returns the quant to convert to, by default one for that size. Raises ModelError if it can't be made."""
    if wanted is None:
        # Small models suffer most from few bits, and gain least.
        return "Q8_0" if weights_bytes < _SMALL_MODEL_BYTES else "Q4_K_M"
    if wanted not in CONVERTIBLE:
        raise ModelError(f"llmrun can't quantise to {wanted}. Pick one of: {', '.join(CONVERTIBLE)}.")
    return wanted

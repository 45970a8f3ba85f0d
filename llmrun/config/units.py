"""Amounts of memory and time, as people write them."""

import numbers
import re

from llmrun.config import checks
from llmrun.errors import ArgumentError

KIB, MIB, GIB = 2**10, 2**20, 2**30


def size(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return (
        f"{count / MIB:.0f} MiB"
        if count >= 10 * MIB
        else f"{count / MIB:.{1 if count >= MIB or not count else 2}f} MiB"
    )


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def parse_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as `6G` or `1.5GiB`, in powers of 1024."""
    if isinstance(value, numbers.Integral):
        return checks.integer(name, value, 0, 2**60)
    # Text needs a unit, since `--memory CUDA0=6` hardly means six bytes. Nobody means so many gigabytes.
    pattern = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) ?(?:([KMGT])(?:i?B)?|(B))?"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.strip(), re.IGNORECASE | re.ASCII)):
        number, unit = float(match[1]), (match[2] or match[3] or "").upper()
        if unit or not 0 < number < 2**16:
            return min(2**60, int(number * 1024 ** "BKMGT".index(unit or "B")))
    raise ArgumentError(f"{name} must be a size with its unit, such as 6G or 500M, not {checks.brief(value)}.")

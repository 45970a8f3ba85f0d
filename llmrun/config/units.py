"""Formats and parses amounts of memory and time, as people write them."""

import numbers
import re
from collections.abc import Mapping

from llmrun.config import checks
from llmrun.errors import ArgumentError

KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNIT_BYTES = {"B": 1, "K": KIB, "M": MIB, "G": GIB, "T": 2**40}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(s|min|m|h|d)"
_MAX_BYTES = 2**60
# Without a unit, a smaller number is refused: `--memory CUDA0=6` hardly means six bytes. A larger one is taken as
# bytes, since nobody means so many gigabytes.
_MIN_UNITLESS_BYTES = 2**16
_SIZE_PATTERN = r"(?P<number>\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) ?(?P<unit>[KMGT](?:i?B)?|B)?"


def size(count: float) -> str:
    """Returns a number of bytes as a text such as `1.5 GiB` or `400 MiB`."""
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    if count >= 10 * MIB:
        return f"{count / MIB:.0f} MiB"
    if count >= MIB or count == 0:
        return f"{count / MIB:.1f} MiB"
    return f"{count / MIB:.2f} MiB"


def by_device(held_bytes: Mapping[str, int]) -> str:
    """Returns amounts of memory as a text such as `6.0 GiB of CUDA0, 400 MiB of CPU`."""
    return ", ".join(f"{size(count)} of {device}" for device, count in held_bytes.items())


def duration(seconds: float) -> str:
    """Returns a time as a text such as `2.5 s` or `40 ms`."""
    if seconds >= 10:
        return f"{seconds:.0f} s"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms"


def long_duration(seconds: float) -> str:
    """Returns a time as a text such as `45 s`, `20 min` or `1 h 30 min`."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)


def parse_duration(name: str, text: str) -> float:
    """Returns the seconds in a text such as `90s`, `1.5h` or `1h30m`. They are more than 0."""
    compact = text.replace(" ", "").lower()
    if re.fullmatch(f"(?:{_DURATION_PATTERN})+", compact):
        parts = re.findall(_DURATION_PATTERN, compact)
        if seconds := sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in parts):
            return seconds
    raise ArgumentError(f"{name} must be a time with its unit, such as 30m, 1h or 1h30m, not {checks.brief(text)}.")


def parse_size(name: str, value: object) -> int:
    """Returns the bytes in an integer, or in a text such as `6G` or `1.5GiB`. All units are powers of 1024."""
    if isinstance(value, numbers.Integral):
        return checks.integer(name, value, 0, _MAX_BYTES)
    match = re.fullmatch(_SIZE_PATTERN, value.strip(), re.IGNORECASE | re.ASCII) if isinstance(value, str) else None
    if match:
        number = float(match["number"])
        unit = match["unit"]
        if unit or number == 0 or number >= _MIN_UNITLESS_BYTES:
            unit_bytes = _UNIT_BYTES[unit[0].upper()] if unit else 1
            return min(_MAX_BYTES, int(number * unit_bytes))
    raise ArgumentError(f"{name} must be a size with its unit, such as 6G or 500M, not {checks.brief(value)}.")

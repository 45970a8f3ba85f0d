"""Checks the single fields of ModelParams, so that no value reaches llama.cpp that it would abort on or misread.

Like those in `checks`, each function returns the value as it is stored, or raises ArgumentError.
"""

import numbers
import re
from collections.abc import Sequence

from llmrun.config import checks
from llmrun.errors import ArgumentError

MAX_SHARES = 16  # llama_max_devices()

MetadataValue = bool | int | float | str

_MAX_BLOCKS = 4096
_MAX_OVERRIDE_BYTES = 127  # llama_model_kv_override holds key and value in char[128]
_MAX_FLOAT32 = 3e38
# llama.cpp adds the shares up in 32-bit floats, where anything beyond these bounds turns 0 or infinite.
_MIN_SHARE = 1e-30
_MAX_SHARE = 1e30


def rpc(name: str, value: object) -> tuple[str, ...]:
    hosts = checks.texts(name, value)
    if hosts:
        from llmrun.system.sockets import split_endpoint  # imported late, since `--help` has no use for `socket`

        for host in hosts:
            split_endpoint(host)
    return _distinct(name, hosts)


def devices(name: str, value: object) -> tuple[str, ...]:
    return _distinct(name, [checks.c_text("A device name", device) for device in checks.texts(name, value)])


def tensor_split(name: str, value: object, device_names: Sequence[str] = ()) -> tuple[float, ...]:
    """Returns the shares as floats. `device_names` only serves to say in an error what was being split over."""
    shares = checks.items(name, value)
    subject = f"{name} {checks.brief(list(shares))}"
    if device_names:
        subject += f" for {', '.join(device_names)}"
    if len(shares) > MAX_SHARES:
        raise ArgumentError(
            f"{subject} has {len(shares)} shares, and llama.cpp takes {MAX_SHARES} at most. Give one per device."
        )
    for share in shares:
        if not _is_share(share):
            raise ArgumentError(
                f"{subject} has the share {checks.brief(share)}. Give each device 0 or a positive, finite number, "
                "such as 3,1."
            )
    if shares and not any(shares):
        raise ArgumentError(
            f"{subject} gives no device a share. Make one positive, or leave the split out to go by free memory."
        )
    return tuple(float(share) for share in shares)


def layers(name: str, value: object) -> tuple[tuple[str, int], ...]:
    counts = tuple(
        (checks.c_text("A device name", device), checks.integer(f"{name} for {device}", count, 0, _MAX_BLOCKS))
        for device, count in checks.pairs(name, value)
    )
    _distinct(name, [device for device, _ in counts])
    if counts and not any(count for _, count in counts):
        raise ArgumentError(f"{name} {dict(counts)} places no block. The counts must add up to the model's blocks.")
    return counts


def main_gpu(name: str, value: object) -> int | str:
    if isinstance(value, str):
        return checks.c_text(name, value)
    return checks.integer(name, value, 0, MAX_SHARES - 1)


def tensor_overrides(name: str, value: object) -> tuple[tuple[str, str], ...]:
    return tuple(
        (_tensor_pattern(pattern), checks.c_text("A tensor override's device", device))
        for pattern, device in checks.pairs(name, value)
    )


def cpu_experts(name: str, value: object) -> bool | int:
    if isinstance(value, bool):
        return value
    return checks.integer(name, value, 0, _MAX_BLOCKS)


def metadata_overrides(name: str, value: object) -> tuple[tuple[str, MetadataValue], ...]:
    overrides = checks.pairs(name, value)
    _distinct(name, [_override_text("A metadata key", key) for key, _ in overrides])
    return tuple((key, _metadata_value(key, item)) for key, item in overrides)


def _is_share(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return value == 0 or _MIN_SHARE <= checks.as_float(value) <= _MAX_SHARE


def _distinct(name: str, values: Sequence[str]) -> tuple[str, ...]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ArgumentError(f"{name} lists {value} twice. Name it once.")
    return tuple(values)


def _tensor_pattern(value: object) -> str:
    pattern = checks.c_text("A tensor override's pattern", value)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ArgumentError(f"The tensor override {pattern!r} is not a regular expression: {error}.") from None
    # Python accepts more than the ECMAScript dialect that llama.cpp compiles: inline flags, named groups, lookbehind,
    # \A, \Z and {,n}. Other escapes are blanked first, so that an escaped bracket isn't taken for one of those.
    without_escapes = re.sub(r"\\[^AZ]", "_", pattern)
    if unsupported := re.search(r"\(\?[^:=!]|\\[AZ]|\{,", without_escapes):
        raise ArgumentError(
            f"The tensor override {pattern!r} uses {unsupported[0]!r}, which llama.cpp's regular expressions lack. "
            "Keep to plain groups, classes, ^ and $."
        )
    return pattern


def _override_text(name: str, value: object) -> str:
    text = checks.c_text(name, value)
    if len(text.encode()) > _MAX_OVERRIDE_BYTES:
        raise ArgumentError(f"{name} may have {_MAX_OVERRIDE_BYTES} bytes at most; shorten {checks.brief(text)}.")
    return text


def _metadata_value(key: str, value: object) -> MetadataValue:
    name = f"The override of {key}"
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _override_text(name, value)
    if isinstance(value, numbers.Integral):
        return checks.integer(name, value, -(2**31), 2**32 - 1)  # llama.cpp narrows it to the field's 32 bits
    return checks.number(name, value, -_MAX_FLOAT32, _MAX_FLOAT32)

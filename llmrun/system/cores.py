"""Counts the cores that are worth a thread of ggml's.

ggml's threads wait for each other after every operation, and spin meanwhile. So a slow core holds the fast ones up,
and a core's second hardware thread gains nothing.
"""

import contextlib
import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from llmrun.system.cgroups import cgroup_folders

# ARM's little cores have about 0.4 of a big one's capacity, and its middle ones 0.7 or more.
_LEAST_FAST_SHARE = 0.6
_EFFICIENCY_CORE_SPEED = 0.5  # where the system names a core's kind, and gives no figure
_FULL_CAPACITY = 1024  # Linux's figure for the fastest core

_RELATION_PROCESSOR_CORE = 0
# Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core, this reads Size, EfficiencyClass, Mask and Group.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQH")
_WINDOWS_GROUP_CPUS = 64


class Core(NamedTuple):
    """One physical core."""

    cpus: frozenset[int]  # its hardware threads, by the numbers that an affinity has
    speed: float = 1  # as a share of the machine's fastest core


def threads_for(cores: Sequence[Core], allowed_cpus: Collection[int] | None = None, quota: float = math.inf) -> int:
    """Returns one thread for each of the fastest cores that an affinity allows, within a quota of CPUs."""
    allowed = [each for each in cores if allowed_cpus is None or each.cpus.intersection(allowed_cpus)]
    if not allowed:  # a container may number its CPUs otherwise than the affinity does
        allowed = list(cores[: len(allowed_cpus or ())])
    fastest = max((each.speed for each in allowed), default=0)
    fast_cores = sum(each.speed >= _LEAST_FAST_SHARE * fastest for each in allowed)
    return max(1, int(min(fast_cores, quota)))


def cpu_quota(root: Path = Path("/")) -> float:
    """Returns the CPUs' worth of time that cgroups allow this process, as `docker run --cpus` sets it."""
    quotas = [math.inf]
    for folder in cgroup_folders(root, "cpu"):
        version_2 = _read(folder / "cpu.max")
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        for text in (version_2, version_1):
            with contextlib.suppress(ValueError):  # the other version's files are missing; no limit is "max" or -1
                quota_us, period_us = map(int, text.split())
                if quota_us > 0:
                    quotas.append(quota_us / period_us)
    return min(quotas)


def linux_cores(root: Path = Path("/")) -> list[Core]:
    """Returns the online cores that /sys lists. Tests give a `root` with a /sys of theirs."""
    # Intel's mixed processors have a performance monitor for each kind of core.
    performance_cpus = _cpu_list(_read(root / "sys/devices/cpu_core/cpus"))
    cores = {}
    for folder in root.glob("sys/devices/system/cpu/cpu[0-9]*"):
        cpus = _cpu_list(_read(folder / "topology/thread_siblings_list"))
        if not cpus:  # it is offline
            continue
        if performance_cpus:
            speed = 1 if cpus & performance_cpus else _EFFICIENCY_CORE_SPEED
        else:
            speed = int(_read(folder / "cpu_capacity") or _FULL_CAPACITY) / _FULL_CAPACITY
        cores[cpus] = Core(cpus, speed)
    return list(cores.values())


def windows_cores(records: bytes) -> list[Core]:
    """Returns the cores in the answer of GetLogicalProcessorInformationEx."""
    classes = dict(_windows_classes(records))
    fastest_class = max(classes.values(), default=0)
    # AMD's compact cores are in a lower class too, but keep up. Unlike Intel's slow cores, they have two threads.
    return [
        Core(cpus, 1 if efficiency_class == fastest_class or len(cpus) > 1 else _EFFICIENCY_CORE_SPEED)
        for cpus, efficiency_class in classes.items()
    ]


@functools.cache
def machine_cores() -> list[Core]:
    """Returns this machine's cores. Where the system doesn't tell their kinds, they count as alike."""
    import psutil

    if sys.platform == "win32":
        cores = windows_cores(_processor_records())
    elif sys.platform == "darwin":  # macOS has no affinity, so the slower levels can be left out
        cores = _alike_cores(_sysctl("hw.perflevel0.physicalcpu"))
    else:
        cores = linux_cores()
    return cores or _alike_cores(psutil.cpu_count(logical=False) or os.cpu_count() or 1)


def _alike_cores(count: int) -> list[Core]:
    return [Core(frozenset({cpu})) for cpu in range(count)]


def affinity() -> Collection[int] | None:
    """Returns this process's affinity, or None if it may run anywhere."""
    import psutil

    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    if sys.platform == "win32" and (os.cpu_count() or 1) <= _WINDOWS_GROUP_CPUS:  # an affinity covers only one group
        return set(psutil.Process().cpu_affinity())
    return None


def _windows_classes(records: bytes) -> Iterator[tuple[frozenset[int], int]]:
    """Yields each core's hardware threads and its efficiency class, which is higher for a faster core."""
    offset = 0
    while offset < len(records):
        size, efficiency_class, mask, group = _WINDOWS_CORE.unpack_from(records, offset)
        bits = (bit for bit in range(_WINDOWS_GROUP_CPUS) if mask >> bit & 1)
        yield frozenset(group * _WINDOWS_GROUP_CPUS + bit for bit in bits), efficiency_class
        offset += size


def _processor_records() -> bytes:
    """Returns Windows' records of the cores, or nothing if it gives none."""
    if sys.platform == "win32":
        describe = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        describe(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))  # this fails, and gives the size
        records = ctypes.create_string_buffer(size.value)
        if describe(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
            return records.raw[: size.value]
    return b""


def _sysctl(name: str) -> int:
    """Returns one of macOS's numbers, or 0 if it has none of that name."""
    value = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _cpu_list(text: str) -> frozenset[int]:
    """Returns the CPUs in one of Linux's lists, such as `0-3,8`."""
    cpus: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def _read(path: Path) -> str:
    """Returns the line in a file of the kernel's, or nothing if it can't be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""

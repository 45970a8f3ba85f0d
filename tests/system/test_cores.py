"""Checks the default number of threads on described processors."""

import struct

import psutil
import pytest

from llmrun.system import cores
from llmrun.system.cores import cpu_quota, linux_cores, threads_for, windows_cores


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def linux(root, *kinds, performance_cpus=None):
    """Returns the cores of a described /sys. Each kind is a number of cores, their threads, and their capacity."""
    files = {"sys/devices/cpu_core/cpus": performance_cpus} if performance_cpus else {}
    files["sys/devices/system/cpu/cpu99/online"] = 0
    first = 0
    for count, threads, capacity in kinds:
        for _ in range(count):
            for cpu in range(first, first + threads):
                siblings = f"{first}-{first + threads - 1}" if threads > 1 else first
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
                if capacity:
                    files[f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity"] = capacity
            first += threads
    return linux_cores(write(root, files))


def windows(*kinds):
    """Returns the cores of described records. Each kind is a number of cores, their threads, and their class."""
    records = b""
    first = 0
    for count, threads, efficiency_class in kinds:
        for _ in range(count):
            group, bit = divmod(first, 64)
            mask = (2**threads - 1) << bit
            records += struct.pack("<IIBB20xHQH6x", 0, 48, threads > 1, efficiency_class, 1, mask, group)
            first += threads
    return windows_cores(records)


@pytest.mark.parametrize(
    ("kinds", "performance_cpus", "threads"),
    [
        pytest.param([(8, 2, 1024), (16, 1, 1024)], "0-15", 8, id="Intel, 8 fast and 16 slow"),
        pytest.param([(8, 1, 1024), (16, 1, 770)], "0-7", 8, id="Intel without SMT"),
        pytest.param([(16, 2, None)], None, 16, id="all alike"),
        pytest.param([(4, 1, 414), (4, 1, 1024)], None, 4, id="big.LITTLE"),
        pytest.param([(3, 1, 280), (4, 1, 855), (1, 1, 1024)], None, 5, id="three ARM kinds"),
    ],
)
def test_linux(tmp_path, kinds, performance_cpus, threads):
    assert threads_for(linux(tmp_path, *kinds, performance_cpus=performance_cpus)) == threads


@pytest.mark.parametrize(
    ("kinds", "threads"),
    [
        pytest.param([(8, 2, 1), (16, 1, 0)], 8, id="Intel, 8 fast and 16 slow"),
        pytest.param([(6, 1, 2), (8, 1, 1), (2, 1, 0)], 6, id="three classes"),
        pytest.param([(4, 2, 1), (8, 2, 0)], 12, id="AMD's compact cores"),
        pytest.param([(64, 2, 0)], 64, id="two groups"),
    ],
)
def test_windows(kinds, threads):
    assert threads_for(windows(*kinds)) == threads


@pytest.mark.parametrize(("levels", "threads"), [({"hw.perflevel0.physicalcpu": 8}, 8), ({}, 12)])
def test_a_mac_takes_its_first_performance_level(monkeypatch, levels, threads):
    monkeypatch.setattr(cores, "_sysctl", lambda name: levels.get(name, 0))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    with monkeypatch.context() as patch:
        patch.setattr(cores.sys, "platform", "darwin")
        found = cores.machine_cores.__wrapped__()
    assert threads_for(found) == threads


@pytest.mark.parametrize(
    ("allowed", "quota", "threads"),
    [
        (range(8), 99, 4),
        (range(16, 22), 99, 6),
        ([0, 2, 16, 17, 18], 99, 2),
        ([200, 201], 99, 2),
        (range(32), 2.5, 2),
        (range(32), 0.5, 1),
    ],
)
def test_an_affinity_and_a_quota_hold(allowed, quota, threads):
    assert threads_for(windows((8, 2, 1), (16, 1, 0)), allowed, quota) == threads


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/cpu.max": "250000 100000",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/a",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": 125000,
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": 50000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_the_quota_is_the_least_of_the_cgroups(tmp_path, files):
    assert cpu_quota(write(tmp_path, files)) == 2.5

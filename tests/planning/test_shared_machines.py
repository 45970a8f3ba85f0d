"""Checks how much of this machine's RAM counts as free, and which workers share it."""

import subprocess
import sys

import pytest

from llmrun.config.units import MIB
from llmrun.planning.profile.shared_machines import machine_at
from llmrun.planning.search.budgets import THIS_MACHINE
from llmrun.system.ram import free_ram_bytes

V1 = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/a/b\n",
    "sys/fs/cgroup/memory/a/b/memory.limit_in_bytes": f"{100 * MIB}\n",
    "sys/fs/cgroup/memory/a/b/memory.usage_in_bytes": f"{70 * MIB}\n",
    "sys/fs/cgroup/memory/a/b/memory.stat": f"total_cache {50 * MIB}\ntotal_mapped_file {20 * MIB}\n",
}
V2_ABOVE = {
    "proc/self/cgroup": "0::/a/b\n",
    "sys/fs/cgroup/a/b/memory.max": "max\n",
    "sys/fs/cgroup/a/b/memory.current": "5\n",
    "sys/fs/cgroup/a/memory.max": f"{100 * MIB}\n",
    "sys/fs/cgroup/a/memory.current": f"{70 * MIB}\n",
    "sys/fs/cgroup/a/memory.stat": f"file {50 * MIB}\nfile_mapped {20 * MIB}\nshmem {5 * MIB}\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [V1, V2_ABOVE], ids=["v1", "v2"])
def test_a_cgroup_leaves_its_limit_less_what_cannot_be_reclaimed(tmp_path, files):
    assert free_ram_bytes(write(tmp_path, files)) == 60 * MIB


def test_mapped_files_such_as_other_models_are_not_free(tmp_path):
    before = free_ram_bytes(tmp_path)
    after = free_ram_bytes(write(tmp_path, {"proc/meminfo": f"Cached: 9 kB\nMapped: {before // 2048} kB\n"}))
    assert after == pytest.approx(before / 2, rel=0.1)


@pytest.mark.posix
def test_a_worker_on_loopback_is_on_this_machine_unless_ssh_listens_there(tmp_path):
    assert machine_at("203.0.113.77:1") == machine_at("203.0.113.77:2") != THIS_MACHINE == machine_at("127.0.0.2:1")
    (tmp_path / "ssh").symlink_to(sys.executable)
    script = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); input()"
    with subprocess.Popen([tmp_path / "ssh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tunnel:
        assert machine_at(f"127.0.0.1:{int(tunnel.stdout.readline())}") != THIS_MACHINE
        tunnel.kill()

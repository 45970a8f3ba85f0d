import json
from importlib.metadata import version

from llmrun.toolchain.source import COMMIT
from tests.support.processes import run_cli
from tests.support.sockets import closed_port


def test_devices_lists_workers_first_and_names_one_that_is_off(workers):
    off = closed_port()
    result = run_cli("devices", "--json", "--rpc", f"{workers[0].address},{off}")
    devices = json.loads(result.stdout)["devices"]
    assert (devices[0]["name"], devices[-1]["name"]) == (workers[0].address, "CPU")
    assert all(device["total_bytes"] > 0 for device in devices)
    assert (result.returncode, off in result.stderr) == (1, True)
    table, machines = run_cli("devices", "--rpc", workers[0].address).stdout.split("\n\n")
    _, own, plain = machines.splitlines()
    assert table.splitlines()[-1].startswith("CPU ")
    assert own.split()[2].startswith(version("llmrun")) and own.split()[3] == COMMIT[:7]
    assert plain.startswith(workers[0].address) and "a plain worker can't name its build" in plain

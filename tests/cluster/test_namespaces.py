"""Three network namespaces on a bridge play three machines, so that mDNS reaches no real network."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.support.processes import LLMRUN, wait_until

HOSTS = {"desk": 1, "attic": 2, "laptop": 3}


def ip(namespace, *commands):
    subprocess.run(["ip", "-n", namespace, "-b", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def spaces():
    names = {each: f"llmrun-{os.getpid()}-{each}" for each in ("switch", *HOSTS)}
    with contextlib.ExitStack() as stack:
        try:
            for name in names.values():
                subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            ip(names["switch"], "link add br0 up type bridge mcast_snooping 0")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("it takes root, `ip` and a kernel with bridges to make a network")
        for host, number in HOSTS.items():
            ip(names["switch"], f"link add {host} up master br0 type veth peer name eth0 netns {names[host]}")
            ip(names[host], "link set lo up", f"addr add 10.77.0.{number}/24 dev eth0", "link set eth0 up")
        yield names


def test_workers_are_seen_paired_followed_to_a_new_address_and_outlived(spaces, model_path, tmp_path):
    def start(host, *args):
        environment = {**os.environ, "LLMRUN_HOME": str(tmp_path / host), "LLMRUN_NO_MDNS": ""}
        command = ["ip", "netns", "exec", spaces[host], *LLMRUN, *map(str, args)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        stack.callback(process.kill)
        return process

    def listed(group):
        rows = json.loads(start("desk", "devices", "--json").communicate()[0])[group]
        return {(row["name"], row["state"], row["address"]) for row in rows if row["address"]}

    with contextlib.ExitStack() as stack:
        workers = [start(host, "worker", "--name", host, "-t", 1, "--device", "CPU") for host in ("attic", "laptop")]
        lines = [worker.stdout.readline().split() for worker in workers]
        seen = {("attic", "unpaired", "10.77.0.2:50060"), ("laptop", "unpaired", "10.77.0.3:50060")}
        wait_until(lambda: listed("unavailable") == seen)
        assert [start("desk", *line[1:]).wait() for line in lines] == [0, 0]
        ip(spaces["laptop"], "addr flush dev eth0", "addr add 10.77.0.9/24 dev eth0")
        wait_until(lambda: ("laptop", "ready", "10.77.0.9:50060") in listed("devices"))

        flags = ["--layers", "attic=15,laptop=15", "--memory", "CPU=90M", "-c", 256, "--set", "ignore_eos=true"]
        chat = start("desk", "chat", model_path, *flags, "-p", "Count from 1 to 50.", "--temp", 0, "-n", 100)
        text = chat.stdout.read(5)
        ip(spaces["switch"], "link set laptop down")
        text += chat.stdout.read()
        assert chat.wait() == 0 and "Worker laptop was lost" in chat.stderr.read()
        assert len(text) > 90

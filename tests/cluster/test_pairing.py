"""A paired worker serves only its paired clients. The tests use real workers on loopback."""

import contextlib
import json
import socket
import ssl

import psutil
import pytest
from benchmarks.machines import machine

import llmrun
from llmrun.cluster.client import connect
from llmrun.cluster.client.pair import pair
from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.code import Code
from llmrun.cluster.pairing.identity import anonymous_client, identity_in
from llmrun.cluster.pairing.peers import client_folder, paired_workers
from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_dedup import Sender
from llmrun.rpc import frames
from llmrun.rpc.protocol import CAPABILITY_BYTES, Command
from llmrun.system.sockets import split_endpoint
from llmrun.toolchain.source import COMMIT
from tests.support.processes import run_cli, wait_until

pytestmark = pytest.mark.usefixtures("own_home")

HELLO = frames.HEAD.pack(Command.HELLO, CAPABILITY_BYTES) + bytes(CAPABILITY_BYTES)


def run_cli_on(worker, *args):
    return run_cli(*args, env={"LLMRUN_HOME": str(worker.home)})


def answer_to(connection, data):
    with connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(data)
        return connection.recv(100)
    return b""


@pytest.mark.posix
def test_a_pairing_from_its_code_to_its_withdrawal_on_each_side(own_home):
    with machine("attic", paired=False) as attic:
        assert "Paired with attic" in run_cli("pair", "llmrun", "pair", attic.code).stderr
        listing = json.loads(run_cli("devices", "--json").stdout)
        here, there = listing["machines"]
        assert there == here | {"worker": "attic"} and here["commit"] == COMMIT[:7]
        assert f"attic: llmrun {here['llmrun']}, llama.cpp {COMMIT[:7]} for " in run_cli("doctor", "--port", 0).stdout
        listed = listing["devices"][0]
        assert (listed["name"], listed["state"]) == ("attic", "ready") and listed["round_trip_s"] > 0
        secrets = [path for home in (own_home, attic.home) for path in home.rglob("identity.pem")]
        assert [path.stat().st_mode & 0o077 for path in secrets] == [0, 0]
        with pytest.raises(llmrun.WorkerError, match="has been used"):
            pair(attic.code)

        (client,) = attic.home.glob("data/cluster/workers/attic/clients/*.json")
        assert run_cli_on(attic, "unpair", json.loads(client.read_text())["name"]).returncode == 0
        assert "has withdrawn the pairing" in str(probe_paired(paired_workers().all())[0])

        assert pair(run_cli_on(attic, "pair").stdout.split()[-1]).name == "attic" and client.exists()
        assert run_cli("unpair", "attic").returncode == 0
        assert not paired_workers().all() and not client.exists()


def test_a_machine_in_the_middle_hears_no_secret_and_strangers_reach_no_parser(tmp_path):
    with machine("attic", paired=False) as attic, machine("middle", paired=False) as middle:
        with pytest.raises(llmrun.WorkerError, match="another certificate"):
            pair(attic.code, middle.address)
        pin = Code.parse(attic.code).pin
        assert not answer_to(socket.create_connection(split_endpoint(attic.address), 5), HELLO).startswith(b"\x1c")
        for op, refusal in (("hold", "paired clients only"), ("rpc", "paired clients only"), ("pair", "can't read")):
            with connect.connect(attic.address, pin, anonymous_client(), 5) as stranger:
                messages.send(stranger, op=op, session="x")
                with pytest.raises(llmrun.WorkerError, match=refusal):
                    messages.receive(stranger)
        with (
            connect.connect(attic.address, pin, identity_in(tmp_path / "stranger").as_client(), 5) as stranger,
            pytest.raises(ssl.SSLError),
        ):
            messages.receive(stranger)
        old = anonymous_client()
        old.minimum_version = ssl.TLSVersion.TLSv1_2
        old.maximum_version = ssl.TLSVersion.TLSv1_2
        with pytest.raises(OSError):
            connect.connect(attic.address, pin, old, 5)
        assert not attic.servers() and pair(attic.code).name == "attic"


def test_the_ways_round_the_tunnel_are_closed(tiny_path):
    with machine("attic") as attic:
        (peer,) = paired_workers().all()

        def opened(op):
            connection = connect.connect(attic.address, peer.fingerprint, identity_in(client_folder()).as_client(), 20)
            messages.receive(connection)
            messages.send(connection, op=op, session="x")
            messages.receive(connection)
            return connection

        with opened("hold") as heartbeats, opened("rpc") as rpc:
            sender = Sender(rpc.sendall, pytest.fail)
            sender.write(frames.HEAD.pack(max(Command) + 1, 0))  # This command links workers directly.
            sender.flush()
            with pytest.raises(llmrun.WorkerError, match="may not pass the tunnel"):
                for _ in range(20):
                    messages.receive(heartbeats)

        with llmrun.load(tiny_path, layers={"attic": 6}, context=256) as model:
            (ggml,) = attic.servers()
            (port,) = (each.laddr for each in ggml.net_connections() if each.status == psutil.CONN_LISTEN)
            with socket.create_connection(port, 5) as intruder:
                intruder.sendall(HELLO)
                assert model.complete("a", max_tokens=2, ignore_eos=True).tokens
                model.close()
                assert port.ip == "127.0.0.1" and not answer_to(intruder, b"")
        wait_until(lambda: not attic.servers())


def test_another_build_is_named_and_a_silent_worker_costs_a_note(tiny_path, monkeypatch, caplog):
    with machine("attic") as attic:
        with monkeypatch.context() as patch:
            patch.setattr(messages, "PROTOCOL", (11, 0, 0))
            (refusal,) = probe_paired(paired_workers().all())
        assert all(words in str(refusal) for words in ("attic", "RPC 10.0.2", "RPC 11.0.0", "Update llmrun"))
        attic.kill()
        attic.cable.whole.clear()
        with llmrun.load(tiny_path, context=256) as model:
            assert [(each["name"], each["state"]) for each in model.status()["workers"]] == [("attic", "away")]
        assert "Worker attic can't be reached" in caplog.text
        assert not llmrun.plan(tiny_path, local=True).unused

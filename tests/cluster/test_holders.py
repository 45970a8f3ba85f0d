"""A paired worker tells its clients who holds its memory."""

import contextlib
from dataclasses import replace

import pytest
from benchmarks.machines import machine

from llmrun.cluster.client import connect
from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import Peer, Peers, client_folder, machine_name, paired_workers
from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_dedup import Sender
from llmrun.config.units import MIB
from llmrun.rpc import frames
from llmrun.rpc.protocol import Command
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture
def attic(own_home):
    with machine("attic", "--memory", "16M") as worker:
        yield worker


def described():
    (worker,) = probe_paired(paired_workers().all())
    return worker


@contextlib.contextmanager
def allocation(identity, session, size_bytes):
    """Opens a session that asks for one buffer, and yields the buffer's address, which is 0 for a refusal."""
    (worker,) = paired_workers().all()

    def opened(op):
        connection = connect.connect(worker.endpoints[0], worker.fingerprint, identity.as_client(), 20)
        messages.receive(connection)
        messages.send(connection, op=op, session=session)
        messages.receive(connection)
        return connection

    with opened("hold"), opened("rpc") as rpc, rpc.makefile("rb") as answers:
        sender = Sender(rpc.sendall, pytest.fail)
        sender.write(frames.HEAD.pack(Command.ALLOC_BUFFER, frames.ALLOCATION.size))
        sender.write(frames.ALLOCATION.pack(0, size_bytes))
        sender.flush()
        address, _ = frames.BUFFER.unpack(frames.read_answer(answers))
        yield address


def test_holders_are_summed_by_client_and_come_largest_first(attic, tmp_path):
    own = identity_in(client_folder())
    other = identity_in(tmp_path / "other")
    Peers(attic.home / "data/cluster/workers/attic/clients").add(Peer("other-desk", other.certificate))
    with allocation(other, "a", 17 * MIB) as address:
        assert address == 0
        assert described().paired.holders == ()
    with allocation(other, "b", 4 * MIB), allocation(own, "c", 2 * MIB), allocation(own, "d", 3 * MIB):
        paired = described().paired
    assert paired.holders == ((machine_name(), 5 * MIB), ("other-desk", 4 * MIB))
    assert paired.lendable_bytes == (7 * MIB,)
    assert {paired, replace(paired, holders=())} == {paired}
    wait_until(lambda: described().paired.holders == ())


def test_holders_may_be_left_out_and_are_cleaned(attic, monkeypatch):
    receive = messages.receive

    def holders_read_from(**fields):
        def rewritten(connection):
            message = receive(connection)
            message.pop("holders", None)
            return message | fields

        monkeypatch.setattr(messages, "receive", rewritten)
        return described().paired.holders

    assert holders_read_from() == ()
    unclean = [{"name": "desk", "held_bytes": -1}, {"name": "a\x1b[2J\nb", "held_bytes": 2**70}]
    assert holders_read_from(holders=unclean) == (("a [2J b", 2**60), ("desk", 0))

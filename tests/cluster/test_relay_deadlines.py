"""The relay gives a worker the time that its work can take, and never asks it what it has already answered."""

import math
import queue
import socket
import struct
import subprocess
import sys

import pytest

from llmrun.cluster.relay import relay, step_deadline
from llmrun.cluster.relay.known_answers import KnownAnswers
from llmrun.cluster.relay.step_deadline import StepDeadline, Work
from llmrun.errors import LostWorkerError, StalledError
from llmrun.rpc import frames
from llmrun.rpc.protocol import BARE_HELLO, Command
from llmrun.system.sockets import split_endpoint
from llmrun.types.workers import RelayConfig, Worker

TOKEN = Work(graphs=1, input_bytes=20_000)


def test_a_stalled_token_is_noticed_soon_and_a_long_prefill_gets_its_time():
    deadline = StepDeadline()
    assert deadline.deadline_s(TOKEN) >= 60  # the first step compiles kernels
    deadline.observe(TOKEN, 0.1)
    assert 8 < deadline.deadline_s(TOKEN) < 10
    assert deadline.deadline_s(Work(graphs=1, input_bytes=512 * 20_000)) > 512 * 0.1
    assert deadline.deadline_s(Work(fresh_bytes=20 * 10**9)) > 200


def test_a_few_slow_steps_dont_lengthen_the_deadline():
    deadline = StepDeadline()
    deadline.observe(TOKEN._replace(fresh_bytes=10**9), 50)  # the first step, which pages the weights in
    for seconds in (0.1, 50, 0.1):
        deadline.observe(TOKEN, seconds)
    assert deadline.deadline_s(TOKEN) < 10


@pytest.fixture
def ends(monkeypatch):
    """Plays llama.cpp and a plain worker, which have greeted each other through a relay, and gives its failures."""
    monkeypatch.setattr(relay, "_TICK_S", 0.01)
    monkeypatch.setattr(step_deadline, "OTHER_WORK_S", math.inf)
    failures = queue.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker = Worker("den", f"127.0.0.1:{listener.getsockname()[1]}", ())
        (relayed,) = relay.Relay([worker], RelayConfig("", "", patience=1), failures.put).workers
        with socket.create_connection(split_endpoint(relayed.relay_address), 60) as ggml:
            ggml.sendall(frames.hello())
            with listener.accept()[0] as far, ggml.makefile("rb") as answers:
                assert far.recv(100) == frames.hello()
                with_cache = BARE_HELLO[:3] + b"\x01"
                far.sendall(frames.answer(with_cache + b"R" * 24))
                assert frames.read_answer(answers) == with_cache + bytes(24)  # RDMA would go round the relay
                monkeypatch.setattr(step_deadline, "OTHER_WORK_S", 0.1)
                yield ggml, far, failures


def test_an_idle_worker_may_be_silent_but_not_one_that_owes_an_answer(ends):
    ggml, _, failures = ends
    with pytest.raises(queue.Empty):
        failures.get(timeout=0.5)
    ggml.sendall(frames.request(Command.DEVICE_COUNT))
    failure = failures.get(timeout=60)
    assert isinstance(failure, StalledError) and "Worker den gave no answer" in str(failure)


def test_a_worker_that_reads_nothing_is_noticed(ends):
    ggml, _, failures = ends
    ggml.sendall(frames.request(Command.SET_TENSOR, bytes(frames.TENSOR_HEAD_BYTES + 2**25)))
    assert isinstance(failures.get(timeout=60), StalledError)


@pytest.mark.parametrize(("sent", "cause"), [(b"", "closed the connection"), (b"?", "wasn't asked for")])
def test_an_idle_worker_that_leaves_or_babbles_is_lost_at_once(ends, sent, cause):
    _, far, failures = ends
    far.sendall(sent)
    far.shutdown(socket.SHUT_WR)
    failure = failures.get(timeout=60)
    assert isinstance(failure, LostWorkerError) and failure.worker == "den" and cause in str(failure)


def test_an_answer_of_an_absurd_length_is_not_read(ends, monkeypatch):
    ggml, far, failures = ends
    monkeypatch.setattr(step_deadline, "OTHER_WORK_S", math.inf)
    ggml.sendall(frames.request(Command.DEVICE_COUNT))
    far.recv(100)
    far.sendall(frames.LENGTH.pack(2**60))
    assert "something other than ggml's RPC" in str(failures.get(timeout=60))


def test_another_process_cannot_use_the_relays_port():
    (relayed,) = relay.Relay([Worker("den", "127.0.0.1:1", ())], RelayConfig("", "", 1), pytest.fail).workers
    script = f"import socket; print(socket.create_connection({split_endpoint(relayed.relay_address)}, 60).recv(1))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"b''"


def tensor(op=0, rows=1, buffer=0):
    return struct.pack("<12xQ4I4II240x", buffer, 8, rows, 1, 1, 4, 32, 32 * rows, 32 * rows, op)


def test_only_an_operation_that_never_needed_more_memory_is_sized_without_asking():
    def request(op, rows):
        return Command.GET_ALLOC_SIZE, frames.DEVICE_INDEX.pack(0) + tensor(op, rows)

    known = KnownAnswers()
    for op, rows, size_bytes in [(1, 512, 32 * 512), (1, 1, 32), (2, 512, 10**6), (2, 1, 32)]:
        known.learn(*request(op, rows), frames.SIZE.pack(size_bytes))
    assert [known.recall(*request(op, 7)) for op in (1, 2, 3)] == [frames.SIZE.pack(0), None, None]
    known.learn(*request(2, 64), frames.SIZE.pack(32 * 64 + 5))  # as attention needs in an empty cache
    assert known.size_at_any_depth(request(2, 64)[1]) == frames.SIZE.pack(32 * 64 + 10**6 - 32 * 512)


def test_a_copy_is_known_by_its_buffers_until_another_is_allocated():
    there, back = ((Command.COPY_TENSOR, tensor(buffer=a) + tensor(buffer=b)) for a, b in ((1, 2), (2, 1)))
    known = KnownAnswers()
    known.learn(*there, b"\x01")
    assert (known.recall(*there), known.recall(*back)) == (b"\x01", None)
    known.learn(Command.ALLOC_BUFFER, b"", b"")
    assert known.recall(*there) is None

import socket

import pytest

from llmrun import ArgumentError, WorkerError
from llmrun.rpc.probe import probe
from llmrun.system.sockets import split_endpoint
from tests.support.sockets import answering, closed_port, hello


def test_real_workers_answer_with_their_memory(workers):
    found = probe([worker.address for worker in workers])
    assert [worker.name for worker in found] == [worker.address for worker in workers]
    assert all(0 < free <= total for worker in found for free, total in worker.memory_bytes)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (hello(9, 0, 0), "version 9.0.0, and this build 10.0.2"),
        (hello(10, 0, 1), "version 10.0.1"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "something other than"),
        (b"", "closed the connection"),
        (None, "did not answer in time"),
    ],
)
def test_an_impostor_is_named_with_the_cause(reply, cause):
    with answering(reply) as address, pytest.raises(WorkerError, match=f"{address} .*{cause}"):
        probe([address], deadline_s=1)


def test_every_failed_worker_is_named(workers):
    first, second = closed_port(), closed_port()
    with pytest.raises(WorkerError, match=f"{first} refused.*\n.*{second} refused"):
        probe([first, workers[0].address, second])


def test_a_worker_in_use_is_busy(workers):
    address = workers[0].address
    with socket.create_connection(split_endpoint(address)), pytest.raises(WorkerError, match=f"{address} .*busy"):
        probe([address], deadline_s=0.5)


def test_one_worker_under_two_names_is_refused(workers):
    address = workers[0].address
    with pytest.raises(ArgumentError, match="same worker"):
        probe([address.replace("127.0.0.1", "localhost"), address], deadline_s=0.5)

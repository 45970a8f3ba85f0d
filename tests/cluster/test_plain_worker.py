"""A plain worker refuses bad flags and taken ports, and outlives crashes of ggml's server."""

import pytest

from llmrun.rpc.probe import probe_each
from llmrun.types.workers import Worker
from tests.support.processes import is_gone, run_cli, running_worker, wait_until


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--insecure", "--listen", "127.0.0.1:0"], "--insecure is for --plain"),
        (["--plain", "--memory", "1G", "--listen", "127.0.0.1:0"], "has no --memory"),
        (["--name", "../up", "--listen", "127.0.0.1:0"], "can't name a machine"),
        (["--plain", "--listen", "0.0.0.0:0"], "--insecure"),
        (["--plain", "--listen", "50052"], "HOST:PORT"),
        (["--plain", "--listen", "127.0.0.1:0", "--device", "CUDA9"], "no device 'CUDA9'"),
        (["--plain", "--threads", "0"], "--threads must be"),
    ],
)
@pytest.mark.slow
def test_a_wrong_call(flags, message):
    result = run_cli("worker", *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_taken_port_is_reported(workers):
    result = run_cli("worker", "--plain", "--listen", workers[0].address)
    assert (result.returncode, "Can't listen" in result.stderr) == (1, True)


@pytest.mark.posix  # On Windows, a venv's Python is a launcher, with the worker as its child.
def test_a_worker_survives_its_servers_crash_and_takes_it_along_when_killed():
    with running_worker() as worker:
        first = worker.child()
        first.kill()
        wait_until(lambda: is_gone(first.pid) and isinstance(probe_each([worker.address])[0], Worker))
        second = worker.child().pid
        worker.process.kill()
        wait_until(lambda: is_gone(second))

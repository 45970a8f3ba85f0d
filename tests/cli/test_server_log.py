"""No request waits for the server's log, or fails with it."""

import logging
import shutil
import threading

import pytest

from llmrun import ArgumentError
from llmrun.cli import server_log
from tests.support.processes import wait_until

LOG = logging.getLogger("llmrun.requests")


@pytest.fixture(autouse=True)
def level(caplog):
    caplog.set_level(logging.INFO, "llmrun")


def test_the_file_may_be_moved_or_lost(tmp_path, capfd):
    path = tmp_path / "logs/server.log"
    with pytest.raises(ArgumentError, match="can't be written"), server_log.server_log(str(path)):
        pass
    path.parent.mkdir()
    with server_log.server_log(str(path)):
        path.rename(tmp_path / "rotated.log")
        LOG.info("first \x1b")
        wait_until(lambda: path.exists() and path.read_text().endswith(" first \\x1b\n"))
        shutil.rmtree(path.parent)
        LOG.info("second")
    assert " second\n" in capfd.readouterr().err


def test_standard_error_that_nobody_reads_holds_up_neither_the_caller_nor_the_file(tmp_path, monkeypatch):
    is_read = threading.Event()
    monkeypatch.setattr(server_log, "_write_to_standard_error", lambda _: is_read.wait())
    monkeypatch.setattr(server_log, "_MOST_WAITING_LINES", 2)
    with server_log.server_log(str(tmp_path / "log")):
        for number in range(10):
            LOG.info("line %d", number)
            wait_until(lambda number=number: (tmp_path / "log").read_text().endswith(f"line {number}\n"))
        is_read.set()

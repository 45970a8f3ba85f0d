"""Runs llmrun's commands as a user would."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import httpx
import psutil

LLMRUN = (sys.executable, "-m", "llmrun")


def run_cli(*args, env=None, input="", cwd=None):
    environment = {**os.environ, **(env or {})}
    command = [*LLMRUN, *map(str, args)]
    return subprocess.run(command, env=environment, input=input, cwd=cwd, capture_output=True, text=True, timeout=280)


def wait_until(condition, seconds=30):
    """It asks less often as the wait grows, since asking takes the processor from what is waited for."""
    started_at = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - started_at
        assert waited_s < seconds, "the condition never held"
        time.sleep(min(0.1, max(0.01, waited_s / 10)))
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Daemon:
    process: subprocess.Popen
    address: str
    lines: list  # of its standard error so far

    @property
    def url(self):
        return f"http://{self.address}"

    @property
    def log(self):
        return "".join(self.lines)

    def child(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children()):
                process.kill()
        self.process.wait()


@contextlib.contextmanager
def _running(*args):
    lines = queue.SimpleQueue()
    with subprocess.Popen([*LLMRUN, *map(str, args)], stderr=subprocess.PIPE, text=True) as process:
        daemon = Daemon(process, "", [])

        def read():
            for line in process.stderr:
                daemon.lines.append(line)
                lines.put(line)
            lines.put("")

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            seen = ""
            while not (match := re.search(r"Listening on (?:http://)?([\d.]+:\d+)", seen)):
                line = lines.get(timeout=120)
                assert line, f"it ended before it listened: {seen}"
                seen += line
            daemon.address = match[1]
            yield daemon
        finally:
            daemon.kill()
            reader.join()


def running_worker(listen="127.0.0.1:0", device="CPU"):
    return _running("worker", "--plain", "--listen", listen, "--threads", 1, "--device", device)


@contextlib.contextmanager
def running_server(*args, wait=True):
    with _running("serve", *args, "--port", 0) as server:
        if wait:
            with httpx.Client() as client:  # making one takes 35 ms
                wait_until(lambda: client.get(f"{server.url}/health").status_code == 200, 120)
        yield server

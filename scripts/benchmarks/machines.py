"""Stand-ins for other machines that can be paired with, killed, frozen and cut off. All are on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.emulated_link import Cable, Link, relay
from benchmarks.workers import NEAR
from llmrun.cluster.client.pair import pair
from llmrun.errors import Error


class Machine:
    """A one-thread worker with a home of its own. It keeps its port when it is started again."""

    def __init__(self, home: Path, flags: Sequence[str]) -> None:
        self.home, self._flags, self.cable = home, flags, Cable()
        self.log_path = home / "log"
        self.port = 0
        self.name = self.address = self.code = ""  # the address leads through its cable
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        return self.log_path.read_text()

    def start(self) -> None:
        command = [sys.executable, "-m", "llmrun", "worker", "--listen", f"127.0.0.1:{self.port}", *self._flags]
        with self.log_path.open("wb") as log:
            self._process = process = subprocess.Popen(
                [*command, "--threads", "1"],
                stdout=log,
                stderr=log,
                env={**os.environ, "LLMRUN_HOME": str(self.home)},
            )
        last = "" if "--plain" in self._flags else r"llmrun pair (\w+)\n"
        while not (match := re.search(rf"(?s)Listening on [\d.]+:(\d+).*\n{last}", self.log)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
                raise Error(f"A worker did not start: {self.log}")
        self.port, self.code = int(match[1]), match[2] if last else ""

    def processes(self) -> list[psutil.Process]:
        """The worker's own, then its children."""
        if not self._process or self._process.poll() is not None:
            return []
        own = psutil.Process(self._process.pid)
        return [own, *own.children(recursive=True)]

    def servers(self) -> list[psutil.Process]:
        """Its ggml processes, the oldest first."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * ("llmrun.cluster.worker.rpc_server" in process.cmdline())
        return sorted(found, key=psutil.Process.create_time)

    def send(self, number: signal.Signals) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        if self._process:
            self._process.wait()

    def heal(self) -> None:
        self.cable.whole.set()
        self.send(signal.SIGCONT)
        if not self.processes():
            self.start()


@contextlib.contextmanager
def machine(
    name: str | None, *flags: str, link: Link = NEAR, paired: bool = True, device: str = "CPU"
) -> Iterator[Machine]:
    """With no name, a plain worker. The pairing is kept in this process's LLMRUN_HOME."""
    with tempfile.TemporaryDirectory(prefix="llmrun-") as home:
        started = Machine(Path(home), [*(("--name", name) if name else ("--plain",)), "--device", device, *flags])
        try:
            started.start()
            with relay(started.port, link, started.cable) as port:
                started.address = f"127.0.0.1:{port}"
                started.name = pair(started.code, started.address).name if name and paired else name or started.address
                yield started
        finally:
            started.kill()


@contextlib.contextmanager
def own_home() -> Iterator[None]:
    """So that the user's own pairings are neither used nor changed."""
    before = os.environ.get("LLMRUN_HOME")
    with tempfile.TemporaryDirectory(prefix="llmrun-") as home:
        os.environ["LLMRUN_HOME"] = home
        try:
            yield
        finally:
            del os.environ["LLMRUN_HOME"]
            os.environ.update({} if before is None else {"LLMRUN_HOME": before})

"""Emulates other machines on loopback, as workers that can be paired with, killed, frozen and cut off."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.emulated_link import Cable, Link, relay
from benchmarks.pacing import Pace, environment
from benchmarks.workers import NEAR
from llmrun.cluster.client.pair import pair
from llmrun.errors import Error
from llmrun.store.records import Record, models_folder

_POLL_S = 0.02


class Machine:
    """Owns a one-thread worker process with its own LLMRUN_HOME. The worker keeps its port if it is started again."""

    def __init__(self, home: Path, flags: Sequence[str], pace: Pace | None = None) -> None:
        self.home = home
        self.cable = Cable()
        self.log_path = home / "log"
        self.port = 0  # where the worker itself listens, once it has started
        self.address = ""  # where clients reach it over the emulated link
        self.name = ""  # what a placement calls it
        self.code = ""  # its pairing code, unless it is a plain worker
        self._flags = flags
        self._pace = pace
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        return self.log_path.read_text()

    def start(self) -> None:
        """Starts the worker, and waits until it has printed its port and its pairing code. Raises if it exits."""
        command = [sys.executable, "-m", "llmrun", "worker", "--listen", f"127.0.0.1:{self.port}", *self._flags]
        command += ["--threads", "1"]
        variables = {**environment(self._pace), "LLMRUN_HOME": str(self.home)}
        with self.log_path.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)

        pattern = r"(?s)Listening on [\d.]+:(?P<port>\d+).*\n"
        if "--plain" not in self._flags:
            pattern += r"llmrun pair (?P<code>\w+)\n"
        while not (match := re.search(pattern, self.log)):
            try:
                self._process.wait(_POLL_S)
            except subprocess.TimeoutExpired:
                continue
            raise Error(f"A worker did not start: {self.log}")
        self.port = int(match["port"])
        self.code = match.groupdict().get("code", "")

    def processes(self) -> list[psutil.Process]:
        """Returns the worker's process and then its descendants, or nothing if it isn't running."""
        if not self._process or self._process.poll() is not None:
            return []
        own = psutil.Process(self._process.pid)
        return [own, *own.children(recursive=True)]

    def servers(self) -> list[psutil.Process]:
        """Returns the processes that run ggml's RPC server, the oldest first."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "llmrun.cluster.worker.rpc_server" in process.cmdline():
                    found.append(process)
        return sorted(found, key=psutil.Process.create_time)

    def send(self, number: signal.Signals) -> None:
        """Sends a signal to all its processes."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._process:
            self._process.wait()

    def heal(self) -> None:
        """Undoes a cut link, a freeze or a kill."""
        self.cable.whole.set()
        self.send(signal.SIGCONT)
        if not self.processes():
            self.start()


@contextlib.contextmanager
def machine(
    name: str | None,
    *flags: str,
    link: Link = NEAR,
    paired: bool = True,
    device: str = "CPU",
    pace: Pace | None = None,
    stored_model: Path | None = None,
) -> Iterator[Machine]:
    """Starts a worker behind an emulated link. If `name` is None it is a plain worker.

    A named worker is paired with unless `paired` is false. The pairing is stored in this process's LLMRUN_HOME.
    With a `pace`, it takes as long as that device would. A `stored_model` is in its own model store from the start.
    """
    kind_flags = ["--name", name] if name else ["--plain"]
    with tempfile.TemporaryDirectory(prefix="llmrun-") as home:
        started = Machine(Path(home), [*kind_flags, "--device", device, *flags], pace)
        if stored_model:
            _store(stored_model, started.home)
        try:
            started.start()
            with relay(started.port, link, started.cable) as port:
                started.address = f"127.0.0.1:{port}"
                if name and paired:
                    started.name = pair(started.code, started.address).name
                else:
                    started.name = name or started.address
                yield started
        finally:
            started.kill()


@contextlib.contextmanager
def own_home() -> Iterator[None]:
    """Sets LLMRUN_HOME to a temporary folder, so that the user's own pairings are neither used nor changed."""
    with tempfile.TemporaryDirectory(prefix="llmrun-") as home, home_at(Path(home)):
        yield


def _store(model: Path, home: Path) -> None:
    """Puts a GGUF into the model store of that LLMRUN_HOME, as a hard link where the file system allows one."""
    with home_at(home):
        own_file = models_folder() / model.name
        own_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            own_file.hardlink_to(model.resolve())
        except OSError:
            shutil.copyfile(model, own_file)
        Record(f"benchmarks/{model.stem}", quant="unknown", default=True, files=[str(own_file)], inputs=[]).save()


@contextlib.contextmanager
def home_at(home: Path) -> Iterator[None]:
    """Sets LLMRUN_HOME to that folder, for this process and for those that it starts meanwhile."""
    before = os.environ.get("LLMRUN_HOME")
    os.environ["LLMRUN_HOME"] = str(home)
    try:
        yield
    finally:
        if before is None:
            del os.environ["LLMRUN_HOME"]
        else:
            os.environ["LLMRUN_HOME"] = before

"""Starts the servers that the benchmarks compare, each on a free loopback port."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from llmrun.errors import Error
from llmrun.system.machine import default_threads

_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    """Describes a running server that has loaded its model."""

    name: str
    port: int
    process: psutil.Process

    def memory_bytes(self) -> int:
        """Returns the resident memory of all its processes. A page that several of them share counts in each."""
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True)))


def llmrun(
    models: Path | Sequence[Path], flags: Sequence[str], source: Path | None = None, python: Path | None = None
) -> contextlib.AbstractContextManager[Server]:
    """Runs `llmrun serve` without the user's paired workers.

    With `source`, it is the llmrun in that folder, and with `python` that of another environment.
    """
    paths = map(str, [models] if isinstance(models, Path) else models)
    return _running(
        "llmrun", [str(python or sys.executable), "-m", "llmrun", "serve", *paths, "--local", *flags], source
    )


def llama_server(
    programs: Path, model: Path, flags: Sequence[str], *, match_llmrun: bool = True
) -> contextlib.AbstractContextManager[Server]:
    """Runs the llama-server in `programs`. With `match_llmrun`, its KV cache is set up like llmrun's."""
    # Unified KV is its default until -np is given. Its copy of old prompts in RAM would cost it time and memory here.
    cache_flags = ["--kv-unified", "--cache-ram", "0"] if match_llmrun else []
    return _running("llama-server", [str(programs / "llama-server"), "-m", str(model), *cache_flags, *flags])


def bindings_server(model: Path) -> contextlib.AbstractContextManager[Server]:
    """Runs llama-cpp-python's server, with flags in place of the defaults that would be unfair to it."""
    flags = ["--n_threads", str(default_threads())]  # by default it takes half the cores
    flags += ["--n_ctx", "8192"]  # by default the long prompt doesn't fit
    flags += ["--interrupt_requests", "false"]  # by default a new request cuts the running stream off
    flags += ["--verbose", "false"]
    flags += ["--n_gpu_layers", "-1"]  # by default it leaves a GPU idle
    start = (
        "import llmrun.native, runpy; runpy.run_module('llama_cpp.server', run_name='__main__')"  # on llmrun's build
    )
    return _running("llama-cpp-python", [sys.executable, "-c", start, "--model", str(model), *flags])


@contextlib.contextmanager
def _running(name: str, command: list[str], source: Path | None = None) -> Iterator[Server]:
    """Yields the server once it is healthy, and kills it afterwards. Raises with its log if it doesn't start.

    With `source`, the server and its children import from that folder first.
    """
    # llmrun would otherwise find an earlier run's prompts on the disk, and write there during another server's lap.
    variables = {**os.environ, "LLMRUN_DISK_CACHE": "off"}
    if source:
        variables["PYTHONPATH"] = str(source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log, cwd=source, env=variables
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Error(f"{name} did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield Server(name, port, psutil.Process(process.pid))
        finally:
            process.kill()


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        # llama-cpp-python lacks the route, and listens once loaded.
        return connection.getresponse().status in (200, 404)
    return False

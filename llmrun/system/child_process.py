"""Child processes for all that touches llama.cpp, which calls abort() where other libraries return an error.

Both ends are here. They exchange pickled values over the child's standard input and output.
"""

import collections
import contextlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from llmrun.errors import EngineError, Error, KilledError
from llmrun.system.interruptible import next_of

VERBOSE_VARIABLE = "_LLMRUN_VERBOSE"

_GREETING = b"llmrun child\n"

_log = logging.getLogger("llmrun.llama")


class Child:
    """The parent's end. The child ends when its standard input closes, so it can't outlive the parent."""

    def __init__(self, module: str) -> None:
        env = {
            "GGML_NO_BACKTRACE": "1",  # or ggml starts gdb before it aborts
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle pool would only cost memory
            # -P keeps the working folder's files from shadowing modules; this keeps an uninstalled llmrun importable.
            "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _uninstalled_root()))),
        }
        if _log.isEnabledFor(logging.DEBUG):
            env[VERBOSE_VARIABLE] = "1"
        python, flags = sys.executable, 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW  # a console of its own, which the parent's Ctrl-C doesn't reach
            if sys.prefix != sys.base_prefix:  # a venv's python.exe only starts the real one, under another process id
                python, env["__PYVENV_LAUNCHER__"] = getattr(sys, "_base_executable", python), python
        self._process = subprocess.Popen(
            [python, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the parent to interpret
            creationflags=flags,
        )
        self.pid = self._process.pid
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._last_lines: collections.deque[str] = collections.deque(maxlen=6)
        self._log_reader = _start_thread(self._read_log)
        _start_thread(self._write)

    def send(self, message: object) -> None:
        """Never blocks, and is safe in a finaliser."""
        self._outbox.put(message)

    def messages(self) -> Iterator[Any]:
        """Until the child ends."""
        assert self._process.stdout
        with self._process.stdout as stream:
            for line in stream:  # whatever Python's start-up printed comes first, such as a sitecustomize's banner
                if line.endswith(_GREETING):
                    yield from _read(stream)

    def stop(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        self._process.wait()

    def was_killed(self) -> bool:
        """By a signal from outside, as opposed to a fault of its own."""
        return -self._process.wait() in (9, signal.SIGTERM)

    def cause_of_death(self) -> str:
        """Waits for the child's end, and gives it as the rest of a sentence about it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        self._log_reader.join(1)
        code = self._process.wait()
        if self.was_killed():
            return f"was killed by {signal.Signals(-code).name} (by a person, or by the system for lack of memory)."
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"{how}." + "".join(f"\n  {line}" for line in list(self._last_lines))

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stream:
            while (message := self._outbox.get()) is not None:
                _write(stream, message)

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            for raw in stream:
                if line := raw.decode(errors="replace").rstrip():
                    self._last_lines.append(line[:400])
                    _log.debug("%s", line)


def call(module: str, purpose: str, argument: object, on_progress: Callable[[Any], None] | None = None) -> Any:
    """Runs a module that ends in `answer(function)`, and returns or raises what the function does."""
    child = Child(module)
    inbox: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()

    def forward() -> None:  # on Windows, Ctrl-C doesn't interrupt a read
        try:
            for message in child.messages():
                inbox.put(message)
        finally:
            inbox.put(None)

    try:
        child.send((argument,))
        _start_thread(forward)
        while message := next_of(inbox):
            kind, value = message
            if kind == "result":
                return value
            if kind == "error":
                raise value
            if on_progress:
                on_progress(value)
        cause = child.cause_of_death()
        raise (KilledError if child.was_killed() else EngineError)(f"The process that {purpose} {cause}")
    finally:
        child.stop()


class Parent:
    """The child's end. Make it first of all: it takes standard output away from stray prints."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        with Path(os.devnull).open("rb") as nothing:  # on Windows, a DLL can't load while standard input is being read
            os.dup2(nothing.fileno(), 0)
        self._out.write(_GREETING)
        self.on_arrival: Callable[[Any], None] | None = None  # sees each message at once, however many are queued
        self._lock = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _start_thread(self._read)
        _start_thread(self._watch)

    def receive(self) -> Any:
        return self._inbox.get()

    def send(self, message: object) -> None:
        with self._lock:
            _write(self._out, message)

    def _read(self) -> None:
        try:
            for message in _read(self._in):
                if self.on_arrival:
                    self.on_arrival(message)
                self._inbox.put(message)
        except BaseException:
            traceback.print_exc()
            leave(1)
        leave()

    def _watch(self) -> None:
        """A fork of the parent keeps the pipe open after the parent's death."""
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(1)
        leave()


def answer(function: Callable[[Any, Callable[[Any], None]], object]) -> NoReturn:
    """The child's side of `call`. The function gets the argument, and a callable that reports progress."""
    parent = Parent()
    (argument,) = parent.receive()
    try:
        parent.send(("result", function(argument, lambda value: parent.send(("progress", value)))))
    except Error as error:
        parent.send(("error", error))
    leave()


def leave(status: int = 0) -> NoReturn:
    """Skips clean-up, which could wait on a native call or a worker that never answers."""
    os._exit(status)


def _uninstalled_root() -> str | None:
    root = Path(__file__).parents[2]
    return None if root.name in ("site-packages", "dist-packages") else str(root)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"llmrun{target.__name__}", daemon=True)
    thread.start()
    return thread


def _write(stream: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8, "little") + data)
    stream.flush()


def _read(stream: IO[bytes]) -> Iterator[Any]:
    while len(header := stream.read(8)) == 8:
        size = int.from_bytes(header, "little")
        if len(data := stream.read(size)) < size:
            return
        yield pickle.loads(data)

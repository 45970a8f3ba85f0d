"""Runs child processes for all that touches llama.cpp, which calls abort() where other libraries return an error.

Both ends are here: the parent holds a `Child`, and the child holds a `Parent`. A child is started with `python -m`, so
a user's script needs no main guard. The two exchange pickled values over the child's standard input and output, each
after its length. A child exits when its input closes or its parent changes, so it doesn't survive even a SIGKILL of
the parent. For one call with one result, the parent uses `call` and the child `answer`.
"""

import collections
import contextlib
import logging
import math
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

_GREETING = b"llmrun child\n"  # marks where the child's messages begin
_LENGTH_BYTES = 8
_SIGKILL = 9  # Windows' `signal` module lacks the name

# How much of a child's log is kept, to quote if it dies.
_KEPT_LOG_LINES = 6
_KEPT_LINE_CHARACTERS = 400

_EXIT_WAIT_S = 5  # for a child that has closed its output to exit by itself
_LOG_WAIT_S = 1  # for a dead child's last lines
_PARENT_CHECK_S = 1

_log = logging.getLogger("llmrun.llama")


class Child:
    """The parent's handle on a child process, which starts at once and runs `python -m module`.

    It owns the process, a thread that writes to it, and a thread that passes its standard error to the log. Any thread
    may call `send` and `stop`. Only one may read `messages`.
    """

    def __init__(self, module: str) -> None:
        env = {
            "GGML_NO_BACKTRACE": "1",  # or ggml starts gdb before it aborts
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages for large buffers, which a CPU reads faster
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle pool would only cost memory
            # -P keeps the working folder's files from shadowing modules; this keeps an uninstalled llmrun importable.
            "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _uninstalled_root()))),
        }
        if folders := env.get("LD_LIBRARY_PATH"):
            # An empty entry, as `LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH` leaves, means the working folder.
            env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders.split(os.pathsep)))
        if _log.isEnabledFor(logging.DEBUG):
            env[VERBOSE_VARIABLE] = "1"
        python = sys.executable
        creation_flags = 0
        if sys.platform == "win32":
            creation_flags = subprocess.CREATE_NO_WINDOW  # a console of its own, out of reach of Ctrl-C
            if sys.prefix != sys.base_prefix:  # a venv's python.exe only starts the real one, under another process id
                env["__PYVENV_LAUNCHER__"] = python
                python = getattr(sys, "_base_executable", python)
        self._process = subprocess.Popen(
            [python, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the parent to interpret
            creationflags=creation_flags,
        )
        self.pid = self._process.pid
        self._send_queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LOG_LINES)
        self._log_reader = _start_thread(self._read_log)
        _start_thread(self._write_messages)

    def send(self, message: object) -> None:
        """Queues a message, which must not be None. It never blocks, and is safe in a finaliser."""
        self._send_queue.put(message)

    def messages(self) -> Iterator[Any]:
        """Yields the child's messages until it ends."""
        assert self._process.stdout
        with self._process.stdout as stream:
            for line in stream:  # whatever Python's start-up printed comes first, such as a sitecustomize's banner
                if line.endswith(_GREETING):
                    yield from _read(stream)

    def kill(self) -> None:
        """Kills the child without waiting for its end. Someone must still call `stop`."""
        self._process.kill()

    def stop(self) -> None:
        """Kills the child and waits for its end. It may be called again."""
        self._send_queue.put(None)  # ends the writing thread
        self._process.kill()
        self._process.wait()

    def was_killed(self) -> bool:
        """Waits for the child's end, and returns whether a signal from outside caused it, and not its own fault."""
        return -self._process.wait() in (_SIGKILL, signal.SIGTERM)

    def cause_of_death(self) -> str:
        """Waits for the child's end, and returns the cause as the rest of a sentence: "exited with status 1"."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        self.stop()
        self._log_reader.join(_LOG_WAIT_S)
        code = self._process.wait()
        if self.was_killed():
            return f"was killed by {signal.Signals(-code).name} (by a person, or by the system for lack of memory)."
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"{how}." + "".join(f"\n  {line}" for line in list(self._last_lines))

    def _write_messages(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stream:
            while (message := self._send_queue.get()) is not None:
                _write(stream, message)

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            for raw in stream:
                if line := raw.decode(errors="replace").rstrip():
                    self._last_lines.append(line[:_KEPT_LINE_CHARACTERS])
                    _log.debug("%s", line)


def call(
    module: str,
    purpose: str,
    argument: object,
    on_progress: Callable[[Any], None] | None = None,
    timeout_s: float = math.inf,
) -> Any:
    """Runs a module that ends in `answer(function)` as a child, and returns or raises what the function does.

    If the child dies, or sends nothing for `timeout_s`, raises EngineError or KilledError with a message that begins
    "The process that {purpose}".
    """
    child = Child(module)
    inbox: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()

    # A thread does the reading, since on Windows Ctrl-C doesn't interrupt a read.
    def forward() -> None:
        try:
            for message in child.messages():
                inbox.put(message)
        finally:
            inbox.put(None)

    try:
        child.send((argument,))  # in a tuple, since the argument may be None
        _start_thread(forward)
        while message := next_of(inbox, timeout_s):
            kind, value = message
            if kind == "result":
                return value
            if kind == "error":
                raise value
            if on_progress:
                on_progress(value)
        cause = child.cause_of_death()
        error_type = KilledError if child.was_killed() else EngineError
        raise error_type(f"The process that {purpose} {cause}")
    except TimeoutError:
        raise EngineError(f"The process that {purpose} gave no answer in {timeout_s:g} seconds.") from None
    finally:
        child.stop()


class Parent:
    """A child process's handle on its parent. Make it first of all, since it sends stray prints to standard error.

    It owns a thread that reads the parent's messages, and one that watches the parent. Either ends the process when
    the parent is gone. Any thread may call `send`.
    """

    def __init__(self) -> None:
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        with Path(os.devnull).open("rb") as nothing:  # on Windows, a DLL can't load while standard input is being read
            os.dup2(nothing.fileno(), 0)
        self._out.write(_GREETING)
        # Called on the reading thread with each message as it arrives, however many wait for `receive`.
        self.on_arrival: Callable[[Any], None] | None = None
        self._lock = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _start_thread(self._read_messages)
        _start_thread(self._watch_parent)

    def receive(self) -> Any:
        """Waits for the parent's next message, and returns it."""
        return self._inbox.get()

    def send(self, message: object) -> None:
        """Writes a message to the parent. It blocks while the pipe is full."""
        with self._lock:
            _write(self._out, message)

    def _read_messages(self) -> None:
        try:
            for message in _read(self._in):
                if self.on_arrival:
                    self.on_arrival(message)
                self._inbox.put(message)
        except BaseException:
            traceback.print_exc()
            leave(1)
        leave()

    def _watch_parent(self) -> None:
        """Exits when the parent dies. The end of the input won't show that if a fork of the parent holds the pipe."""
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_S)
        leave()


def answer(function: Callable[[Any, Callable[[Any], None]], object]) -> NoReturn:
    """Runs the child's side of `call`, and exits. `function` gets the argument and a callable to report progress."""
    parent = Parent()
    (argument,) = parent.receive()

    def report_progress(value: Any) -> None:
        parent.send(("progress", value))

    try:
        parent.send(("result", function(argument, report_progress)))
    except Error as error:
        parent.send(("error", error))
    leave()


def leave(status: int = 0) -> NoReturn:
    """Exits at once. It skips clean-up, which could wait on a native call or a worker that never answers."""
    os._exit(status)


def _uninstalled_root() -> str | None:
    """Returns the folder that holds the llmrun package, unless that is where Python looks anyway."""
    root = Path(__file__).parents[2]
    return None if root.name in ("site-packages", "dist-packages") else str(root)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"llmrun{target.__name__}", daemon=True)
    thread.start()
    return thread


def _write(stream: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
    stream.flush()


def _read(stream: IO[bytes]) -> Iterator[Any]:
    """Yields messages until the stream ends. One that the writer's death cut short is dropped."""
    while len(header := stream.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
        size = int.from_bytes(header, "little")
        data = stream.read(size)
        if len(data) < size:
            return
        yield pickle.loads(data)

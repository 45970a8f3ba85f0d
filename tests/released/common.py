"""What these tests share. It stands apart from the other tests' helpers, so that those are free to change."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pexpect
import psutil

from tests.support.processes import run_cli, wait_until

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = Path(__file__).with_name("samples")
KINDS = {"<text>": (str,), "<int>": (int,), "<number>": (int, float), "<flag>": (bool,)}
KINDS["<any>"] = (str, int, float, bool, list, dict, type(None))


def lacks(actual, expected, at="$"):
    """What `actual` is missing, by path. It may have more keys and more items. A key of KINDS is any such value."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return [
            fault
            for key, value in expected.items()
            for fault in (lacks(actual[key], value, f"{at}.{key}") if key in actual else [f"{at}.{key} is gone"])
        ]
    if isinstance(expected, list) and isinstance(actual, list):
        nearest = (
            min((lacks(item, each, f"{at}[]") for item in actual), key=len, default=[f"{at} is empty"])
            for each in expected
        )
        return [fault for faults in nearest for fault in faults]
    if isinstance(expected, str) and expected in KINDS:
        holds = type(actual) in KINDS[expected]
    else:
        holds = actual == expected and isinstance(actual, bool) == isinstance(expected, bool)
    return [] if holds else [f"{at} is {actual!r}, not {expected!r}"]


def cli(*args, status=0, **options):
    result = run_cli(*args, **options)
    assert result.returncode == status, result.stderr
    return result


def sample(name, **values):
    """A JSON sample, with these values in place of each @NAME@."""
    text = (SAMPLES / name).read_text(encoding="utf-8")
    for key, value in values.items():
        text = text.replace(f'"@{key}@"', json.dumps(value, default=str)).replace(
            f"@{key}@", json.dumps(str(value))[1:-1]
        )
    assert not re.search(r"@[A-Z_]+@", text), text
    return json.loads(text)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def converted_model(path):
    return put(path, gzip.decompress((SAMPLES / "converted.gguf.gz").read_bytes()))


def age(pieces):
    """A worker marks each piece of weights that it reads as used now. Gives what `reused` takes."""
    for piece in pieces:
        os.utime(piece, (1e9, 1e9))
    return {piece: piece.stat().st_ino for piece in pieces}


def reused(aged):
    """Those that were read since, and not written anew."""
    return {piece for piece, inode in aged.items() if piece.stat().st_ino == inode and piece.stat().st_mtime > 1e9}


@dataclass
class Worker:
    pid: int
    address: str
    code: str | None


@contextlib.contextmanager
def running_worker(*args, env, cwd=None, paired=True):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, "-m", "llmrun", "worker", *args]
        process = psutil.Popen(
            command, env=os.environ | env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )

        def printed(pattern):
            assert process.poll() is None, log.read_text()
            return re.search(pattern, log.read_text())

        try:
            address = wait_until(lambda: printed(r"Listening on (127\.0\.0\.1:\d+)\D"), 120)[1]
            code = wait_until(lambda: printed(r"llmrun pair ([a-z2-7]{40,})\n"))[1] if paired else None
            yield Worker(process.pid, address, code)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (process, *process.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


@contextlib.contextmanager
def chatting(*args, cwd):
    """Gives the terminal, and a function that enters a line and returns what is printed before the next prompt."""
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = ["-m", "llmrun", "chat", *map(str, args)]
    terminal = pexpect.spawn(sys.executable, command, env=env, cwd=cwd, encoding="utf-8", dimensions=(40, 400))
    terminal.delaybeforesend, terminal.timeout = None, 60

    def enter(keys):
        terminal.send(keys + "\r")
        terminal.expect_exact("\x1b[?2004l")  # bracketed paste is on only while the editor reads
        terminal.expect_exact("\x1b[?2004h")
        return re.sub(r"\x1b\[[\d;?]*\w|\r", "", terminal.before)

    try:
        terminal.expect_exact("\x1b[?2004h")
        yield terminal, enter
    finally:
        terminal.close(force=True)

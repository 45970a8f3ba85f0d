"""One-thread CPU workers behind slow links, which stand in for other machines."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence

from benchmarks.emulated_link import Link, relay
from llmrun.errors import Error

NEAR, WIFI, FAR = Link(1, 1000), Link(6, 200), Link(20, 200)


@contextlib.contextmanager
def workers(links: Sequence[Link]) -> Iterator[list[str]]:
    """Yields their addresses. They are new processes each time, since two alike differ in speed by some percent."""
    command = [sys.executable, "-m", "llmrun", "worker", "--plain", "--listen", "127.0.0.1:0", "--threads", "1"]
    with contextlib.ExitStack() as stack:
        addresses = []
        for link in links:
            process = stack.enter_context(
                subprocess.Popen([*command, "--device", "CPU"], stderr=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            line = process.stderr.readline() if process.stderr else ""
            if not (match := re.search(r"Listening on [\d.]+:(\d+)", line)):
                raise Error(f"A worker did not start: {line}")
            addresses.append(f"127.0.0.1:{stack.enter_context(relay(int(match[1]), link))}")
        yield addresses

import re
import sys

import pexpect
import pytest

from tests.support.processes import LLMRUN


class Terminal:
    def __init__(self, *args):
        self.child = pexpect.spawn(
            sys.executable, [*LLMRUN[1:], "chat", *map(str, args)], encoding="utf-8", timeout=60, dimensions=(40, 200)
        )
        self.child.delaybeforesend = None
        self.opening = self._prompt()

    def _prompt(self):
        self.child.expect_exact("\x1b[?2004h")  # the editor switches bracketed paste on when it starts to read
        return re.sub(r"\x1b\[[\d;?]*\w", "", self.child.before)

    def enter(self, keys, then=None):
        """What is printed before the next prompt."""
        self.child.send(keys + "\r")
        self.child.expect_exact("\x1b[?2004l")
        if then:
            then(self.child)
        return self._prompt()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    opened = []
    yield lambda *args: opened.append(Terminal(*args)) or opened[-1]
    for each in opened:
        each.child.close(force=True)

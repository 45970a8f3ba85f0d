"""Keeps escape sequences in untrusted text, such as a model's reply or a worker's name, from driving a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns the text with control characters spelt out. Tabs and newlines stay, and carriage returns are dropped."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)

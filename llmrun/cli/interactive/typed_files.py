"""Reads the paths that a user types or drops into the terminal, and the text of files and pipes."""

import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path

from llmrun.errors import ArgumentError

_MAX_FILE_BYTES = 2**24  # more than any context holds


def typed_path(command: str, text: str, example: str) -> Path:
    """Returns the path after a slash command, which may be quoted or escaped."""
    if not text:
        raise ArgumentError(f"{command} needs a file's name, such as `{command} {example}`.")
    path = Path(text.strip("\"'"))
    if sys.platform != "win32" and not os.path.lexists(path):  # a terminal escapes the name of a dropped file
        path = Path(re.sub(r"\\(.)", r"\1", str(path)))
    with contextlib.suppress(RuntimeError):  # there is no such user
        return path.expanduser()
    return path


def decoded(name: str, data: bytes) -> str:
    """Returns the text in bytes of UTF-8, UTF-16 or UTF-32, without the line breaks at its end."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().rstrip("\n")
    except UnicodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 text ({error}). Convert it, with iconv for one.") from None


def text_in(path: Path) -> str:
    """Returns a file's text. Raises ArgumentError for a file of another kind."""
    try:
        if not path.is_file():
            raise ArgumentError(f"{path} is {'a folder' if path.is_dir() else 'not there'}. Give a file's path.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ArgumentError(f"{path} is larger than any context. Send a part of it.")
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if data.startswith((b"%PDF-", b"PK\3\4")):
        raise ArgumentError(f"{path} is a PDF, an office document or an archive. Save its text, and send that.")
    return decoded(str(path), data)

"""Reads and writes the JSON files that llmrun stores. Each has a format version, and is written atomically."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_json(path: Path, version: int, content: Mapping[str, object], private: bool = False) -> None:
    """Writes a temporary file and renames it, so that a reader finds the old content or the new, never a part.

    A `private` file is readable by its owner alone from its first byte on.
    """
    path = path.resolve()  # so that a symbolic link is followed, and not replaced
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(0o600 if private else 0o666, exist_ok=False)
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            json.dump({"version": version, **content}, file, indent=2, ensure_ascii=False)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Returns a file's content without its version.

    Raises OSError, or ValueError with a message that continues a sentence after the file's name.
    """
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(content, dict) or "version" not in content:
        raise ValueError("was not written by llmrun: it has no version")
    if fault := version_fault(content.pop("version"), version):
        raise ValueError(fault)
    return content


def version_fault(found: object, version: int) -> str | None:
    """Returns None if the versions agree, and otherwise the fault as the rest of a sentence about the file."""
    if found == version:
        return None
    fix = "upgrade llmrun" if isinstance(found, int) and found > version else f"write the bare number {version}"
    return f"has format version {found!r}, and this llmrun reads version {version}; {fix}"

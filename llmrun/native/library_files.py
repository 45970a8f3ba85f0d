"""Says why a backend's library can't be loaded, which a release build of ggml keeps to itself."""

import ctypes
import sys
from pathlib import Path


def load_fault(folder: Path, backend: str) -> str | None:
    """Returns the system's reason not to load the backend of that name, or None if one of its libraries loads."""
    suffix = "dll" if sys.platform == "win32" else "so"
    fault = f"there is no library for it in {folder}"
    for path in sorted(folder.glob(f"*ggml-{backend}*.{suffix}")):
        try:
            ctypes.CDLL(str(path), winmode=0)  # Windows then searches as it does for ggml.
        except OSError as error:
            fault = str(error)
        else:
            return None
    return fault

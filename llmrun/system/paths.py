"""Says in which folders llmrun keeps its own state. LLMRUN_HOME moves all three.

It uses only the standard library, since set-up needs it before any package is installed.
"""

import os
import sys
from pathlib import Path


def data_folder() -> Path:
    """Returns the folder for what a user would miss, such as converted models and the chat history."""
    return _folder("data", "XDG_DATA_HOME", ".local/share", "Library/Application Support")


def config_folder() -> Path:
    """Returns the folder for what a user writes, such as presets."""
    return _folder("config", "XDG_CONFIG_HOME", ".config", "Library/Application Support")


def cache_folder() -> Path:
    """Returns the folder for what can be made again, such as sources and builds of llama.cpp."""
    return _folder("cache", "XDG_CACHE_HOME", ".cache", "Library/Caches")


def _folder(kind: str, xdg_variable: str, xdg_default: str, macos: str) -> Path:
    if home := os.environ.get("LLMRUN_HOME"):
        return Path(home).expanduser().absolute() / kind
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local") / "llmrun" / kind
    if sys.platform == "darwin":
        return Path.home() / macos / "llmrun"
    return Path(os.environ.get(xdg_variable) or Path.home() / xdg_default) / "llmrun"

"""This module says which llmrun and which llama.cpp this machine runs."""

import contextlib
import json
import subprocess
from importlib import metadata
from pathlib import Path

from llmrun.toolchain import builds
from llmrun.toolchain.source import COMMIT, SHORT_COMMIT
from llmrun.types.installation import Installation

_UNKNOWN = "unknown"  # as ggml spells it
_GIT_TIMEOUT_S = 5


def this_installation(commit: str) -> Installation:
    """Describes the build in use. `commit` is what its libraries have said of themselves."""
    build = builds.in_use()
    if not build:
        return Installation(llmrun_version(), commit, _UNKNOWN, _UNKNOWN)
    if commit == _UNKNOWN and not build.is_named_by_variable:  # It was compiled from the pinned source, without git.
        commit = COMMIT
    return Installation(
        llmrun_version(), commit[:SHORT_COMMIT], " and ".join(build.gpu_backends) or "CPU", build.origin
    )


def llmrun_version() -> str:
    """Returns the package's version, with its commit if it runs from a clone or was installed from a git URL."""
    try:
        package = metadata.distribution("llmrun")
    except metadata.PackageNotFoundError:
        return _UNKNOWN
    source = json.loads(package.read_text("direct_url.json") or "{}")
    commit = source.get("vcs_info", {}).get("commit_id") or _commit_of_clone()
    return f"{package.version}+{commit[:SHORT_COMMIT]}" if commit else package.version


def _commit_of_clone() -> str:
    git_folder = Path(__file__).parents[2] / ".git"
    if git_folder.exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", f"--git-dir={git_folder}", "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, timeout=_GIT_TIMEOUT_S, check=True).stdout
    return ""

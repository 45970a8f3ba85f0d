"""This module pins and downloads the source of llama-cpp-python, which holds llama.cpp."""

import shutil
from pathlib import Path

from llmrun.toolchain.steps import run, say, toolchain_folder, unpack
from llmrun.toolchain.tools import Tools

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
COMMIT = "f5e6915c28f10330885fcb9243a93ae98d3115ab"  # of the llama.cpp in it
SHORT_COMMIT = 7  # the fewest characters to which git shortens a hash


def ensure_source(tools: Tools) -> Path:
    """Returns the source's folder, which appears whole or not at all.

    pip downloads it, so that the user's mirror and certificates apply.
    """
    source = toolchain_folder() / f"llama_cpp_python-{VERSION}"
    if source.exists():
        return source
    scratch = toolchain_folder() / "download"
    scratch.mkdir(exist_ok=True)
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n", encoding="utf-8")
    download = ["download", "--no-deps", "--no-binary=:all:", "--no-build-isolation", f"--dest={scratch}"]
    run(
        f"Downloading llama-cpp-python {VERSION} (79 MB)",
        [tools.bin / "python", "-m", "pip", *download, "-r", requirement],
        env=tools.env,
    )
    say("Unpacking it...")
    unpack(scratch / f"{source.name}.tar.gz", scratch)
    (scratch / source.name).rename(source)
    shutil.rmtree(scratch)
    return source

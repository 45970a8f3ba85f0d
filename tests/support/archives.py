"""Pins llmrun to archives that a test has made, and describes the machine that they are for."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import llama_cpp

from llmrun.toolchain import archives, mirror
from llmrun.toolchain.archives import Archive, Machine, PinnedFile, Release

INSTALLED_LIBRARIES = Path(llama_cpp.__file__).with_name("lib")


def pinned(path):
    return PinnedFile(path.name, path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())


def pack(path, change=None, libraries=INSTALLED_LIBRARIES):
    """Packs a copy of the libraries, which `change` may alter, in the layout of the release's tar or zip files."""
    copy = Path(shutil.copytree(libraries, path.with_name("libraries"), symlinks=path.suffix != ".zip"))
    if change:
        change(copy)
    if path.suffix == ".zip":
        shutil.make_archive(str(path.with_suffix("")), "zip", copy)
    else:
        with tarfile.open(path, "w:gz", compresslevel=0) as tar:
            tar.add(copy, "llama-b1")
    shutil.rmtree(copy)
    return path


def pin(monkeypatch, place, **files_by_name):
    """Makes these the release's archives, best first, and `place` their mirror. A name starts with its backend's."""
    backends = {"cuda": "CUDA", "vulkan": "Vulkan", "cpu": "CPU"}
    listed = tuple(
        Archive(name, "any", "any", backends[name.partition("_")[0]], tuple(map(pinned, files)))
        for name, files in files_by_name.items()
    )
    for module in (archives, mirror):
        monkeypatch.setattr(module, "release", lambda: Release("b1", "http://127.0.0.1:9", listed))
    monkeypatch.setattr(archives, "this_machine", lambda: Machine("any", "any", "", ("CUDA", "Vulkan")))
    monkeypatch.setenv("LLMRUN_PREBUILT", str(place))

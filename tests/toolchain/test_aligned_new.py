"""The engine's process loads llmrun's aligned allocator before llama.cpp."""

import os
import re
import sys

import pytest

from llmrun.toolchain.aligned_new import library_path
from tests.support.processes import run_cli


@pytest.mark.skipif(sys.platform != "linux", reason="it is built on Linux alone")
def test_the_engines_ggml_takes_its_arrays_from_our_allocator(tiny_path, tmp_path):
    env = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": os.fspath(tmp_path / "loader")}
    assert run_cli("chat", tiny_path, "-p", "hi", "-n", 1, "-dev", "none", env=env).returncode == 0
    log = "".join(path.read_text(errors="replace") for path in tmp_path.iterdir())
    providers = re.findall(r"libggml-cpu\S* \[0\] to \S*/(\S+) \[0\]: normal symbol `_Znam'", log)
    assert set(providers) == {library_path(tmp_path).name}

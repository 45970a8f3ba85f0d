"""llmrun runs on a build whose backends are libraries of their own, as in the published archives.

The tests take the installed build if that is one, and otherwise the stand-in that `scripts/prebuilt` builds.
"""

import shutil
import subprocess
import sys

import pytest
from stand_in_release.build import CPU, archive_named, release_folder

from llmrun.toolchain import builds, prebuilt
from tests.support.archives import INSTALLED_LIBRARIES
from tests.support.processes import run_cli, running_worker

STAND_IN = release_folder() / archive_named(CPU).files[0].name  # before the tests get a home of their own

# A program of the user's own, which calls what would make llama.cpp search for backends.
PROGRAM = """
import llmrun.native, llama_cpp
llama_cpp.llama_backend_init()
print(llama_cpp.llama_supports_rpc())
"""


@pytest.fixture
def libraries(own_home, tmp_path, monkeypatch):
    """Returns a copy of such a build's libraries, which child processes use."""
    folder = tmp_path / "bibliothèque"
    if sys.platform != "darwin" and builds.Build(INSTALLED_LIBRARIES, "").is_from_archive:
        shutil.copytree(INSTALLED_LIBRARIES, folder, symlinks=True)
    elif STAND_IN.exists():
        prebuilt._unpack_flat(STAND_IN, folder)
    else:
        pytest.skip("scripts/prebuilt has not built an archive")
    monkeypatch.setenv(builds.LIBRARY_VARIABLE, str(folder))
    return folder


def run_program(cwd):
    return subprocess.run([sys.executable, "-c", PROGRAM], cwd=cwd, capture_output=True, text=True, errors="replace")


def test_a_split_equals_a_local_reply(libraries, tiny_path):
    ask = ("chat", tiny_path, "-p", "hi", "-n", 8, "--temp", 0)
    with running_worker() as worker:
        split = run_cli(*ask, "--rpc", worker.address, "--layers", f"CPU=3,{worker.address}=3")
    assert split.returncode == 0 and split.stdout == run_cli(*ask).stdout


def test_no_backend_comes_from_the_working_folder(libraries, tmp_path):
    working = shutil.copytree(libraries, tmp_path / "working", symlinks=True)
    assert run_program(working).stdout == "True\n"
    for path in libraries.glob("*ggml-rpc*"):
        path.unlink()
    assert run_program(working).stdout == "False\n"
    for path in libraries.glob("*ggml-cpu*"):
        path.write_bytes(b"?")
    failed = run_program(working)
    assert "CPU backend can't be loaded" in failed.stderr and "working" not in failed.stderr


def test_no_dependency_comes_from_the_working_folder(libraries, tmp_path):
    (working := tmp_path / "working").mkdir()
    for path in libraries.iterdir():
        (working / path.name).write_bytes(b"?")
    # An empty entry is the working folder.
    result = run_cli("devices", "--local", cwd=working, env={"LD_LIBRARY_PATH": "/nowhere:"})
    assert result.returncode == 0, result.stderr

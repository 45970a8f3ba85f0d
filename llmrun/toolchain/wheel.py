"""This module builds llama-cpp-python's wheel. An interrupted build resumes, and a second clone reuses it."""

import contextlib
import hashlib
import os
import shlex
import shutil
import sys
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.toolchain.backend import BackendChoice, processor
from llmrun.toolchain.source import VERSION, ensure_source
from llmrun.toolchain.steps import run, say, toolchain_folder
from llmrun.toolchain.tools import Tools, ensure_tools

_KIND = "wheel-mtmd"  # the folders of the kind "wheel" have no libmtmd
_COMPILERS = ("c++", "g++", "clang++")
_BUILD_SCRIPT = """
import sys
from scikit_build_core.build import build_wheel
build_wheel(sys.argv[1], {"build-dir": sys.argv[2], "cmake.verbose": "false"})
"""


def cmake_args(choice: BackendChoice) -> list[str]:
    """Returns the arguments that decide the libraries' speed. The benchmarks build llama-server with the same."""
    return ["-DGGML_RPC=ON", "-DGGML_NATIVE=ON", *choice.cmake_args]


def build_folder(kind: str, choice: BackendChoice) -> Path:
    """Returns the folder for a build, which is named by a hash of all that makes builds differ."""
    compilers = [os.environ.get(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS")]
    # Any change to what is hashed here makes every user compile again.
    identity = repr((cmake_args(choice), compilers, sys.platform, processor()))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return toolchain_folder() / f"{kind}-{VERSION}-{choice.backend.lower()}-{digest}"


def is_built(choice: BackendChoice) -> bool:
    """True if `ensure_wheel` has nothing to compile."""
    return (build_folder(_KIND, choice) / "dist").exists()


def ensure_wheel(choice: BackendChoice) -> Path:
    """Returns the wheel for that backend, and builds it unless an earlier run has."""
    folder = build_folder(_KIND, choice)
    say(f"llama.cpp backend: {choice.backend} ({choice.reason}), with RPC.")
    if not is_built(choice):
        check_machine()
        _build(ensure_tools(), choice, folder)
    return next((folder / "dist").glob("*.whl"))


def _build(tools: Tools, choice: BackendChoice, folder: Path) -> None:
    source = ensure_source(tools)
    # Every build also installs into the source tree, from where another backend's libraries would enter this wheel.
    shutil.rmtree(source / "llama_cpp" / "lib", ignore_errors=True)
    folder.mkdir(exist_ok=True)
    lean = Path(shutil.copy(Path(__file__).with_name("lean.cmake"), folder)).as_posix()
    vision = ["-DLLAVA_BUILD=ON", "-DMTMD_VIDEO=OFF"]  # with video, libmtmd would run ffmpeg
    args = [*vision, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={lean}", *cmake_args(choice)]
    run(
        "Building llama.cpp (once; after Ctrl-C it resumes)",
        [tools.bin / "python", "-c", _BUILD_SCRIPT, folder / "unfinished", folder / "build"],
        cwd=source,
        env={**tools.env, "CMAKE_ARGS": shlex.join(args)},
    )
    (folder / "unfinished").rename(folder / "dist")
    shutil.rmtree(folder / "build")


def check_machine() -> None:
    """Raises SetupError if the machine lacks what a build needs: a compiler, or on Windows long paths."""
    if sys.platform == "win32":
        import winreg

        # CMake finds Visual Studio by itself, wherever its installer has put it.
        installer = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio", "Installer")
        if not (installer.exists() or os.environ.get("CXX") or any(map(shutil.which, ("cl", *_COMPILERS)))):
            raise SetupError("No C++ compiler was found. Install Visual Studio's C++ build tools, and run this again.")
        key = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as settings:
            if not winreg.QueryValueEx(settings, "LongPathsEnabled")[0]:
                raise SetupError(
                    "llama.cpp's source has paths that Windows finds too long. As an administrator, run "
                    f"`reg add HKLM\\{key} /v LongPathsEnabled /t REG_DWORD /d 1 /f`."
                )
    else:
        find_compiler()


def find_compiler() -> str:
    """Returns the command of the C++ compiler. Raises SetupError if there is none."""
    compiler = os.environ.get("CXX") or next(filter(shutil.which, _COMPILERS), None)
    if not compiler:
        raise SetupError(
            "No C++ compiler was found. Install one (`apt install build-essential`, `dnf install gcc-c++`, "
            "or `xcode-select --install` on macOS) and run this again."
        )
    return compiler

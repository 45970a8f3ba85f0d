"""Chooses the GPU backend to build: the first whose toolkit and device are both on this machine."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmrun.errors import SetupError


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    reason: str
    cmake_args: tuple[str, ...]


def choose(user_cmake_args: str, asked: str | None = None) -> BackendChoice:
    """The user's arguments come last, so they win; a backend that they switch on or off is not detected."""
    try:
        user = tuple(shlex.split(user_cmake_args.replace(os.sep, "/")))
    except ValueError as error:
        raise SetupError(f"CMAKE_ARGS can't be split into arguments ({error}). Check its quotes.") from None
    switches = _switches(user)
    if asked:
        return _as_asked(asked, user, switches)
    for backend in _BACKENDS:
        if switches.get(backend.option):
            return BackendChoice(backend.name, f"CMAKE_ARGS sets {backend.option}", user)

    reason = "no GPU was found"
    for backend in _BACKENDS:
        if backend.option in switches:
            reason = f"CMAKE_ARGS turns {backend.option} off"
        elif backend.has_device():
            toolkit_args = backend.toolkit_args()
            if toolkit_args is not None:
                args = (f"-D{backend.option}=ON", *toolkit_args, *user)
                return BackendChoice(backend.name, "its toolkit and a device are here", args)
            reason = f"a {backend.name} device is here, but {backend.toolkit} is not"
    return BackendChoice("CPU", reason, user)


def names_a_backend(cmake_args: str) -> bool:
    return any(each.option in _switches((cmake_args,)) for each in _BACKENDS)


def gpus_present() -> list[tuple[str, str | None]]:
    """The backends that have a device here, each with the toolkit that it lacks, if it does."""
    present = (each for each in _BACKENDS if each.has_device())
    return [(each.name, each.toolkit if each.toolkit_args() is None else None) for each in present]


@functools.cache
def processor() -> str:
    """What a native build depends on. A home folder may be shared by machines with unlike processors."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    # Instruction sets alone, since updates of the kernel add flags of other kinds.
    sets = re.findall(r"\b(?:avx|sse|ssse|fma|f16c|bmi|amx|asimd|sve|sme|i8mm|bf16)\w*", flags[0]) if flags else ()
    return f"{platform.machine()} {' '.join(sorted(sets)) or platform.processor()}"


def _as_asked(name: str, user: tuple[str, ...], switches: dict[str, bool]) -> BackendChoice:
    for each in _BACKENDS:
        if switches.get(each.option, is_it := each.name.lower() == name) != is_it:
            raise SetupError(f"CMAKE_ARGS sets {each.option}, which contradicts --backend {name}. Leave one out.")
    if not (backend := next((each for each in _BACKENDS if each.name.lower() == name), None)):
        return BackendChoice("CPU", "as asked", (*["-DLLMRUN_NO_METAL=ON"] * (sys.platform == "darwin"), *user))
    if (toolkit_args := backend.toolkit_args()) is None:
        raise SetupError(
            f"A build for {backend.name} needs {backend.toolkit}, which was not found. Install it, or do without the "
            "GPU: `llmrun setup --backend cpu`."
        )
    return BackendChoice(backend.name, "as asked", (f"-D{backend.option}=ON", *toolkit_args, *user))


def _switches(args: tuple[str, ...]) -> dict[str, bool]:
    settings = re.findall(r"-D ?(\w+)(?::\w+)?=(\S*)", " ".join(args))
    return {name: value.upper() in ("ON", "1", "TRUE", "YES", "Y") for name, value in settings}


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _find(program: str, *roots: str | None) -> str | None:
    folders = [os.environ.get("PATH", ""), *(str(Path(root, "bin")) for root in roots if root)]
    return shutil.which(program, path=os.pathsep.join(folders))


def _cuda_args() -> tuple[str, ...] | None:
    roots = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"
    nvcc = os.environ.get("CUDACXX") or _find("nvcc", *roots)
    # ggml compiles for the GPUs that it finds, and fails where there is none. These two serve any since Turing.
    targets = () if _has_nvidia_gpu() else ("-DCMAKE_CUDA_ARCHITECTURES=75-virtual;80-virtual",)
    return (f"-DCMAKE_CUDA_COMPILER={Path(nvcc).as_posix()}", *targets) if nvcc else None


def _has_nvidia_gpu() -> bool:
    return "GPU " in _output("nvidia-smi", "-L")


def _rocm_args() -> tuple[str, ...] | None:
    hipconfig = _find("hipconfig", os.environ.get("ROCM_PATH"), "/opt/rocm")
    clang_folder = _output(hipconfig, "-l").strip() if hipconfig else ""
    return (f"-DCMAKE_HIP_COMPILER={Path(clang_folder, 'clang').as_posix()}",) if clang_folder else None


@dataclass(frozen=True)
class _Backend:
    name: str
    option: str
    toolkit: str
    has_device: Callable[[], bool]
    toolkit_args: Callable[[], tuple[str, ...] | None]  # None where the toolkit is missing


_BACKENDS = (
    _Backend("CUDA", "GGML_CUDA", "nvcc", _has_nvidia_gpu, _cuda_args),
    _Backend(
        "Metal",
        "GGML_METAL",
        "macOS with Xcode's command line tools",
        lambda: (sys.platform, platform.machine()) == ("darwin", "arm64"),
        lambda: () if sys.platform == "darwin" else None,
    ),
    _Backend("ROCm", "GGML_HIP", "hipconfig", lambda: Path("/dev/kfd").exists(), _rocm_args),
    _Backend(
        "Vulkan",
        "GGML_VULKAN",
        "the Vulkan SDK (glslc)",
        # Software renderers report DEVICE_TYPE_CPU, and are slower than the CPU backend.
        lambda: bool(re.search(r"DEVICE_TYPE_\w+_GPU", _output("vulkaninfo", "--summary"))),
        lambda: () if _find("glslc", os.environ.get("VULKAN_SDK")) else None,
    ),
)
BACKEND_NAMES = (*(each.name.lower() for each in _BACKENDS), "cpu")

"""This module chooses the GPU backend to build: the first whose toolkit and device are both on this machine."""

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
from llmrun.toolchain import vulkan


@dataclass(frozen=True)
class BackendChoice:
    """A backend with its CMake arguments. The arguments go into the name of the build's folder."""

    backend: str
    reason: str  # for the user to read
    cmake_args: tuple[str, ...]


def choose(user_cmake_args: str, asked: str | None = None) -> BackendChoice:
    """Returns the backend that is `asked` for, or that the user's CMAKE_ARGS switch on, or else the detected one.

    The user's arguments come last, so they win. Raises SetupError if the backend that is asked for contradicts them, or
    lacks its toolkit.
    """
    try:  # shlex would take Windows' backslashes for escapes.
        user_args = tuple(shlex.split(user_cmake_args.replace(os.sep, "/")))
    except ValueError as error:
        raise SetupError(f"CMAKE_ARGS can't be split into arguments ({error}). Check its quotes.") from None
    switches = _switches(user_args)
    if asked:
        return _as_asked(asked, user_args, switches)
    for backend in _BACKENDS:
        if switches.get(backend.option):
            missing = backend.missing_toolkit()  # the arguments may say where it is, so the build is still tried
            doubt = f", though the build may fail without {missing}" if missing else ""
            return BackendChoice(backend.name, f"CMAKE_ARGS sets {backend.option}{doubt}", user_args)

    reason = "no GPU was found"
    for backend in _BACKENDS:
        if backend.option in switches:
            reason = f"CMAKE_ARGS turns {backend.option} off"
        elif backend.has_device():
            missing = backend.missing_despite(user_args)
            if not missing:
                args = (f"-D{backend.option}=ON", *backend.toolkit_args(), *user_args)
                return BackendChoice(backend.name, "its toolkit and a device are here", args)
            reason = f"a {backend.name} device is here, but a build for it needs {missing}"
    return BackendChoice("CPU", reason, user_args)


def names_a_backend(cmake_args: str) -> bool:
    """True if the arguments switch any GPU backend on or off."""
    return any(each.option in _switches((cmake_args,)) for each in _BACKENDS)


def gpus_present() -> list[tuple[str, str | None]]:
    """Returns the name of each backend that has a device here, with what is missing of its toolkit."""
    return [(each.name, each.missing_toolkit()) for each in _BACKENDS if each.has_device()]


def nvidia_gpus() -> list[tuple[str, str]]:
    """Returns the driver's version and the compute capability of each NVIDIA GPU."""
    listing = _output("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    return re.findall(r"^([\d.]+), ([\d.]+)$", listing, re.MULTILINE)


@functools.cache
def processor() -> str:
    """Returns the CPU's architecture and instruction sets, which a native build depends on.

    Builds are kept apart by this text, since machines with different processors may share a home folder.
    """
    cpuinfo = Path("/proc/cpuinfo")
    flags = re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    # Only instruction sets count, since updates of the kernel add flags of other kinds.
    sets = re.findall(r"\b(?:avx|sse|ssse|fma|f16c|bmi|amx|asimd|sve|sme|i8mm|bf16)\w*", flags[0]) if flags else ()
    return f"{platform.machine()} {' '.join(sorted(sets)) or platform.processor()}"


def _as_asked(name: str, user_args: tuple[str, ...], switches: dict[str, bool]) -> BackendChoice:
    for each in _BACKENDS:
        is_asked = each.name.lower() == name
        if each.option in switches and switches[each.option] != is_asked:
            raise SetupError(f"CMAKE_ARGS sets {each.option}, which contradicts --backend {name}. Leave one out.")
    backend = next((each for each in _BACKENDS if each.name.lower() == name), None)
    if not backend:
        # The bindings force Metal on, and lean.cmake undoes that for this switch.
        no_metal = ("-DLLMRUN_NO_METAL=ON",) if sys.platform == "darwin" else ()
        return BackendChoice("CPU", "as asked", (*no_metal, *user_args))
    if missing := backend.missing_despite(user_args):
        raise SetupError(
            f"A build for {backend.name} needs {missing}. Install what is missing, or do without the GPU: "
            "`llmrun setup --backend cpu`."
        )
    return BackendChoice(backend.name, "as asked", (f"-D{backend.option}=ON", *backend.toolkit_args(), *user_args))


def _switches(args: tuple[str, ...]) -> dict[str, bool]:
    """Returns whether each -DNAME=VALUE in the arguments is on, by name."""
    settings = re.findall(r"-D ?(\w+)(?::\w+)?=(\S*)", " ".join(args))
    return {name: value.upper() in ("ON", "1", "TRUE", "YES", "Y") for name, value in settings}


def _output(*command: str) -> str:
    """Returns what a command prints, or nothing if it is missing, fails or hangs."""
    folder = Path(__file__).parent  # A loader may search the working folder for libraries, and this one has none.
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True, cwd=folder).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _find(program: str, *roots: str | None) -> str | None:
    """Returns a program's path, from PATH or else from the bin folder of one of the roots."""
    folders = [os.environ.get("PATH", ""), *(str(Path(root, "bin")) for root in roots if root)]
    return shutil.which(program, path=os.pathsep.join(folders))


def _nvcc() -> str | None:
    roots = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"
    return os.environ.get("CUDACXX") or _find("nvcc", *roots)


def _missing_for_cuda() -> str | None:
    return None if _nvcc() else "nvcc"


def _cuda_args() -> tuple[str, ...]:
    # ggml compiles for the GPUs that it finds, and fails where there is none. These two serve any since Turing.
    targets = () if _has_nvidia_gpu() else ("-DCMAKE_CUDA_ARCHITECTURES=75-virtual;80-virtual",)
    return (f"-DCMAKE_CUDA_COMPILER={Path(_nvcc() or 'nvcc').as_posix()}", *targets)


def _has_nvidia_gpu() -> bool:
    return "GPU " in _output("nvidia-smi", "-L")


def _missing_for_metal() -> str | None:
    return None if sys.platform == "darwin" else "macOS with Xcode's command line tools"


def _is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def _hip_clang_folder() -> str:
    hipconfig = _find("hipconfig", os.environ.get("ROCM_PATH"), "/opt/rocm")
    return _output(hipconfig, "-l").strip() if hipconfig else ""


def _missing_for_rocm() -> str | None:
    return None if _hip_clang_folder() else "hipconfig"


def _rocm_args() -> tuple[str, ...]:
    return (f"-DCMAKE_HIP_COMPILER={Path(_hip_clang_folder(), 'clang').as_posix()}",)


def _has_amd_gpu() -> bool:
    return Path("/dev/kfd").exists()


def _glslc() -> str | None:
    return _find("glslc", os.environ.get("VULKAN_SDK"))


def _missing_for_vulkan() -> str | None:
    return vulkan.missing_parts(_glslc())


def _locates_vulkan(user_args: tuple[str, ...]) -> bool:
    return bool(_glslc()) and vulkan.is_located_by(user_args)


def _has_vulkan_gpu() -> bool:
    """True if ggml would use a device. It takes a software renderer, which is slower than the CPU, only if told to."""
    kinds = _output(sys.executable, "-I", "-S", str(Path(__file__).with_name("vulkan_devices.py"))).split()
    visible = os.environ.get("GGML_VK_VISIBLE_DEVICES")
    if visible is None:
        return "gpu" in kinds
    return bool(kinds and visible.strip())


@dataclass(frozen=True)
class _Backend:
    name: str
    option: str  # ggml's CMake switch
    has_device: Callable[[], bool]
    missing_toolkit: Callable[[], str | None]  # in words for the user, or None where the toolkit is whole
    toolkit_args: Callable[[], tuple[str, ...]] = tuple
    is_located_by: Callable[[tuple[str, ...]], bool] | None = None  # whether CMake's arguments say where the toolkit is

    def missing_despite(self, user_args: tuple[str, ...]) -> str | None:
        """Returns what the toolkit lacks, unless the arguments leave the search for it to CMake."""
        if self.is_located_by and self.is_located_by(user_args):
            return None
        return self.missing_toolkit()


# The first that has both a device and a toolkit is chosen.
_BACKENDS = (
    _Backend("CUDA", "GGML_CUDA", _has_nvidia_gpu, _missing_for_cuda, _cuda_args),
    _Backend("Metal", "GGML_METAL", _is_apple_silicon, _missing_for_metal),
    _Backend("ROCm", "GGML_HIP", _has_amd_gpu, _missing_for_rocm, _rocm_args),
    _Backend("Vulkan", "GGML_VULKAN", _has_vulkan_gpu, _missing_for_vulkan, is_located_by=_locates_vulkan),
)
BACKEND_NAMES = (*(each.name.lower() for each in _BACKENDS), "cpu")

"""Makes a CPU worker take as long as a described device, so that two cores can play several that work at once.

It needs Linux. A figure from paced workers is emulated, and holds only while the pace is slower than the real CPU.
"""

import hashlib
import os
import shlex
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from llmrun.errors import Error
from llmrun.system.paths import cache_folder
from llmrun.toolchain.source import VERSION, ensure_source
from llmrun.toolchain.steps import run
from llmrun.toolchain.tools import ensure_tools
from llmrun.toolchain.wheel import find_compiler

_SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Pace:
    """Describes a device by how fast it reads weights and how fast it multiplies."""

    name: str
    megabytes_per_s: float
    gigaflops: float

    def __str__(self) -> str:
        return f"{self.name} (emulated: {self.megabytes_per_s:g} MB/s, {self.gigaflops:g} GFLOPS)"


# At Q8_0, a step of 24 tokens takes the first as long as a step of one. The second pays for each token.
LIKE_A_GPU = Pace("paced like a GPU", megabytes_per_s=450, gigaflops=20)
BOUND_BY_ARITHMETIC = Pace("bound by arithmetic", megabytes_per_s=1800, gigaflops=4)


def environment(pace: Pace | None) -> dict[str, str]:
    """Returns the variables for a worker's process: this process's own, and those that pace it if there is a pace."""
    if not pace:
        return dict(os.environ)
    return {
        **os.environ,
        "LD_PRELOAD": f"{_ensure_library()} {os.environ.get('LD_PRELOAD', '')}".strip(),
        "PACE_BYTES_PER_S": str(pace.megabytes_per_s * 1e6),
        "PACE_OPERATIONS_PER_S": str(pace.gigaflops * 1e9),
    }


def _ensure_library() -> Path:
    """Returns the library in the cache folder, and compiles it if its source or llama.cpp's version has changed."""
    if sys.platform != "linux":
        raise Error("Paced workers need Linux.")
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    library = cache_folder() / "benchmarks" / f"pacing-{VERSION}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        headers = Path(sysconfig.get_path("platlib"), "include")  # llama-cpp-python installs ggml's here
        if not (headers / "ggml.h").exists():  # An archive has none.
            headers = ensure_source(ensure_tools()) / "vendor" / "llama.cpp" / "ggml" / "include"
        # Linking libstdc++ would load it before the worker's own allocator.
        flags = ["-x", "c", "-O2", "-shared", "-fPIC", "-Wl,--as-needed", f"-I{headers}"]
        compiler = shlex.split(find_compiler())
        run("Building the pacing library", [*compiler, *flags, _SOURCE, "-lm", "-ldl", "-o", unfinished])
        unfinished.replace(library)
    return library

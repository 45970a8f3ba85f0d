"""Builds stand-ins for two of llama.cpp's Linux x64 archives, with the flags and layout of its release workflow.

They differ from the real ones in having two variants of the CPU backend, and no programs.
"""

import shutil
import tarfile
from pathlib import Path

from llmrun.system.download import sha256_of
from llmrun.toolchain.archives import TABLE, Archive, release
from llmrun.toolchain.source import ensure_source
from llmrun.toolchain.steps import exclusively, run, toolchain_folder
from llmrun.toolchain.tools import ensure_tools

CPU = "ubuntu-x64"
VULKAN = "ubuntu-vulkan-x64"

_RELEASE_FLAGS = (
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_NATIVE=OFF",
    "-DGGML_RPC=ON",
)
_ONLY_LIBRARIES = (
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("EXAMPLES", "TESTS", "COMMON", "TOOLS", "SERVER", "APP")),
    "-DLLAMA_BUILD_MTMD=ON",
)
_CPU_VARIANTS = ("ggml-cpu-haswell", "ggml-cpu-zen4")


def release_folder() -> Path:
    """Returns the folder that holds the archives once they are built."""
    return toolchain_folder() / f"release-{release().name}" / "archives"


def archive_named(name: str) -> Archive:
    return next(each for each in release().archives if each.name == name)


def build(with_vulkan: bool) -> None:
    """Builds the CPU's archive, and perhaps Vulkan's. It goes on from an earlier build."""
    with exclusively():
        # libllama waits for every backend that is configured, so each is configured only while it is built.
        _build_targets(_CPU_VARIANTS, "GGML_CPU", "GGML_CPU_ALL_VARIANTS")
        _build_targets(("llama", "mtmd", "ggml-rpc"))
        _pack(CPU)
        if with_vulkan:
            _build_targets(("ggml-vulkan",), "GGML_VULKAN")
            _pack(VULKAN)


def table_pinned_to(folder: Path) -> str:
    """Returns the text of archives.toml, with the sizes and hashes of the files in the folder in place of the real."""
    text = TABLE.read_text(encoding="utf-8")
    for archive in release().archives:
        for file in archive.files:
            if (path := folder / file.name).exists():
                real = f'size_bytes = {file.size_bytes}\nsha256 = "{file.sha256}"'
                text = text.replace(real, f'size_bytes = {path.stat().st_size}\nsha256 = "{sha256_of(path)}"')
    return text


def _build_targets(targets: tuple[str, ...], *options_on: str) -> None:
    tools = ensure_tools()
    source = ensure_source(tools) / "vendor" / "llama.cpp"
    options = ("GGML_CPU", "GGML_CPU_ALL_VARIANTS", "GGML_VULKAN")
    backends = [f"-D{each}={'ON' if each in options_on else 'OFF'}" for each in options]
    flags = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", *_RELEASE_FLAGS, *_ONLY_LIBRARIES, *backends]
    cmake = tools.bin / "cmake"
    folder = release_folder().with_name("build")
    run("Configuring", [cmake, "-S", source, "-B", folder, *flags], env=tools.env)
    run(f"Building {', '.join(targets)}", [cmake, "--build", folder, "--target", *targets], env=tools.env)
    shutil.copy(source / "LICENSE", folder / "bin")


def _pack(name: str) -> None:
    release_folder().mkdir(exist_ok=True)
    (file,) = archive_named(name).files
    with tarfile.open(release_folder() / file.name, "w:gz") as tar:
        tar.add(
            release_folder().with_name("build") / "bin",
            f"llama-{release().name}",
            filter=lambda member: None if name == CPU and "vulkan" in member.name else member,
        )

"""The build's backend and folder follow from the machine and the user's CMAKE_ARGS."""

from types import SimpleNamespace

import pytest

from llmrun import SetupError
from llmrun.cli import diagnostics
from llmrun.cli.commands.setup import setup
from llmrun.toolchain import backend, builds, provision, vulkan, wheel
from llmrun.toolchain.steps import run
from llmrun.toolchain.wheel import build_folder, cmake_args

pytestmark = pytest.mark.posix  # its programs are shell scripts

NVIDIA = {"nvidia-smi": "GPU 0: NVIDIA GeForce RTX 3060"}
VULKAN_GPU = {"python": "gpu"}  # what vulkan_devices.py prints
VULKAN_FILES = {
    "Vulkan's headers": "include/vulkan/vulkan.hpp",
    "Vulkan's library": "lib/x86_64-linux-gnu/libvulkan.so",
    "SPIR-V's headers": "include/spirv/unified1/spirv.hpp",
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Empties the PATH, and returns a function that installs programs there, each of which prints its text.

    The machine has all of Vulkan's files, under `tmp_path / "usr"`.
    """

    def install(**programs):
        for name, output in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (tmp_path / name).chmod(0o755)

    for name in VULKAN_FILES.values():
        (tmp_path / "usr" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "usr" / name).touch()
    monkeypatch.setattr(vulkan, "_SYSTEM_PREFIXES", (tmp_path / "usr",))
    for variable in vulkan._PREFIX_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES")
    monkeypatch.setattr(backend.sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(backend, "_find", lambda name, *_: str(tmp_path / name) if (tmp_path / name).exists() else None)
    monkeypatch.setattr(backend.platform, "machine", lambda: "x86_64")
    return install


@pytest.mark.parametrize(
    ("programs", "user", "chosen", "reason"),
    [
        ({"nvcc": ""}, "", "CPU", "no GPU"),
        (NVIDIA, "", "CPU", "a CUDA device is here, but a build for it needs nvcc"),
        ({**NVIDIA, "nvcc": ""}, "", "CUDA", "toolkit and a device"),
        ({**NVIDIA, "nvcc": ""}, "-DGGML_CUDA=off", "CPU", "turns GGML_CUDA off"),
        ({**NVIDIA, "nvcc": ""}, "-D GGML_VULKAN:BOOL=1", "Vulkan", "CMAKE_ARGS"),
        ({**NVIDIA, "glslc": "", "python": "software gpu"}, "", "Vulkan", "toolkit"),
        ({"glslc": "", "python": "software"}, "", "CPU", "no GPU"),
    ],
)
def test_a_backend_needs_its_toolkit_and_a_device(machine, programs, user, chosen, reason):
    machine(**programs)
    choice = backend.choose(user)
    assert (choice.backend, reason in choice.reason) == (chosen, True)
    assert ("-DGGML_CUDA=ON" in choice.cmake_args) == (chosen == "CUDA")


def test_the_users_arguments_come_last_and_get_a_build_of_their_own(machine):
    plain = backend.choose("")
    custom = backend.choose("-DGGML_NATIVE=OFF '-DCMAKE_C_FLAGS=-O2 -g'")
    assert cmake_args(custom) == ["-DGGML_RPC=ON", "-DGGML_NATIVE=ON", "-DGGML_NATIVE=OFF", "-DCMAKE_C_FLAGS=-O2 -g"]
    assert build_folder("wheel", plain) != build_folder("wheel", custom)


@pytest.mark.parametrize(("user", "digest"), [("", "ecdc2a4468a5"), ("-DGGML_CUDA=ON", "8ea3a6d7e538")])
def test_a_build_of_an_earlier_release_is_found_again(machine, monkeypatch, user, digest):
    """The digests are those of release 0.1.0. If they change, every user compiles llama.cpp again."""
    for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(wheel, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(wheel, "processor", lambda: "x86_64 avx avx2")
    assert build_folder("wheel", backend.choose(user)).name.endswith(f"-{digest}")


def test_a_step_shows_progress_and_its_failure_shows_the_output(capsys):
    with pytest.raises(SetupError, match=r"(?s)Building failed.*no such header.*last-step\.log"):
        run("Building", ["sh", "-c", "echo '[3/4] cc'; echo 'no such header' >&2; exit 1"])
    assert "3/4" in capsys.readouterr().err


def test_a_backend_that_is_asked_for_needs_only_its_toolkit(machine):
    machine(nvcc="")
    assert "-DGGML_CUDA=ON" in backend.choose("", "cuda").cmake_args
    assert backend.choose("", "cpu").cmake_args == ()
    for user, asked, words in (
        ("", "vulkan", "glslc"),
        ("", "metal", "macOS"),
        ("-DGGML_CUDA=1", "cpu", "contradicts"),
    ):
        with pytest.raises(SetupError, match=words):
            backend.choose(user, asked)


@pytest.mark.parametrize("part", VULKAN_FILES)
def test_a_missing_part_of_vulkan_is_named_before_any_build(machine, monkeypatch, capsys, tmp_path, part):
    machine(glslc="", **VULKAN_GPU)
    (tmp_path / "usr" / VULKAN_FILES[part]).unlink()
    words = f"{part} (`apt install glslc libvulkan-dev spirv-headers`"

    detected = backend.choose("")
    assert detected.backend == "CPU" and f"needs {words}" in detected.reason
    forced = backend.choose("-DGGML_VULKAN=ON")
    assert forced.backend == "Vulkan" and words in forced.reason
    with pytest.raises(SetupError, match=f"needs {part} .*apt install"):
        backend.choose("", "vulkan")

    (tmp_path / "libmtmd.so").touch()
    cpu_build = builds.Build(tmp_path, "")
    (finding,) = diagnostics._gpus(cpu_build, [])
    assert finding.fix.startswith(f"Install {words}")
    monkeypatch.setattr(builds, "in_use", lambda: cpu_build)
    monkeypatch.setattr(builds, "asked_backend", lambda: None)
    monkeypatch.setattr(provision, "lacking", lambda rpc: None)
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    setup()
    assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize(("devices", "visible", "chosen"), [("software", "0", "Vulkan"), ("gpu", "", "CPU")])
def test_vulkan_has_the_devices_that_ggml_is_told_to_see(machine, monkeypatch, devices, visible, chosen):
    machine(glslc="", python=devices)
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", visible)
    assert backend.choose("").backend == chosen


def test_headers_of_vulkan_that_are_too_old_are_named_before_any_build(machine, tmp_path):
    machine(glslc="", **VULKAN_GPU)
    header = tmp_path / "usr/include/vulkan/vulkan_core.h"
    header.write_text("#define VK_HEADER_VERSION 239")
    with pytest.raises(SetupError, match="newer headers"):
        backend.choose("", "vulkan")
    header.write_text("#define VK_EXT_layer_settings 1")
    assert backend.choose("").backend == "Vulkan"


def test_vulkans_files_may_be_in_its_sdk(machine, monkeypatch, tmp_path):
    machine(glslc="", **VULKAN_GPU)
    monkeypatch.setenv("VULKAN_SDK", str((tmp_path / "usr").rename(tmp_path / "sdk")))
    assert backend.choose("").cmake_args == ("-DGGML_VULKAN=ON",)


@pytest.mark.parametrize("user", ["-DCMAKE_PREFIX_PATH=/opt/vulkan", "-DVulkan_INCLUDE_DIR=/opt/vulkan/include"])
def test_vulkans_files_may_be_where_the_users_arguments_say(machine, tmp_path, user):
    machine(glslc="", **VULKAN_GPU)
    (tmp_path / "usr").rename(tmp_path / "elsewhere")
    assert backend.choose(user).backend == backend.choose(user, "vulkan").backend == "Vulkan"
    assert backend.choose("-DGGML_NATIVE=OFF").backend == "CPU"

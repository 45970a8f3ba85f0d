"""The build's backend and folder follow from the machine and the user's CMAKE_ARGS."""

from types import SimpleNamespace

import pytest

from llmrun import SetupError
from llmrun.toolchain import backend, wheel
from llmrun.toolchain.steps import run
from llmrun.toolchain.wheel import build_folder, cmake_args

NVIDIA = {"nvidia-smi": "GPU 0: NVIDIA GeForce RTX 3060"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Empties the PATH, and returns a function that installs programs there, each of which prints its text."""

    def install(**programs):
        for name, output in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(backend, "_find", lambda name, *_: str(tmp_path / name) if (tmp_path / name).exists() else None)
    monkeypatch.setattr(backend.platform, "machine", lambda: "x86_64")
    return install


@pytest.mark.parametrize(
    ("programs", "user", "chosen", "reason"),
    [
        ({"nvcc": ""}, "", "CPU", "no GPU"),
        (NVIDIA, "", "CPU", "a CUDA device is here, but nvcc is not"),
        ({**NVIDIA, "nvcc": ""}, "", "CUDA", "toolkit and a device"),
        ({**NVIDIA, "nvcc": ""}, "-DGGML_CUDA=off", "CPU", "turns GGML_CUDA off"),
        ({**NVIDIA, "nvcc": ""}, "-D GGML_VULKAN:BOOL=1", "Vulkan", "CMAKE_ARGS"),
        ({**NVIDIA, "glslc": "", "vulkaninfo": "PHYSICAL_DEVICE_TYPE_DISCRETE_GPU"}, "", "Vulkan", "toolkit"),
        ({"glslc": "", "vulkaninfo": "PHYSICAL_DEVICE_TYPE_CPU"}, "", "CPU", "no GPU"),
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

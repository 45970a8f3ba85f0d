"""The archives to try follow from the system, the processor, the C library, the GPUs and their driver."""

import re
import sys

import pytest

from llmrun import SetupError
from llmrun.toolchain import archives, backend, selection, wheel
from llmrun.toolchain.archives import Machine
from llmrun.toolchain.backend import BackendChoice
from llmrun.toolchain.selection import SetupRequest

NVIDIA = ("CUDA", "Vulkan")
GAMING_PC = Machine("linux", "x64", "2.39", NVIDIA, (("580.65.06", "8.6"),))


@pytest.fixture
def names(own_home, monkeypatch):
    """Returns a function from a machine to the names of its archives. `compiles` is the backend that a build takes."""

    def check_machine():
        raise SetupError("No C++ compiler was found.")

    def names_for(machine, asked=None, cmake_args="", compiles=None, is_built=False, **current):
        monkeypatch.setattr(archives, "this_machine", lambda: machine)
        monkeypatch.setattr(selection, "choose", lambda *_: BackendChoice(compiles or "CPU", "", ()))
        monkeypatch.setattr(wheel, "check_machine", (lambda: None) if compiles else check_machine)
        monkeypatch.setattr(wheel, "is_built", lambda _: is_built)
        return [each.name for each in selection.archives_to_try(SetupRequest(asked, False, cmake_args, **current))]

    monkeypatch.delenv("LLMRUN_PREBUILT")
    return names_for


@pytest.mark.parametrize(
    ("machine", "expected", "remark"),
    [
        (Machine("linux", "x64", "2.35"), "ubuntu-x64", ""),
        (Machine("linux", "x64", "2.41", ("ROCm", "Vulkan")), "ubuntu-vulkan-x64 ubuntu-x64", ""),
        (GAMING_PC, "ubuntu-cuda-12.8-x64 ubuntu-vulkan-x64 ubuntu-x64", "driver 620, and this machine has 580.65.06"),
        (
            Machine("linux", "x64", "2.39", ("CUDA",), (("620.10", "12.0"),)),
            "ubuntu-cuda-13.5-x64 ubuntu-cuda-12.8-x64 ubuntu-x64",
            "",
        ),
        (
            Machine("linux", "x64", "2.39", ("CUDA",), (("620.10", "8.9"), ("620.10", "6.1"))),
            "ubuntu-cuda-12.8-x64 ubuntu-x64",
            "capability 7.5, and a GPU here has 6.1",
        ),
        (Machine("linux", "x64", "2.36", NVIDIA, (("620.1", "8.6"),)), "ubuntu-vulkan-x64 ubuntu-x64", "glibc 2.39"),
        (Machine("linux", "x64", "2.39", NVIDIA, (("570.9", "8.6"),)), "ubuntu-vulkan-x64 ubuntu-x64", "driver 570.26"),
        (Machine("linux", "x64", "2.39", NVIDIA), "ubuntu-vulkan-x64 ubuntu-x64", "nvidia-smi doesn't tell"),
        (Machine("linux", "x64", "2.31"), "", "glibc 2.35, and this machine has 2.31"),
        (Machine("linux", "x64", ""), "", "another C library"),
        (Machine("linux", "arm64", "2.39", NVIDIA), "ubuntu-vulkan-arm64 ubuntu-arm64", ""),
        (Machine("linux", "riscv64", "2.39"), "", "(linux on riscv64)"),
        (Machine("darwin", "arm64", "15.1", ("Metal",)), "macos-arm64", ""),
        (Machine("darwin", "arm64", "13.2.1", ("Metal",)), "", "macOS 13.3"),
        (Machine("darwin", "x64", "14.0"), "macos-x64", ""),
        (
            Machine("win32", "x64", "", NVIDIA, (("560.94", "8.9"),)),
            "win-cuda-12.4-x64 win-vulkan-x64 win-cpu-x64",
            "620",
        ),
        (Machine("win32", "arm64", "", ("Vulkan",)), "win-vulkan-arm64 win-cpu-arm64", ""),
    ],
)
def test_the_archives_that_fit_and_why_a_better_one_does_not(names, capsys, machine, expected, remark):
    assert names(machine) == expected.split()
    said = capsys.readouterr().err
    assert remark in said and bool(said) == bool(remark)


def test_what_the_user_asks_for_wins(names, monkeypatch):
    assert names(GAMING_PC, "vulkan") == ["ubuntu-vulkan-x64"]
    assert names(GAMING_PC, "cpu") == ["ubuntu-x64"]
    assert names(GAMING_PC, "rocm") == names(GAMING_PC, cmake_args="-DGGML_BLAS=ON") == []
    monkeypatch.setenv("LLMRUN_PREBUILT", "OFF")
    assert names(GAMING_PC) == []


def test_no_archive_is_taken_where_compiling_gives_more_or_is_done(names):
    for_gpu = ["ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]
    assert names(GAMING_PC, compiles="CPU") == [*for_gpu, "ubuntu-x64"]
    assert names(GAMING_PC, compiles="CUDA") == names(GAMING_PC, compiles="CPU", is_built=True) == for_gpu
    assert names(GAMING_PC, compiles="CUDA", is_built=True) == []


def test_a_compiled_backend_is_kept_and_an_archives_may_be_bettered(names):
    assert names(GAMING_PC, current_backend="vulkan", is_current_compiled=True) == ["ubuntu-vulkan-x64"]
    assert names(GAMING_PC, current_backend="rocm", is_current_compiled=True) == []
    assert names(GAMING_PC, current_backend="vulkan")[0] == "ubuntu-cuda-12.8-x64"


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is for Linux")
def test_a_server_without_vulkans_loader_is_told_of_it(names, capsys):
    assert names(Machine("linux", "x64", "2.36", ("CUDA",), (("580.65", "8.6"),))) == ["ubuntu-x64"]
    assert "install `libvulkan1`" in capsys.readouterr().err


@pytest.mark.parametrize(("visible", "backends"), [("1", ("CUDA",)), ("-1", ()), ("", ())])
def test_hidden_gpus_get_no_archive(monkeypatch, visible, backends):
    monkeypatch.setattr(backend, "gpus_present", lambda: [("CUDA", "nvcc")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert archives.this_machine().gpu_backends == backends


def test_nvidias_listing_is_read(monkeypatch):
    monkeypatch.setattr(backend, "_output", lambda *_: "580.65.06, 8.6\n580.65.06, 12.0\n")
    assert archives.this_machine().nvidia_gpus == (("580.65.06", "8.6"), ("580.65.06", "12.0"))


def test_every_archive_is_pinned_and_cudas_have_their_runtime():
    release = archives.release()
    assert release.url.endswith(f"/{release.name}")
    for archive in release.archives:
        first, *others = archive.files
        assert re.fullmatch(rf"llama-{release.name}-bin-{archive.name}\.(tar\.gz|zip)", first.name)
        assert [each.name.partition("-")[0] for each in others] == ["cudart"] * (archive.backend == "CUDA")
        assert all(re.fullmatch("[0-9a-f]{64}", each.sha256) and archive.name in each.name for each in archive.files)

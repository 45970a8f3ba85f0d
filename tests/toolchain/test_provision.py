"""These tests check when llmrun makes its own build. A wheel of the installed build stands in for compiling."""

import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import llama_cpp
import pytest

from llmrun import SetupError
from llmrun.errors import NoRpcError
from llmrun.toolchain import backend, builds, provision, vulkan
from llmrun.toolchain.source import VERSION


@pytest.fixture
def installed(own_home, tmp_path, monkeypatch):
    """Returns the library folder of an installed build without RPC, and a list of the backends that get built."""
    built = []
    libraries = tmp_path / "lib"
    package = Path(llama_cpp.__file__).parent

    def ensure_wheel(choice):
        built.append(choice.backend)
        wheel = tmp_path / choice.backend / "dist" / "built.whl"
        wheel.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            for path in package.rglob("*"):
                archive.write(path, path.relative_to(package.parent))
        return wheel

    libraries.mkdir()
    monkeypatch.setenv(builds.LIBRARY_VARIABLE, str(libraries))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.setattr(backend, "_output", lambda *_: "")
    monkeypatch.setattr(backend, "_find", lambda *_: None)
    monkeypatch.setattr(provision, "ensure_wheel", ensure_wheel)
    return libraries, built


def test_the_first_call_that_needs_rpc_builds_it_and_children_load_that_build(installed, monkeypatch, capsys):
    def call(*_):
        if not builds.in_use().has_rpc:
            raise NoRpcError("It lacks RPC.")
        return "planned"

    libraries, built = installed
    provision.ensure()
    assert not built
    monkeypatch.setattr(provision.child_process, "call", call)
    assert [provision.call("", "", None) for _ in range(2)] == ["planned"] * 2 and built == ["CPU"]
    assert "has no RPC" in capsys.readouterr().err and not list(libraries.iterdir())
    code = "from llmrun.native.library import llama; print(llama.llama_cpp._lib._name)"
    assert Path(subprocess.check_output([sys.executable, "-c", code], text=True)).is_relative_to(builds.own_site())


def test_a_users_gpu_is_not_lost_to_a_build_without_its_toolkit(installed, monkeypatch):
    libraries, built = installed
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_AR=ar")
    (libraries / "libggml-cuda.so").touch()
    with pytest.raises(SetupError, match=r"needs nvcc.*--backend cpu"):
        provision.ensure(rpc=True)
    (libraries / "libggml-rpc.so").touch()
    provision.ensure(rpc=True)
    assert not built and not builds.in_use().is_own


def test_asking_to_compile_outlasts_an_upgrade(installed, monkeypatch):
    _, built = installed
    provision.set_up(None, compiles=True)
    monkeypatch.setattr(builds, "VERSION", f"{VERSION}.1")
    monkeypatch.setattr(provision.archives, "this_machine", lambda: pytest.fail("an archive was looked for"))
    monkeypatch.setenv("LLMRUN_PREBUILT", "nowhere")
    provision.ensure(rpc=True)
    assert built == ["CPU", "CPU"]


def test_a_gpus_build_is_tried_once_and_a_chosen_backend_outlasts_an_upgrade(installed, monkeypatch):
    _, built = installed
    monkeypatch.setattr(backend, "_output", lambda *_: "GPU 0: NVIDIA")
    monkeypatch.setattr(backend, "_find", lambda name, *_: name)
    monkeypatch.setattr(vulkan, "missing_parts", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(provision, "ensure_wheel", Mock(side_effect=SetupError("It failed.")))
        provision.ensure()
        provision.ensure()
        assert provision.ensure_wheel.call_count == 1 and not builds.in_use().is_own
    provision.set_up("vulkan")
    monkeypatch.setattr(builds, "VERSION", f"{VERSION}.1")
    provision.ensure()
    assert built == ["Vulkan", "Vulkan"]

"""An archive is used only once a child process has checked it. These are packed from the installed libraries."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import setup_venv
from setup_archive import install_libraries
from stand_in_release.server import serving

from llmrun import SetupError
from llmrun.cli.commands.setup import setup
from llmrun.planning import build_check_process, tiny_llama
from llmrun.planning.device_list import local_devices
from llmrun.system import child_process
from llmrun.toolchain import backend, builds, prebuilt, provision
from llmrun.toolchain.selection import SetupRequest
from llmrun.toolchain.source import COMMIT, VERSION
from tests.support.archives import pack, pin
from tests.support.processes import run_cli


class CompilingError(Exception):
    """Stands for the start of a build."""


@pytest.fixture
def folder(own_home, tmp_path, monkeypatch):
    """Returns the mirror's folder, on a machine that has no GPU toolkit and on which compiling raises."""
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.setattr(backend, "_BACKENDS", ())
    monkeypatch.setattr(builds, "_GPU_BACKENDS", {})
    monkeypatch.setattr(provision, "ensure_wheel", Mock(side_effect=CompilingError))
    (tmp_path / "mirror").mkdir()
    return tmp_path / "mirror"


def rewrite(pattern, change):
    """Returns a change to an archive's libraries, which passes the bytes of those that match through a function."""

    def apply(libraries):
        paths = [each for each in libraries.glob(pattern) if not each.is_symlink()]
        assert paths
        for path in paths:
            path.write_bytes(change(path.read_bytes()))

    return apply


def test_each_bad_archive_gets_a_line_and_the_next_is_tried(folder, monkeypatch, capsys, own_home, tiny_path):
    good = pack(folder / "good.tar.gz")
    (folder / "runtime").mkdir()
    (folder / "runtime" / "libcudart.txt").touch()
    runtime = pack(folder / "runtime.zip", libraries=folder / "runtime")
    for name in ("missing", "altered", "junk"):
        (folder / f"{name}.tar.gz").write_text(name)
    other_commit = rewrite("*ggml-base*", lambda data: data.replace(COMMIT[:7].encode(), b"0123abc"))
    faults = {
        "cuda_missing": (folder / "missing.tar.gz", "answered 404"),
        "cuda_altered": (folder / "altered.tar.gz", "doesn't have the pinned SHA-256, so it was not unpacked"),
        "cuda_junk": (folder / "junk.tar.gz", "could not be opened"),
        "cuda_blind": (good, "CUDA"),
        "cpu_broken": (pack(folder / "broken.tar.gz", rewrite("*ggml-base*", lambda _: b"?")), "can't be loaded"),
        "cpu_other": (pack(folder / "other.tar.gz", other_commit), "built from commit 0123abc"),
        "cpu_textual": (pack(folder / "textual.tar.gz", rewrite("*mtmd*", lambda _: b"?")), "libmtmd"),
    }
    with serving(folder) as server:
        pin(monkeypatch, server.url, **{name: [path] for name, (path, _) in faults.items()}, cpu=[good, runtime])
        (folder / "missing.tar.gz").unlink()
        (folder / "altered.tar.gz").write_text("ALTERED")
        provision.set_up(None)
    said = capsys.readouterr().err.splitlines()
    for name, (_, words) in faults.items():
        (line,) = (each for each in said if each.startswith(f"The archive {name} won't do"))
        assert words in line and "doctor" not in line
    assert all(each.startswith(("Taking", "Downloading", "The archive", "Building the allocator")) for each in said)
    assert any(each.startswith("The archive cpu has RPC, and computes correctly on") for each in said)

    build = builds.in_use()
    assert build.origin == f"the archive cpu from {server.url}" and (build.libraries / "libcudart.txt").exists()
    assert not list(own_home.glob("cache/toolchain/*cuda_altered*"))
    assert not list(own_home.glob("cache/toolchain/*/*good.tar.gz"))
    assert run_cli("chat", tiny_path, "-p", "hi", "-n", 2).returncode == 0
    (machine,) = json.loads(run_cli("devices", "--local", "--json").stdout)["machines"]
    assert (machine["commit"], machine["origin"]) == (COMMIT[:7], build.origin)


def test_setup_mends_a_damaged_archive_and_needs_no_mirror_for_a_sound_one(folder, monkeypatch):
    pin(monkeypatch, folder, cpu=[pack(folder / "good.zip")])
    setup(backend="cpu")
    rewrite("*ggml-base*", lambda _: b"?")(builds.in_use().libraries)
    setup()
    shutil.rmtree(folder)
    setup()
    assert local_devices()


def test_setup_keeps_a_gpus_archive_that_fails_today_until_it_is_told_to_choose_anew(folder, monkeypatch, capsys):
    def check(_, archive):
        if archive.name in failing:
            raise SetupError("it finds no device")

    (folder / "libraries-to-pack").mkdir()
    for name in ("libllama.so", "libggml-rpc.so", "libmtmd.so"):
        (folder / "libraries-to-pack" / name).touch()
    file = pack(folder / "any.zip", libraries=folder / "libraries-to-pack")
    pin(monkeypatch, folder, cuda=[file], vulkan=[file], cpu=[file])
    monkeypatch.setattr(builds, "_GPU_BACKENDS", {"rpc": "Vulkan"})  # so that each build seems to have a GPU backend
    monkeypatch.setattr(prebuilt, "_check", check)
    monkeypatch.setattr(prebuilt.aligned_new, "build", lambda _: None)
    failing = {"cuda"}
    setup(backend="auto")
    assert builds.in_use().archive == "vulkan"
    failing = set()
    setup()
    assert builds.in_use().archive == "cuda"
    failing = {"cuda", "vulkan"}
    with pytest.raises(SetupError, match="Nothing was changed"):
        setup()
    assert builds.in_use().archive == "cuda"
    setup(backend="auto")
    assert builds.in_use().archive == "cpu" and capsys.readouterr().err.count("Taking") == 3


def test_an_unreachable_mirror_is_named_once_and_compiling_follows(folder, monkeypatch, capsys):
    (file := folder / "any.zip").touch()
    pin(monkeypatch, folder / "nowhere", cuda=[file], vulkan=[file], cpu=[file])
    with pytest.raises(CompilingError):
        provision.set_up(None)
    assert capsys.readouterr().err.count("won't do") == 1


@pytest.mark.parametrize(
    ("variables", "flags"), [({}, {"compiles": True}), ({"CMAKE_ARGS": "-DX=1"}, {}), ({"LLMRUN_PREBUILT": "off"}, {})]
)
def test_the_ways_to_compile_ask_for_no_archive(folder, monkeypatch, capsys, variables, flags):
    (file := folder / "any.zip").touch()
    pin(monkeypatch, folder, cpu=[file])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CompilingError):
        setup(backend="cpu", **flags)
    assert not capsys.readouterr().err


def test_bindings_without_libraries_get_an_archive_at_their_first_use(folder, monkeypatch, tmp_path):
    pin(monkeypatch, folder, cpu=[pack(folder / "good.tar.gz")])
    packages = tmp_path / "packages"
    shutil.copytree(builds.installed_package(), packages / "llama_cpp", ignore=shutil.ignore_patterns("lib"))
    monkeypatch.setattr(builds, "installed_package", lambda: packages / "llama_cpp")
    assert "not installed yet" in provision.lacking(rpc=False)
    assert local_devices() and builds.in_use().is_from_archive and not provision.lacking(rpc=True)

    # A clone copies them into its own package, from where an installer can remove them.
    (record := packages / f"llama_cpp_python-{VERSION}.dist-info" / "RECORD").parent.mkdir()
    record.write_text("llama_cpp/__init__.py,,\n")
    install_libraries(builds.in_use().libraries, packages)
    listed = {packages / line.split(",")[0] for line in record.read_text().splitlines()}
    assert listed == {packages / "llama_cpp/__init__.py", *builds.libraries_of(packages).iterdir()}
    assert builds.Build(builds.libraries_of(packages), VERSION).origin == builds.in_use().origin


@pytest.mark.parametrize("fault", ["none", "another type of weights", "no attention", "NaN"])
def test_the_tiny_model_tells_a_wrong_device_from_a_right_one(monkeypatch, fault):
    from llmrun.native.devices import local_devices

    def write(path, write=tiny_llama.write):
        """Changes the weights on numpy's side, which is as if the device computed something else."""
        weights = write(path)
        if fault == "another type of weights":
            weights["blk.1.ffn_down"] = np.round(weights["blk.1.ffn_down"] * 8) / 8
        elif fault != "none":
            weights["blk.1.attn_q"] *= np.nan if fault == "NaN" else 0
        return weights

    monkeypatch.setattr(tiny_llama, "write", write)
    cpu = [each for each in local_devices() if each.kind == "cpu"]
    if fault == "none":
        build_check_process._compute_on(cpu)
    else:
        with pytest.raises(SetupError, match="wrongly on CPU"):
            build_check_process._compute_on(cpu)


def test_a_check_that_hangs_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(child_process.EngineError, match=r"checks it gave no answer in 0\.1 seconds"):
        child_process.call("hangs", "checks it", None, timeout_s=0.1)


def test_a_system_library_that_every_archive_needs_is_named_once(folder, monkeypatch, capsys):
    (file := folder / "any.zip").touch()
    pin(monkeypatch, folder, cuda=[file], cpu=[file])
    monkeypatch.setattr(prebuilt, "_install", lambda *_: None)
    monkeypatch.setattr(
        prebuilt, "_check", Mock(side_effect=SetupError("libgomp.so.1: cannot open shared object file"))
    )
    with pytest.raises(CompilingError):
        provision.set_up(None)
    assert prebuilt._check.call_count == 1 and "apt install libgomp1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "record", "expected"),
    [
        ((), (None, False), SetupRequest(None, False, "", "rocm", True)),
        ((), ("cpu", True), SetupRequest("cpu", True, "", "rocm", True)),
        (("setup", "--backend", "Vulkan", "--build"), ("cpu", False), SetupRequest("vulkan", True)),
        (("setup", "--backend=auto"), ("cpu", True), SetupRequest()),
    ],
)
def test_a_clones_upgrade_keeps_its_backend_and_the_users_choices(
    own_home, tmp_path, monkeypatch, flags, record, expected
):
    packages = tmp_path / "lib/python3.11/site-packages"
    for folder in (
        packages / "llama_cpp_python-0.3.1.dist-info",
        builds.libraries_of(packages),
        own_home / "cache/toolchain",
    ):
        folder.mkdir(parents=True)
    (builds.libraries_of(packages) / "libggml-hip.so").touch()
    builds.use(tmp_path / "gone", *record)
    monkeypatch.setattr(setup_venv, "VENV", tmp_path)
    monkeypatch.setattr("sys.argv", ["setup_venv.py", *flags])
    old = setup_venv._installed_build()
    assert old.version == "0.3.1" and setup_venv._request(old, "") == expected

"""A worker that still runs the release serves today's client."""

import io
import shutil
import subprocess
import tarfile
from importlib.metadata import version

import psutil
import pytest

import llmrun
from tests.released.common import ROOT, age, cli, reused, running_worker

COMMIT = "370c1344bfe965b6fae417573e22feba2370b15f"
FLAGS = ("--listen", "127.0.0.1:0", "--device", "CPU", "--threads", "1")
# Added to the extracted package, so that each process that imports it leaves its id.
WITNESS = "\nimport os, pathlib\npathlib.Path(__file__).parent.with_name(f'ran-{os.getpid()}').touch()\n"
OPTIONS = {"context": 256, "threads": 1}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    git = ["git", "-C", str(ROOT)]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", COMMIT], capture_output=True).returncode:
        pytest.skip(f"this copy has no git history that reaches {COMMIT[:7]}")
    # With any other, the old code would set about building its own.
    assert version("llama-cpp-python") == "0.3.38", "a released worker serves only clients with its own llama.cpp"
    archive = subprocess.run([*git, "archive", COMMIT, "llmrun", "models"], capture_output=True, check=True).stdout
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    with (folder / "llmrun/__init__.py").open("a") as file:
        file.write(WITNESS)
    return folder


@pytest.fixture(scope="module")
def local_scores(tiny_path):
    with llmrun.load(tiny_path, devices=[], local=True, **OPTIONS) as model:
        return scores(model)


def scores(model):
    """Of a prompt, and of a reply that is held to one text, so that no near tie can change it."""
    reply = model.complete("Once upon a time", regex="there was a worker", logprobs=True, prompt_logprobs=True)
    assert reply.text == "there was a worker"
    return [each.logprob for each in (*reply.prompt_logprobs[1:], *reply.logprobs)]


def old_worker(release, home, *flags):
    env = {"PYTHONPATH": str(release), "LLMRUN_HOME": str(home), "PYTHONDONTWRITEBYTECODE": ""}
    return running_worker(*FLAGS, *flags, env=env, cwd=release, paired="--plain" not in flags)


def assert_serves(model, name, worker, release, local_scores):
    assert scores(model) == pytest.approx(local_scores, abs=0.05)
    assert {each.name: each.blocks for each in model.load().devices} == {"CPU": 2, name: 4}
    ran = {int(each.name.removeprefix("ran-")) for each in release.glob("ran-*")}
    assert worker.pid in ran and ran & {each.pid for each in psutil.Process(worker.pid).children()}


def test_plain(release, tiny_path, local_scores, own_home, tmp_path):
    with (
        old_worker(release, tmp_path / "worker", "--plain") as worker,
        llmrun.load(tiny_path, rpc=worker.address, gpu_layers=5, **OPTIONS) as model,
    ):
        assert_serves(model, worker.address, worker, release, local_scores)


def test_paired(release, tiny_path, local_scores, own_home, tmp_path):
    home = tmp_path / "worker"
    with old_worker(release, home, "--name", "attic") as worker:
        cli("pair", worker.code)
        with llmrun.load(tiny_path, devices=["attic"], gpu_layers=5, **OPTIONS) as model:
            assert_serves(model, "attic", worker, release, local_scores)
            pieces = age(list(home.glob("cache/weights/attic/v1/*")))
            model.unload(timeout=30)
            assert_serves(model, "attic", worker, release, local_scores)
        assert pieces and reused(pieces) == pieces.keys() == set(home.glob("cache/weights/attic/v1/*"))
        cli("unpair", "attic")
        assert not list(home.glob("data/cluster/workers/attic/clients/*.json"))

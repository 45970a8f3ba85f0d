import os
from pathlib import Path

import filelock
import pytest

import llmrun
from llmrun.planning.device_list import local_devices
from tests.support import tiny
from tests.support.processes import run_cli, running_worker

pytest_plugins = ["tests.support.posix", "tests.support.thorough"]

NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
    "GGML_METAL_DEVICES": "0",
}
GIVEN = dict(os.environ)
# Most tests count on placements and on rounding that are the CPU's. An archive's backends look for GPUs at import.
os.environ.update(NO_GPUS)

# These download, convert or start something that takes many seconds.
SLOW_FIXTURES = {"model_path", "embedder_path", "reranker_path", "workers", "own_home", "gpu", "browser"}
# With one of these, many tests share one load of the tiny model.
SHARED_LOADS = {"tiny_server", "tiny_model", "loaded"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks tests as slow by their fixtures. One that takes seconds for another reason carries the marker itself."""
    for item in items:
        fixtures = set(item.fixturenames)
        loads_by_itself = "tiny_path" in fixtures and not fixtures & SHARED_LOADS
        if loads_by_itself or fixtures & SLOW_FIXTURES:
            item.add_marker(pytest.mark.slow)
        if item.nodeid == "tests/released/test_http.py::test_reply[unknown field]":
            item.add_marker(pytest.mark.xfail(reason="An unknown field is now ignored, not refused.", strict=True))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests out of the user's own models and history."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("home")
        patch.setenv("LLMRUN_HOME", str(folder))
        patch.setenv("LLMRUN_NO_MDNS", "1")  # but for tests in network namespaces of their own
        patch.setenv("LLMRUN_PREBUILT", "off")
        patch.setenv("OMP_WAIT_POLICY", "passive")  # threads that spin would starve the tests beside them
        # The test files that run side by side fill the cores. On tiny models, a second thread doubles the CPU time.
        patch.setenv("OMP_THREAD_LIMIT", "1")
        # Timings would otherwise decide what later loads find cached, and which kernels they use.
        patch.setenv("_LLMRUN_DISK_LEAST_S", "inf")
        patch.setenv("_LLMRUN_NO_TUNING", "1")
        patch.setenv("OLLAMA_MODELS", str(folder / "ollama"))
        unproxied = GIVEN.get("no_proxy") or GIVEN.get("NO_PROXY", "")  # the lower-case one wins
        patch.setenv("no_proxy", f"{unproxied},127.0.0.1,localhost")
        yield folder


@pytest.fixture(scope="module")
def gpu(home):
    """Its name. The module's processes see the GPUs again."""
    with pytest.MonkeyPatch.context() as patch:
        for name in NO_GPUS:
            patch.setenv(name, GIVEN[name]) if name in GIVEN else patch.delenv(name)
        patch.delenv("OMP_THREAD_LIMIT")
        yield next((device.name for device in local_devices() if device.default), None) or pytest.skip(
            "there is no GPU"
        )


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """For a test that pairs, since every later load would consider those workers."""
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def model_path(home, pulled_home):
    """SmolLM2-135M-Instruct at Q8_0, converted anew."""
    if given := os.environ.get("LLMRUN_TEST_MODEL"):
        return Path(given)
    return pulled(pulled_home, "HuggingFaceTB/SmolLM2-135M-Instruct")  # its short name prefers a published GGUF


@pytest.fixture(scope="session")
def embedder_path(home, pulled_home):
    return pulled(pulled_home, "all-minilm")


@pytest.fixture(scope="session")
def reranker_path(home, pulled_home):
    return pulled(pulled_home, "ms-marco-minilm")


@pytest.fixture(scope="session")
def pulled_home(tmp_path_factory):
    """The LLMRUN_HOME that holds the converted models, which all of a run's processes share."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    return run_folder / "pulled"


def pulled(pulled_home, name):
    """Converts the model, unless another process has. The hub is asked only if its cache lacks the model."""
    env = {"LLMRUN_HOME": str(pulled_home)}
    with filelock.FileLock(pulled_home.with_suffix(".lock")):
        result = run_cli("pull", name, env=env | {"HF_HUB_OFFLINE": "1"})
        if result.returncode:
            result = run_cli("pull", name, env=env)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


@pytest.fixture(scope="session")
def model(model_path):
    with llmrun.load(model_path, context=1024, local=True) as loaded:  # or it would time the workers that tests pair
        yield loaded


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def workers():
    """Two one-thread CPU workers. A test that kills one starts its own."""
    with running_worker() as a, running_worker() as b:
        yield a, b

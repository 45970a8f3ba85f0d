import pytest

from tests.support.processes import running_server
from tests.support.scripted_server import scripted_server


@pytest.fixture(scope="session")
def server(model_path):
    with running_server(model_path, "-c", 256, "--alias", "small,mini", "--api-key", "first,second") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tiny_path):
    flags = ["-c", 32768, "-t", 1, "--allow-origin", "https://friend.example", "--allow-host", "llm.example"]
    with running_server(tiny_path, *flags) as running:
        yield running


@pytest.fixture(scope="module")  # no other model can generate while it lasts
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as running:
        yield running

import pytest

from tests.support.processes import running_server


@pytest.fixture(scope="session")
def server(model_path):
    with running_server(model_path, "-c", 256, "--alias", "small,mini", "--api-key", "first,second") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tiny_path):
    flags = ["-c", 32768, "-t", 1, "--allow-origin", "https://friend.example", "--allow-host", "llm.example"]
    with running_server(tiny_path, *flags) as running:
        yield running

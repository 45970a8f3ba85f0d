import pytest

from tests.support.processes import running_server


@pytest.fixture(scope="session")
def server(model_path):
    with running_server(model_path, "-c", 256, "--alias", "small,mini", "--api-key", "first,second") as running:
        yield running

import os
import shutil

import pytest

from tests.support.processes import running_server
from tests.support.scripted_server import scripted_server

CHROMIUM = os.environ.get("LLMRUN_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def visit(browser):
    faults, contexts = [], []

    def open(url, **device):
        contexts.append(browser.new_context(**device))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield open
    for context in contexts:
        context.close()
    assert not faults

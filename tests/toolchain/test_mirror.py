"""A file of the release is handed out only whole and with its pinned hash, and any fault is one line."""

import random
import socket
from types import SimpleNamespace

import pytest
from stand_in_release.server import serving

from llmrun import SetupError
from llmrun.system import download
from llmrun.toolchain import mirror
from llmrun.toolchain.mirror import Mirror, MirrorUnreachableError
from tests.support.archives import pinned

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Returns the server, the path of its one file, and that file's pin."""
    path = tmp_path / "llama.tar.gz"
    path.write_bytes(DATA)
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(download, "_RETRY_STEP_S", 0)
    with serving(tmp_path) as server:
        monkeypatch.setenv("LLMRUN_PREBUILT", f"{server.url}/")
        yield server, path, pinned(path)


def test_a_file_is_downloaded_once_with_progress(served, capsys):
    server, _, file = served
    assert [Mirror().fetch(file).read_bytes() for _ in range(2)] == [DATA] * 2
    assert server.downloads == [(file.name, 0)] and "Downloading llama.tar.gz (0 MB): 100%" in capsys.readouterr().err


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_that_is_cut_short_resumes(served, has_ranges):
    server, _, file = served
    server.has_ranges = has_ranges
    server.stop_at = 100_000
    with pytest.raises(SetupError, match="stopped at 100,000 of 300,000 bytes"):
        Mirror().fetch(file)
    server.stop_at = None
    assert Mirror().fetch(file).read_bytes() == DATA
    assert server.downloads[-1] == (file.name, 100_000 if has_ranges else 0)


def test_a_damaged_part_from_an_earlier_run_is_replaced(served):
    server, path, file = served
    path.write_bytes(DATA[::-1][:1000])
    with pytest.raises(SetupError, match=r"stopped at 1,000 .*too short"):
        Mirror().fetch(file)
    assert len(server.downloads) == 2
    path.write_bytes(DATA)
    assert Mirror().fetch(file).read_bytes() == DATA


@pytest.mark.parametrize("place", ["url", "folder"])
@pytest.mark.parametrize(
    "content", [DATA[:-1] + bytes([DATA[-1] ^ 1]), DATA + b"more", None], ids=["altered", "longer", "missing"]
)
def test_a_wrong_or_missing_file_is_refused(served, monkeypatch, tmp_path, place, content):
    server, path, file = served
    if place == "folder":
        monkeypatch.setenv("LLMRUN_PREBUILT", str(tmp_path))
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(SetupError, match="pinned SHA-256" if content else "answered 404|has no llama") as caught:
        Mirror().fetch(file)
    assert not isinstance(caught.value, MirrorUnreachableError) and len(server.downloads) <= 1
    assert path.exists() == bool(content) and not any(each.stat().st_size for each in tmp_path.glob("home/**/*.gz"))


def test_a_file_in_a_folder_is_used_where_it_is_and_never_deleted(served, monkeypatch, tmp_path):
    _, path, file = served
    monkeypatch.setenv("LLMRUN_PREBUILT", str(tmp_path))
    assert Mirror().fetch(file) == path
    Mirror().discard(file)
    assert path.exists()


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_host_that_gives_no_answer_is_asked_once_and_its_password_is_not_shown(served, monkeypatch, listens):
    monkeypatch.setattr(mirror, "_READ_TIMEOUT_S", 0.1)
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=lambda _: pytest.fail("it was tried again")))
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if listens:
            host.listen()
        monkeypatch.setenv("LLMRUN_PREBUILT", f"http://me:secret@127.0.0.1:{host.getsockname()[1]}")
        with pytest.raises(MirrorUnreachableError, match=r"^http://127.0.0.1:\d+ can't be reached \(.+\)$"):
            Mirror().fetch(served[2])


@pytest.mark.parametrize("value", ["0", "ftp://127.0.0.1/x", "http://", "http://127.0.0.1:port", "~nobody-here/x"])
def test_a_value_that_names_no_mirror(served, monkeypatch, value):
    monkeypatch.setenv("LLMRUN_PREBUILT", value)
    with pytest.raises(MirrorUnreachableError, match=r"no URL, no folder and not `off`|can't be reached"):
        Mirror().fetch(served[2])

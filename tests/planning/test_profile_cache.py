"""Checks that cached measurements come back only while they can be trusted."""

import json

import pytest

from llmrun.planning.profile import profile_cache
from llmrun.planning.search.topology import Link

KEY = {"link": "a:1"}
LINK = Link(0.5, 2, 3)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    profile_cache.remember(KEY, LINK, room_bytes=10)
    (path,) = tmp_path.rglob("*.json")
    return path


def test_figures_come_back_under_their_key_if_good_enough(path):
    assert json.loads(path.read_text())["version"] == 1
    assert profile_cache.recall_figures(KEY, Link, room_bytes=10) == LINK
    assert profile_cache.recall_figures(KEY, Link, room_bytes=11) is None
    assert profile_cache.recall_figures({"link": "b:1"}, Link) is None


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"time": 0}, {"value": []}, {"value": {"x": 1}}, {"value": {"round_trip_s": -1}}]
)
def test_what_is_old_or_damaged_is_measured_again(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert profile_cache.recall_figures(KEY, Link) is None


def test_a_folder_that_cannot_be_written_is_no_error(path, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(path))
    profile_cache.remember(KEY, LINK)
    assert profile_cache.recall_figures(KEY, Link) is None

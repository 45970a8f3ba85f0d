"""A pairing code survives copying, and its secret works once and for a limited time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmrun import ArgumentError
from llmrun.cluster.pairing.code import Code
from llmrun.cluster.worker import state

CODE = Code("ab" * 16, "cd" * 12, ("10.0.0.2:50060", "192.168.1.7:50060"))


def test_a_code_survives_wrapping_and_capitals():
    text = str(CODE)
    assert Code.parse(f" {text[:30]}\n{text[30:].upper()} ") == CODE


@settings(derandomize=True)
@given(st.text() | st.integers(0, len(str(CODE)) - 1).map(lambda cut: str(CODE)[:cut]))
def test_anything_else_is_refused(text):
    with pytest.raises(ArgumentError, match="not a whole pairing code"):
        Code.parse(text)


def test_only_the_newest_secret_opens_and_only_once_and_in_time(own_home, monkeypatch):
    attic = state.WorkerState("attic")
    old, new = (attic.invite(("127.0.0.1", 1)).secret for _ in range(2))
    assert [attic.redeem(each) for each in ("", old, new, new)] == [False, False, True, False]
    late = attic.invite(("127.0.0.1", 1)).secret
    monkeypatch.setattr(state, "CODE_LIFE_S", 0)
    assert not attic.redeem(late)

"""A user's functions change the logits inside the engine."""

import linecache
import os
import signal
import sys
import threading

import numpy as np
import pytest

import llmrun

PROMPT = "abcabcabcabc"
CELL = """\
def fails(tokens, logits):
    if len(tokens) > 14:
        raise KeyError("boom")
    return logits
"""


@pytest.fixture(scope="module")
def tiny_model(tiny_path):
    with llmrun.load(tiny_path, context=8192, threads=1, local=True, draft_tokens=4) as model:
        yield model


def spelling(text):
    """Returns a closure that repeats the text, and has the prompt's own next letter to guess from."""

    def spell(tokens, logits):
        assert tokens.dtype == np.intc and tokens[1:4].tolist() == [97, 98, 99]
        logits[ord(text[(len(tokens) - 1) % len(text)])] = 1000
        return logits

    return spell


def test_they_see_each_token_and_hold_under_speculation(tiny_model):
    right = tiny_model.complete(PROMPT, max_tokens=30, n=2, logits_processors=[spelling("abc")])
    wrong = tiny_model.complete(PROMPT, max_tokens=30, logits_processors=iter([spelling("abcabx")]))
    assert [each.text for each in right.choices] == ["abc" * 10] * 2 and right.timings.draft_tokens_accepted > 0
    assert wrong.text == "abcabx" * 5 and wrong.timings.draft_tokens_accepted < wrong.timings.draft_tokens


def test_they_run_in_order_and_before_the_bias_and_the_grammar(tiny_model):
    def flat(tokens, logits):
        return [0.0] * len(logits)

    assert tiny_model.complete(PROMPT, max_tokens=3, logits_processors=[flat, spelling("x")]).text == "xxx"
    assert tiny_model.complete(PROMPT, max_tokens=3, logits_processors=[flat], logit_bias={121: 99}).text == "yyy"
    assert tiny_model.complete(PROMPT, regex="q", logits_processors=[spelling("x")]).text == "q"


def test_one_may_come_from_a_module_beside_the_users_script(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "my_helpers.py").write_text("def only_z(tokens, logits):\n    logits[122] = 999\n    return logits\n")
    monkeypatch.syspath_prepend(tmp_path)
    from my_helpers import only_z

    assert tiny_model.complete("a", max_tokens=2, logits_processors=[only_z]).text == "zz"


def test_one_from_a_notebook_that_raises_fails_alone_with_its_traceback(tiny_model, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 3>", (len(CELL), None, CELL.splitlines(True), "<cell 3>"))
    scope = {"__name__": "__main__"}
    exec(compile(CELL, "<cell 3>", "exec"), scope)
    pid = tiny_model.status()["pid"]
    other = tiny_model.stream_completion(PROMPT, max_tokens=200, logits_processors=[spelling("abc")])
    with pytest.raises(llmrun.ArgumentError) as caught:
        tiny_model.complete(PROMPT, n=2, ignore_eos=True, logits_processors=[scope["fails"]])
    assert str(caught.value).splitlines() == [
        "logits_processors[0] raised an exception:",
        "Traceback (most recent call last):",
        '  File "<cell 3>", line 3, in fails',
        '    raise KeyError("boom")',
        "KeyError: 'boom'",
    ]
    assert len(other.reply().text) == 200 and tiny_model.status()["pid"] == pid


@pytest.mark.parametrize(
    ("processors", "message"),
    [
        ([lambda tokens, logits: None], "returned None"),
        ([lambda tokens, logits: logits[:5]], r"shape \(5,\)"),
        ([lambda tokens, logits: logits - np.inf], "banned every token"),
        ([lambda tokens, logits: sys.exit()], "SystemExit"),
        ([lambda logits: logits], "takes 1 positional argument"),
        ([lambda tokens, logits, lock=threading.Lock(): logits], "can't be sent"),  # noqa: B008
        (["top_k"], "must be a function"),
        (print, "must be a list"),
    ],
)
def test_a_wrong_one_is_named(tiny_model, processors, message):
    with pytest.raises(llmrun.ArgumentError, match=message):
        tiny_model.complete("a", logits_processors=processors)
    assert tiny_model.status()["recoveries"] == 0


@pytest.mark.posix
def test_they_go_on_after_a_failover(tiny_model):
    pid = tiny_model.status()["pid"]

    def kill_the_first_engine(tokens, logits):
        if len(tokens) == 40 and os.getpid() == pid:
            os.kill(pid, signal.SIGKILL)
        return logits

    reply = tiny_model.complete(PROMPT, max_tokens=60, logits_processors=[kill_the_first_engine, spelling("abcd")])
    assert (reply.text, tiny_model.status()["recoveries"]) == ("abcd" * 15, 1)

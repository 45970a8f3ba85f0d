import itertools
import math

import pytest

from llmrun.engine.line_limits import LineLimits


def within(limits, pieces):
    text = ""
    for piece in pieces:
        text += limits.feed(piece)
        if limits.is_reached:
            break
    return text


@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["by character", "whole"])
@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a\n  b\n c\n  d", "a\n  b\n "),
        ("a\n\t\tb c\n  \n   d\n\n  e", "a\n\t\tb c\n  \n   d\n"),
        ("a b", "a b"),
    ],
)
def test_a_reply_ends_before_a_later_line_that_is_indented_less(split, text, kept):
    limits = LineLimits(2, math.inf)
    assert (within(limits, split(text)), limits.is_reached) == (kept, kept != text)


def test_once_the_time_is_up_a_reply_ends_with_its_line():
    limits = LineLimits(0, 2.5, itertools.count(100).__next__)
    assert within(limits, ["a", "\n", "b", "c", "d", ";\n", "e"]) == "a\nbcd;\n"

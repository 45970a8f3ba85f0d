import io

import pytest
from rich.console import Console

from llmrun.cli.interactive import markdown


@pytest.mark.parametrize(
    ("text", "pending"),
    [
        ("one\n\ntwo\nthr", "two\nthr"),
        ("1. a\n\n2", "1. a\n\n2"),
        ("intro\n```\ncode\n\nmore\n", "```\ncode\n\nmore\n"),
    ],
)
def test_only_finished_blocks_are_split_off(text, pending):
    assert markdown.split_finished(text)[1] == pending


def test_a_streamed_reply_is_formatted_and_loses_no_text(monkeypatch):
    monkeypatch.setattr(markdown, "_REDRAW_S", 0)
    console = Console(file=io.StringIO(), width=80)
    markdown.show_markdown(
        console, "**Bold** <b>[red]x\n\n- item 2*3*4\n\n[site](http://a.example)\x1b]0;&#12;\n\n```\n**code**\n```"
    )
    shown = console.file.getvalue()
    for part in ("Bold <b>[red]x", "• item 2*3*4", "site (http://a.example)", r"\x1b]0;\x0c", "**code**"):
        assert shown.count(part) == 1

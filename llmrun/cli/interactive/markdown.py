"""Renders a reply's Markdown in the terminal while it streams in."""

import re
import time
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment

from llmrun.system.terminal import printable

_REDRAW_S = 0.08  # drawing takes processor time from the model
_STARS_IN_A_WORD = re.compile(r"(?<=[0-9A-Za-z)])\*+(?=[0-9A-Za-z(])")


def _literal_stars(state: StateInline, silent: bool) -> bool:
    """Keeps the stars of 2*3*4 and x**2, which Markdown would take for emphasis. It is a markdown-it inline rule."""
    stars = _STARS_IN_A_WORD.match(state.src, state.pos, state.posMax)
    if not stars:
        return False
    if not silent:
        state.pending += stars[0]
    state.pos = stars.end()
    return True


# With HTML on, rich would drop any <tag> in a reply.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_PARSER.inline.ruler.before("emphasis", "literal_stars", _literal_stars)


def show_markdown(console: Console, pieces: Iterable[str]) -> None:
    """Renders the pieces as they arrive, and returns after the last.

    Finished blocks are printed for good. Only the last block is redrawn, since what has scrolled away can't be.
    """
    pending = ""
    drawn_at = 0.0
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        try:
            for piece in pieces:
                pending += printable(piece)
                if time.monotonic() - drawn_at >= _REDRAW_S:
                    finished, pending = split_finished(pending)
                    live.update(_Tail(_render(pending)), refresh=not finished)
                    if finished:
                        console.print(_render(finished), "")
                    drawn_at = time.monotonic()
        finally:
            live.update("")
            live.stop()
            console.print(_render(pending))


def split_finished(text: str) -> tuple[str, str]:
    """Returns the blocks that more text can't change, and the rest, which starts with the last top-level block.

    The unfinished last line begins no block, since it may yet turn out to continue a list.
    """
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    cut = starts[-1] if len(starts) > 1 else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


def _render(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)  # so that a link's address is shown, not hidden behind its text
    markdown.parsed = _PARSER.parse(text)
    for token in markdown.parsed:
        for child in token.children or ():
            child.content = printable(child.content)  # an entity such as &#12; has become a character by now
            if child.type == "softbreak":
                child.type = "hardbreak"  # so that a poem keeps its lines
    return markdown


class _Tail:
    """A rich renderable that shows only as many of a text's last lines as fit on the screen."""

    def __init__(self, markdown: Markdown) -> None:
        self._markdown = markdown

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        max_lines = max(1, console.height - 2)  # a display that fills the screen would scroll, and can't be redrawn
        for line in console.render_lines(self._markdown, options, pad=False)[-max_lines:]:
            yield from line
            yield Segment.line()

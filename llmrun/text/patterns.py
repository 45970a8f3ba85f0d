"""Builds regular expressions that mean the same to llguidance and to Python, and matches them on unfinished text."""

import functools
import re
from collections.abc import Iterable

import regex

# Bounded, or a model that dislikes the next token could write white space without end.
SPACE = r"[ \t]{0,8}(?:\r?\n[ \t]{0,64}){0,4}"
NEVER = "(?!)"  # for Python alone

Match = regex.Match[str]

_CACHED_PATTERNS = 1024


def escape(text: str) -> str:
    """Returns a pattern for exactly this text. Python's own would write escapes that llguidance reads otherwise."""
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text)


def unescaped(pattern: str) -> str:
    """Returns a text in which all the fixed parts of the pattern can be found."""
    return pattern.replace("\\", "")


def one_of(patterns: Iterable[str]) -> str:
    """Returns a pattern that matches any of these. Python prefers the earlier ones, and takes none as NEVER."""
    options = dict.fromkeys(patterns)
    return f"(?:{'|'.join(options)})" if options else NEVER


def any_text_of(texts: Iterable[str]) -> str:
    """Returns a pattern for any of these texts, which prefers the longest."""
    return one_of(map(escape, sorted(texts, key=len, reverse=True)))


def optional(pattern: str) -> str:
    return f"(?:{pattern})?" if pattern else ""


def match(pattern: str, text: str, at: int = 0) -> Match | None:
    return _compiled(pattern).match(text, at)


def is_undecided(pattern: str, text: str, at: int = 0) -> bool:
    """Returns whether more text could make the pattern match at this index, or make its match longer."""
    return bool(_compiled(f"(?:{pattern}){NEVER}").match(text, at, partial=True))


def first_match(pattern: str, text: str, is_whole: bool) -> tuple[int, Match | None]:
    """Returns the index of the first match and the match, if no more text could change it.

    Otherwise it returns the index from which the text may yet become a match, which may be its length, and None.
    """
    undecided = None if is_whole else _compiled(f"(?:{pattern}){NEVER}").search(text, partial=True)
    certain = undecided.start() if undecided else len(text)
    found = _compiled(pattern).search(text)
    return (found.start(), found) if found and found.start() < certain else (certain, None)


@functools.lru_cache(_CACHED_PATTERNS)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)

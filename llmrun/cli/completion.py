"""Completes the names of models in a shell."""

import contextlib
import io
import os
import re
from collections.abc import Iterator

from llmrun.errors import Error


def model_names() -> list[str]:
    """Returns the names of the catalogue's models, those on disk and the presets, where a shell can take them."""
    from llmrun.store.catalogue import catalogue
    from llmrun.store.library import Library

    names = [*catalogue().entries]
    with contextlib.suppress(Error, OSError):
        library = Library(os.environ.get("LLMRUN_PRESETS") or None, os.environ.get("LLMRUN_MODELS_DIR") or None)
        names += (each.name for each in library.on_disk())
        names += (name for each in library.presets.values() for name in (each.name, *each.aliases))
    # A shell puts its choice on the command line as it is, and a file's name may hold anything.
    return sorted({name for name in names if re.fullmatch(r"\w[\w./:+@-]*", name)})


@contextlib.contextmanager
def colons_kept() -> Iterator[None]:
    """Makes bash's completion work for names with a colon, and does nothing outside a completion.

    Bash cuts `smollm2:360m` into three words, and replaces only the last. So the words are joined for click, and what
    precedes the last word is taken off click's answers again.
    """
    if os.environ.get("_LLMRUN_COMPLETE") != "complete_bash":
        yield
        return
    cursor_index = int(os.environ.get("COMP_CWORD", 0))
    bash_words = os.environ.get("COMP_WORDS", "").split("\n")[: cursor_index + 1]
    words = re.sub(r"\n:(\n|$)", ":", "\n".join(bash_words)).split("\n")
    prefix = ""
    if len(words) < len(bash_words):
        os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
        prefix = words[-1][: words[-1].rfind(":") + 1]
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            yield
    finally:
        print(*(line.removeprefix(prefix) for line in output.getvalue().splitlines()), sep="\n")

"""Shell completion of models' names."""

import contextlib
import io
import os
import re
from collections.abc import Iterator

from llmrun.errors import Error


def model_names() -> list[str]:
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
    """Bash cuts `smollm2:360m` into three words, and replaces only the last."""
    if os.environ.get("_LLMRUN_COMPLETE") != "complete_bash":
        yield
        return
    typed = os.environ.get("COMP_WORDS", "").split("\n")[: int(os.environ.get("COMP_CWORD", 0)) + 1]
    words = re.sub(r"\n:(\n|$)", ":", "\n".join(typed)).split("\n")
    if len(words) < len(typed):
        os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    kept = words[-1][: words[-1].rfind(":") + 1] if len(words) < len(typed) else ""
    try:
        with contextlib.redirect_stdout(output := io.StringIO()):
            yield
    finally:
        print(*(line.removeprefix(kept) for line in output.getvalue().splitlines()), sep="\n")

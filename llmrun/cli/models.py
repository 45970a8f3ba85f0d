"""`llmrun pull`, `ls` and `rm`."""

from pathlib import Path
from typing import Annotated

import typer

from llmrun.cli.output import print_table, say
from llmrun.errors import ModelError
from llmrun.terminal import printable
from llmrun.units import size

Names = Annotated[list[str], typer.Argument(metavar="MODEL...", show_default=False)]


def pull(models: Names) -> None:
    """Fetch models, convert them if need be, and print their paths."""
    from llmrun.store.header import read_header
    from llmrun.store.obtain import obtain

    for model in models:
        print(printable(str(read_header(obtain(model)).path)))


def ls(
    everything: Annotated[bool, typer.Option("-a", "--all", help="Add the catalogue's other models.")] = False,
) -> None:
    """List the models that llmrun has fetched or converted."""
    from llmrun.store.catalogue import catalogue
    from llmrun.store.records import records
    from llmrun.store.references import name_of

    rows = {
        name_of(record): (record.quant, size(sum(Path(file).stat().st_size for file in record.files)), record.files[0])
        for record in records()
        if record.is_whole
    }
    if not (rows or everything):
        say("No models yet. `llmrun ls --all` lists some to pull.")
        return
    others = {
        name: (
            entry.quant,
            size(entry.gigabytes * 1e9),
            f"not pulled{'' if entry.tested else ', untested'}: {entry.about}",
        )
        for name, entry in catalogue().entries.items()
        if everything and name not in rows
    }
    print_table(
        ("NAME", "QUANT", "SIZE", "PATH"), ((name, *row) for name, row in (*sorted(rows.items()), *others.items()))
    )


def rm(models: Names) -> None:
    """Delete what llmrun fetched or made for these models."""
    from llmrun.store.removal import removal

    for model in models:
        removal(model)  # one wrong name deletes nothing
    for model in dict.fromkeys(models):
        doomed = removal(model)
        try:
            say(f"Removed {model}, freeing {size(doomed.carry_out())}.")
        except OSError as error:
            raise ModelError(f"{model} can't be removed: {error}. Close any program that uses it.") from None
        if doomed.foreign:
            say(f"Left {len(doomed.foreign)} file(s) in {doomed.foreign[0].parent}, which another program downloaded.")

"""Implements `llmrun pull`, `ls` and `rm`, which manage the models on disk."""

from typing import Annotated

import typer

from llmrun.cli.completion import model_names
from llmrun.cli.output import print_table, say
from llmrun.cli.parameters import ModelsDir, Presets
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.system.terminal import printable

ModelNames = Annotated[
    list[str],
    typer.Argument(metavar="MODEL...", help="By any of their names.", show_default=False, autocompletion=model_names),
]


def pull(models: ModelNames, presets: Presets = None, models_dir: ModelsDir = None) -> None:
    """Fetch models with their draft heads and projectors, convert them if need be, and print their paths."""
    from llmrun.store.fetch import fetch_missing_companions, fetch_model, is_on_disk
    from llmrun.store.gguf_header import read_header
    from llmrun.store.gguf_kinds import why_no_model
    from llmrun.store.library import Library
    from llmrun.store.ollama_layouts import ollama_layout

    library = Library(presets, models_dir)
    for model in models:
        reference = library.resolve(model).model
        if is_on_disk(reference):
            fetch_missing_companions(reference)
        path = fetch_model(reference)
        header = read_header(path)  # raises if the file is not a sound GGUF
        if caveat := why_no_model(header) or ollama_layout(header):  # It is no error, since an adapter has its use.
            say(f"{model} {caveat}")
        print(printable(str(header.path)))


def ls(
    everything: Annotated[bool, typer.Option("-a", "--all", help="Add the catalogue's other models.")] = False,
    presets: Presets = None,
    models_dir: ModelsDir = None,
) -> None:
    """List llmrun's models, those of LM Studio, Ollama and the Hugging Face cache, and the presets."""
    from llmrun.store.catalogue import catalogue
    from llmrun.store.library import Library

    library = Library(presets, models_dir)
    rows = {}
    for model in library.on_disk():
        layout = model.ollama_layout
        where = f"{layout} {model.path}" if layout else str(model.path)
        rows[model.name] = (model.quant, size(model.size_bytes), model.origin, where)
    rows |= {name: ("", "", "preset", str(each.model)) for name, each in library.presets.items()}
    if not (rows or everything):
        say("No models yet. `llmrun ls --all` lists some to pull.")
        return
    if everything:
        for name, entry in catalogue().entries.items():
            state = "not pulled" if entry.tested else "not pulled, untested"
            rows.setdefault(name, (entry.quant, size(entry.gigabytes * 1e9), "catalogue", f"{state}: {entry.about}"))
    print_table(("NAME", "QUANT", "SIZE", "FROM", "PATH"), ((name, *row) for name, row in rows.items()))


def rm(models: ModelNames, models_dir: ModelsDir = None) -> None:
    """Delete what llmrun fetched or made for these models."""
    from llmrun.store.library import Library
    from llmrun.store.removal import removal

    # Check every name first, so that a call with one wrong name deletes nothing.
    for model in models:
        try:
            removal(model)
        except ModelError:
            if found := Library(None, models_dir).external_copy(model):
                raise ModelError(
                    f"{found.name} is not llmrun's to delete: it is read in place from {found.path} ({found.origin}). "
                    "Remove it with the program that put it there. Nothing was deleted."
                ) from None
            raise
    for model in dict.fromkeys(models):
        files = removal(model)
        try:
            say(f"Removed {model}, freeing {size(files.delete())}.")
        except OSError as error:
            raise ModelError(f"{model} can't be removed: {error}. Close any program that uses it.") from None
        if files.foreign:
            say(f"Left {len(files.foreign)} file(s) in {files.foreign[0].parent}, which another program downloaded.")

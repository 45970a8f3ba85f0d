"""This module reads the short names of models, such as smollm2:360m, from models/catalogue.toml."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """The repository and quant that a short name stands for, and what `llmrun ls --all` says of it."""

    repo: str
    quant: str
    gigabytes: float
    about: str
    tested: bool
    reserved: bool = False  # The name means this entry even if another program has a usable model of that name.
    published: str | None = None  # a repository with GGUFs of the safetensors in `repo`


@dataclass(frozen=True)
class Catalogue:
    """The entries by short name, and the name of the model that is used when none is given."""

    default: str
    entries: dict[str, Entry]

    def entry_for(self, repo: str) -> Entry | None:
        return next((each for each in self.entries.values() if each.repo == repo), None)

    def published_for(self, repo: str) -> str | None:
        """Returns the repository that has GGUFs of this one's safetensors, if its entry names one."""
        entry = self.entry_for(repo)
        return entry.published if entry else None


@functools.cache
def catalogue() -> Catalogue:
    """Returns the catalogue, which is read once."""
    in_wheel = Path(__file__).with_name("catalogue.toml")
    in_clone = Path(__file__).parents[2] / "models" / "catalogue.toml"
    path = in_wheel if in_wheel.exists() else in_clone
    data = tomllib.loads(path.read_text(encoding="utf-8"))
    return Catalogue(data["default"], {name: Entry(**entry) for name, entry in data["models"].items()})

"""Short names for models, from models/catalogue.toml."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    repo: str
    quant: str
    gigabytes: float
    about: str
    tested: bool


@dataclass(frozen=True)
class Catalogue:
    default: str
    entries: dict[str, Entry]


@functools.cache
def catalogue() -> Catalogue:
    in_wheel = Path(__file__).with_name("catalogue.toml")
    path = in_wheel if in_wheel.exists() else Path(__file__).parents[2] / "models" / "catalogue.toml"
    data = tomllib.loads(path.read_text(encoding="utf-8"))
    return Catalogue(data["default"], {name: Entry(**entry) for name, entry in data["models"].items()})

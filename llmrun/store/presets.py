"""The file of presets: names for models with their own options."""

import contextlib
import functools
import operator
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmrun.config import checks
from llmrun.config.load_options import OPTION_NAMES, LoadOptions, load_options
from llmrun.config.model_params import ModelParams
from llmrun.config.sampling_params import DEFAULTABLE, SamplingParams
from llmrun.errors import ArgumentError
from llmrun.system.stored_json import version_fault

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Preset:
    """Any other name of a model is one too, that sets nothing."""

    name: str
    model: str | Path
    aliases: tuple[str, ...] = ()
    pinned: bool = False
    load: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # the start of a message about it

    def options(self, params: ModelParams | None, keywords: Mapping[str, Any]) -> LoadOptions:
        """What the caller gives wins."""
        plain = ModelParams()
        own = {name: value for name, value in self.load.items() if keywords.get(name) is None}
        own = {name: own[name] for name in own if getattr(params or plain, name, None) == getattr(plain, name, None)}
        try:
            return load_options(params, {**keywords, **own})
        except ArgumentError as error:
            raise ArgumentError(f"{self.where}{error}") from None


def index_by_name(presets: Iterable[Preset]) -> dict[str, Preset]:
    """And by alias."""
    index: dict[str, Preset] = {}
    for preset in presets:
        for name in (preset.name, *preset.aliases):
            if (other := index.setdefault(name, preset)) != preset:
                raise ArgumentError(
                    f"{preset.where}Both {other.model} and {preset.model} would be called {name!r}. "
                    "Give each a name of its own, in a file of presets."
                )
    return index


def read_presets(path: Path) -> tuple[dict[str, Preset], str | None]:
    """By name, and the name of the one that answers unknown names."""
    try:
        file = _File(path)
    except OSError as error:
        raise ArgumentError(f"The presets in {path} can't be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid TOML in UTF-8: {error}. Correct it.") from None
    return file.read()


class _File:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, path.read_text(encoding="utf-8-sig")
        self._content = tomllib.loads(self._text)

    def read(self) -> tuple[dict[str, Preset], str | None]:
        with self._blaming("version"):
            if fault := version_fault(self._content.get("version", FORMAT_VERSION), FORMAT_VERSION):
                raise ArgumentError(f"This file {fault}.")
        default = self._table((), "key of this file", ("version", "default", "presets")).get("default")
        presets = {name: self._preset(name) for name in self._table(("presets",))}
        names = index_by_name(presets.values())
        if default is not None:
            with self._blaming("default"):
                checks.known_names("preset", [checks.text("default", default)], names)
        return presets, default

    def _preset(self, name: str) -> Preset:
        keys = ("presets", name)
        with self._blaming(*keys):
            checks.c_text("A preset's name", name)
        for key, value in self._table(keys).items():
            with self._blaming(*keys, key):
                if isinstance(value, dict) and "model" in value:
                    raise ArgumentError(f'A name with a dot needs quotes, as in [presets."{name}.{key}"].')
        table = self._table(keys, "key of a preset", ("model", "aliases", "pinned", "load", "sampling"))
        with self._blaming(*keys):
            if "model" not in table:
                raise ArgumentError(f'The preset {name!r} has no model. Add model = "NAME".')
        with self._blaming(*keys, "model"):
            model = self._beside(checks.c_text("model", table["model"]))
        with self._blaming(*keys, "aliases"):
            aliases = tuple(
                checks.c_text("An alias", each) for each in checks.texts("aliases", table.get("aliases", ()))
            )
        with self._blaming(*keys, "pinned"):
            pinned = checks.flag("pinned", table.get("pinned", False))
        sampling = self._table((*keys, "sampling"), "sampling option", DEFAULTABLE)
        for setting, value in sampling.items():
            with self._blaming(*keys, "sampling", setting):
                SamplingParams().updated({setting: value})
        load = dict(self._table((*keys, "load"), "load option", OPTION_NAMES))
        for option in load.keys() & {"lora", "chat_template_file", "draft_model"}:
            value = load[option]
            load[option] = [*map(self._beside, value)] if isinstance(value, list) else self._beside(value)
        return Preset(name, model, aliases, pinned, load, sampling, f"{self._path}, preset {name!r}: ")

    def _beside(self, value: Any) -> Any:
        """A relative path starts from the file's folder."""
        with contextlib.suppress(OSError, TypeError, ValueError):
            if (path := self._path.parent / value).exists():
                return path
        return value

    def _table(self, keys: tuple[str, ...], kind: str = "", known: Collection[str] = ()) -> dict[str, Any]:
        table = functools.reduce(lambda table, key: table.get(key, {}), keys, self._content)
        with self._blaming(*keys):
            if not isinstance(table, dict):
                raise ArgumentError(f"{keys[-1]} must be a table, not {checks.brief(table)}.")
        for key in table if kind else ():
            with self._blaming(*keys, key):
                checks.known_names(kind, [key], known)
        return table

    @contextlib.contextmanager
    def _blaming(self, *keys: str) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"{self._path}, line {self._line_of(keys)}: {error}") from None

    def _line_of(self, keys: tuple[str, ...]) -> int:
        """tomllib keeps no places. It is the line after the longest start of the file that parses and lacks the key."""
        lines, lacking = self._text.split("\n"), 0
        for count in range(1, len(lines) + 1):
            try:
                functools.reduce(operator.getitem, keys, tomllib.loads("\n".join(lines[:count])))
                break
            except (KeyError, TypeError):
                lacking = count
            except tomllib.TOMLDecodeError:  # inside a value of several lines
                pass
        return lacking + 1

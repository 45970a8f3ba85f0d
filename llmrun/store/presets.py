"""This module reads presets.toml, which has named models with their options, and defaults for all and the server."""

import contextlib
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llmrun.config import checks
from llmrun.config.load_options import OPTION_NAMES, OPTIONS, PATH_OPTION_NAMES, LoadOptions, load_options
from llmrun.config.model_params import ModelParams
from llmrun.config.sampling_params import DEFAULTABLE, SamplingParams
from llmrun.config.server_settings import SERVER_CHECKS, ServerSettings
from llmrun.config.template_options import template_options_of
from llmrun.errors import ArgumentError
from llmrun.system.stored_json import version_fault

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Defaults:
    """The `load` and `sampling` tables at the top of a file of presets, which hold for every model."""

    load: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # their file, as the start of an error message


@dataclass(frozen=True)
class Preset:
    """A name for a model, with options. A model that is named in any other way becomes a preset with no options."""

    name: str
    model: str | Path
    aliases: tuple[str, ...] = ()
    pinned: bool = False
    load: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # its file and name, as the start of an error message
    defaults: Defaults = Defaults()

    @property
    def has_own_options(self) -> bool:
        return bool(self.load or self.sampling)

    @property
    def load_keywords(self) -> dict[str, Any]:
        """Returns its own load options over those that hold for every model. They are not checked yet."""
        return {**self.defaults.load, **self.load}

    @property
    def settings(self) -> dict[str, Any]:
        """Returns its own sampling settings over those that hold for every model."""
        return {**self.defaults.sampling, **self.sampling}

    def options(self, params: ModelParams | None, keywords: Mapping[str, Any]) -> LoadOptions:
        """Returns the checked load options. What the caller sets in `params` or `keywords` wins over the preset."""
        defaults = ModelParams()
        from_preset = {}
        for name, value in self.load_keywords.items():
            is_set_in_params = getattr(params or defaults, name, None) != getattr(defaults, name, None)
            if keywords.get(name) is None and not is_set_in_params:
                from_preset[name] = value
        try:
            own = template_options_of(self.load).over(template_options_of(self.defaults.load))
            for_template = template_options_of(keywords).over(own)
            return load_options(params, {**keywords, **from_preset, **vars(for_template)})
        except ArgumentError as error:
            raise ArgumentError(f"{self.where or self.defaults.where}{error}") from None


class PresetsFile(NamedTuple):
    """The checked contents of a file of presets."""

    presets: dict[str, Preset]  # by name
    default: str | None  # the name of the one that answers unknown names
    defaults: Defaults = Defaults()
    server: ServerSettings = ServerSettings()


def index_by_name(presets: Iterable[Preset]) -> dict[str, Preset]:
    """Returns the presets by name and by alias. Raises ArgumentError if two would share a name."""
    index: dict[str, Preset] = {}
    for preset in presets:
        for name in (preset.name, *preset.aliases):
            other = index.setdefault(name, preset)
            if other != preset:
                raise ArgumentError(
                    f"{preset.where}Both {other.model} and {preset.model} would be called {name!r}. "
                    "Give each a name of its own, in a file of presets."
                )
    return index


def read_presets(path: Path) -> PresetsFile:
    """Returns a file's presets. Raises ArgumentError, with the line, for any mistake in it."""
    try:
        parser = _Parser(path)
    except OSError as error:
        raise ArgumentError(f"The presets in {path} can't be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid TOML in UTF-8: {error}. Correct it.") from None
    return parser.read()


class _Parser:
    """Checks one file of presets. A tuple of `keys` is the path to a value, such as ("presets", "coder", "load")."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = path.read_text(encoding="utf-8-sig")  # Editors on Windows may start it with a byte order mark.
        self._content = tomllib.loads(self._text)

    def read(self) -> PresetsFile:
        with self._errors_at("version"):
            if fault := version_fault(self._content.get("version", FORMAT_VERSION), FORMAT_VERSION):
                raise ArgumentError(f"This file {fault}.")
        known = ("version", "default", "presets", "load", "sampling", "server")
        default = self._table((), "key of this file", known).get("default")
        defaults = self._defaults()
        presets = {name: self._preset(name, defaults) for name in self._table(("presets",))}
        names = index_by_name(presets.values())
        if default is not None:
            with self._errors_at("default"):
                checks.known_names("preset", [checks.text("default", default)], names)
        return PresetsFile(presets, default, defaults, self._server())

    def _defaults(self) -> Defaults:
        load = self._load(("load",))
        for option, value in load.items():
            with self._errors_at("load", option):
                OPTIONS[option].check(option, value)
        return Defaults(load, self._sampling(("sampling",)), f"With the defaults in {self._path}: " if load else "")

    def _server(self) -> ServerSettings:
        values = {}
        for name, value in self._table(("server",), "setting of the server", SERVER_CHECKS).items():
            with self._errors_at("server", name):
                values[name] = SERVER_CHECKS[name](name, value)
        if "log_file" in values:
            values["log_file"] = str(self._path.parent / os.path.expanduser(values["log_file"]))  # noqa: PTH111
        return ServerSettings(**values)

    def _preset(self, name: str, defaults: Defaults) -> Preset:
        keys = ("presets", name)
        with self._errors_at(*keys):
            checks.c_text("A preset's name", name)
        for key, value in self._table(keys).items():
            with self._errors_at(*keys, key):
                if isinstance(value, dict) and "model" in value:
                    raise ArgumentError(f'A name with a dot needs quotes, as in [presets."{name}.{key}"].')
        table = self._table(keys, "key of a preset", ("model", "aliases", "pinned", "load", "sampling"))
        with self._errors_at(*keys):
            if "model" not in table:
                raise ArgumentError(f'The preset {name!r} has no model. Add model = "NAME".')
        with self._errors_at(*keys, "model"):
            model = self._relative_to_file(checks.c_text("model", table["model"]))
        with self._errors_at(*keys, "aliases"):
            aliases = tuple(
                checks.c_text("An alias", each) for each in checks.texts("aliases", table.get("aliases", ()))
            )
        with self._errors_at(*keys, "pinned"):
            pinned = checks.flag("pinned", table.get("pinned", False))
        sampling = self._sampling((*keys, "sampling"))
        load = self._load((*keys, "load"))
        return Preset(name, model, aliases, pinned, load, sampling, f"{self._path}, preset {name!r}: ", defaults)

    def _sampling(self, keys: tuple[str, ...]) -> dict[str, Any]:
        sampling = self._table(keys, "sampling option", DEFAULTABLE)
        for setting, value in sampling.items():
            with self._errors_at(*keys, setting):
                SamplingParams().updated({setting: value})
        return sampling

    def _load(self, keys: tuple[str, ...]) -> dict[str, Any]:
        load = dict(self._table(keys, "load option", OPTION_NAMES))
        for option in load.keys() & PATH_OPTION_NAMES:
            value = load[option]
            if isinstance(value, list):
                load[option] = [self._relative_to_file(each) for each in value]
            else:
                load[option] = self._relative_to_file(value)
        return load

    def _relative_to_file(self, value: Any) -> Any:
        """Returns the value as a path from the file's folder, if something is there, or else unchanged."""
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = self._path.parent / value
            if path.exists():
                return path
        return value

    def _table(self, keys: tuple[str, ...], kind: str = "", known: Collection[str] = ()) -> dict[str, Any]:
        """Returns a table, or an empty one if it is absent. If a `kind` of key is given, each key must be `known`."""
        table = self._content
        for key in keys:
            table = table.get(key, {})
        with self._errors_at(*keys):
            if not isinstance(table, dict):
                raise ArgumentError(f"{keys[-1]} must be a table, not {checks.brief(table)}.")
        if kind:
            for key in table:
                with self._errors_at(*keys, key):
                    checks.known_names(kind, [key], known)
        return table

    @contextlib.contextmanager
    def _errors_at(self, *keys: str) -> Iterator[None]:
        """Adds the file and the value's line to an ArgumentError that is raised inside."""
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"{self._path}, line {self._line_of(keys)}: {error}") from None

    def _line_of(self, keys: tuple[str, ...]) -> int:
        """Returns the line on which a value starts.

        tomllib keeps no positions, so this is the line after the longest start of the file that parses and lacks the
        key.
        """
        lines = self._text.split("\n")
        last_without_key = 0
        for count in range(1, len(lines) + 1):
            try:
                value = tomllib.loads("\n".join(lines[:count]))
                for key in keys:
                    value = value[key]
                break
            except (KeyError, TypeError):
                last_without_key = count
            except tomllib.TOMLDecodeError:  # The cut is inside a value of several lines.
                pass
        return last_without_key + 1

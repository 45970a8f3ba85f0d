"""Defines how a load option is declared: as a dataclass field that also holds its check and its flags.

Everything else follows from that field:

- Its name is the keyword of `llmrun.load`, `plan` and `Pool`, and the key in a preset's `load` table.
- `cli/load_flags.py` gives its flags to `chat`, `serve` and `plan`.
- `cli/environment.py` names a variable after each flag: `--ctx-size` has LLMRUN_CTX_SIZE.
- `scripts/reference.py` writes its row in docs/options.md.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

# A check takes an option's name and a value. It returns the value as it is stored, or raises ArgumentError.
Check = Callable[[str, object], Any]


class Group(enum.Enum):
    """The subjects by which `--help` and the reference order the options. The values are the reference's headings."""

    COMPUTE = "Context, batches and threads"
    ROPE = "RoPE scaling"
    WORKERS = "Workers"
    DEVICES = "Devices and memory"
    TENSORS = "Layers and tensors"
    MODEL = "The model's files"
    CHAT = "Defaults for chats"
    SPECULATION = "Speculative decoding"
    IDLE = "Idle models"


class Flag:
    """One command-line flag with all its spellings, described in the manner of argparse's `add_argument`.

    `type` is what the command line reads: `int`, `float`, `str`, `bool` for a switch, or `list` for a flag that may
    be repeated. If the flag is given, `parse` turns what was read into the keyword's value, where None means "left
    out". The option's check runs afterwards. `dest` names the command's parameter, by default after the option; the
    flags of one option need different ones.
    """

    def __init__(
        self,
        *names: str,
        help: str,
        type: type = str,
        metavar: str = "N",
        parse: Callable[[Any], object] | None = None,
        dest: str | None = None,
    ) -> None:
        self.names = names
        self.help = help
        self.type = type
        self.metavar = metavar
        self.parse = parse
        self.dest = dest


class Option(NamedTuple):
    """Holds what `option` was told about one field."""

    flags: tuple[Flag, ...]
    default: object
    check: Check
    group: Group
    is_path: bool
    combine: Callable[[list[Any]], object]


def option(
    *flags: Flag,
    default: object = None,
    check: Check,
    group: Group,
    is_path: bool = False,
    is_hashable: bool = True,
    combine: Callable[[list[Any]], object] = operator.itemgetter(0),
) -> Any:
    """Returns the dataclass field that declares a load option.

    If several of its flags are given, `combine` gets their values, and by default the first one declared wins.
    `is_path` says that a value may be a path, which in a preset starts from the presets file's folder.
    A value that isn't hashable is left out of the hash of its options, and so of a Plan's.
    """
    declared = Option(flags, default, check, group, is_path, combine)
    return dataclasses.field(default=default, hash=is_hashable, metadata={"option": declared})


def options_of(dataclass: type) -> dict[str, Option]:
    """Returns the options that a dataclass declares, by name and in the order of its fields."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(dataclass) if field.metadata}

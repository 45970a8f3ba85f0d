"""Defines the click command of `chat`, `serve` and `plan`, which takes llama-server's flags and groups its help."""

import textwrap
from typing import Any

from typer.core import TyperCommand

from llmrun.cli.foreign_flags import CommandFlags, translated
from llmrun.cli.output import say
from llmrun.config.option import Group

_EPILOG = (
    "A model card's command line for llama-server works here, with -hf OWNER/REPO[:QUANT] or -m FILE for the model. "
    "A flag that llmrun doesn't take gets a line on what to do. docs/options.md has every option in full."
)
_NAMED_ONLY = (Group.ROPE.value,)  # groups that few need
_FLAG_COLUMNS = 30


class ModelCommand(TyperCommand):
    """Rewrites its arguments before click parses them, and shows its options under their groups' headings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # a shell is not completing a word
            of_serve = _arities(ctx.parent.command.commands["serve"], ctx) if ctx.parent else {}
            args = translated(args, CommandFlags(_arities(self, ctx), of_serve, drops_those=self.name == "plan"), say)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[Any]] = {}
        for parameter in self.get_params(ctx):
            heading = "Arguments" if parameter.param_type_name == "argument" else "Options"
            groups.setdefault(getattr(parameter, "rich_help_panel", None) or heading, []).append(parameter)
        for heading, parameters in groups.items():
            with formatter.section(heading):
                if heading in _NAMED_ONLY:
                    names = " ".join(each.opts[0] for each in parameters)
                    text = textwrap.fill(f"As in llama-server: {names}", formatter.width - 2, break_on_hyphens=False)
                    formatter.write(textwrap.indent(f"{text}\n", "  "))
                else:
                    formatter.write_dl([_entry(each, ctx) for each in parameters], _FLAG_COLUMNS)
        formatter.write_paragraph()
        formatter.write_text(_EPILOG)


def _entry(parameter: Any, ctx: Any) -> tuple[str, str]:
    """Returns an option's usage and its help, which names its variable in one word."""
    usage = parameter.metavar if parameter.param_type_name == "argument" else None
    variable = f" ${parameter.envvar}" if parameter.envvar else ""
    return usage or parameter.get_help_record(ctx)[0], f"{parameter.help}{variable}"


def _arities(command: Any, ctx: Any) -> dict[str, int]:
    options = [each for each in command.get_params(ctx) if each.param_type_name == "option"]
    return {flag: 0 if option.is_flag else 1 for option in options for flag in option.opts}

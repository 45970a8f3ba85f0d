"""Implements `llmrun doctor`, which prints the findings of `cli/diagnostics.py`."""

from typing import Annotated

import typer

from llmrun.cli.load_flags import Rpc
from llmrun.cli.output import show_log
from llmrun.cli.parameters import AsJson, Presets
from llmrun.config.flag_parsers import split_commas
from llmrun.config.server_settings import DEFAULT_PORT
from llmrun.system.terminal import printable

_LEVEL_WIDTH = 8
_SUBJECT_WIDTH = 10


def doctor(
    rpc: Rpc = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="That `serve` is to use.")] = DEFAULT_PORT,
    presets: Presets = None,
    as_json: AsJson = False,
) -> None:
    """Check the build, GPUs, disk, ports and workers, and say how to mend each fault."""
    import json
    from dataclasses import asdict

    from llmrun.cli.diagnostics import examine

    show_log(verbose=False)
    findings = []
    for finding in examine(split_commas(rpc), port, presets):
        findings.append(finding)
        if not as_json:
            line = finding.level.ljust(_LEVEL_WIDTH) + finding.subject.ljust(_SUBJECT_WIDTH) + finding.text
            if finding.fix:
                indent = " " * (_LEVEL_WIDTH + _SUBJECT_WIDTH)
                line += f"\n{indent}Fix: {finding.fix}"
            print(printable(line), flush=True)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings))}, indent=2))
    if any(each.level == "error" for each in findings):
        raise typer.Exit(1)

"""`llmrun devices`."""

from typing import Annotated

import typer

from llmrun.cli.load_flags import Rpc, split_commas
from llmrun.cli.output import print_table
from llmrun.errors import WorkerError
from llmrun.units import size


def devices(rpc: Rpc = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the devices that a model can use, under the names that -dev and --layers take."""
    import json

    from llmrun.devices import remote_devices
    from llmrun.measure.devices import local_devices
    from llmrun.rpc import Worker, probe_each

    answers = probe_each(split_commas(rpc))
    found = [*remote_devices(each for each in answers if isinstance(each, Worker)), *local_devices()]
    if as_json:
        fields = ("name", "kind", "description", "free_bytes", "total_bytes")
        print(json.dumps({"devices": [{name: getattr(each, name) for name in fields} for each in found]}, indent=2))
    else:
        rows = (
            (each.name, each.kind, size(each.free_bytes), size(each.total_bytes), each.description) for each in found
        )
        print_table(("NAME", "KIND", "FREE", "TOTAL", "DESCRIPTION"), rows)
    if failures := [str(each) for each in answers if isinstance(each, WorkerError)]:
        raise WorkerError("\n".join(failures))

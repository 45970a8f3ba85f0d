"""`llmrun worker`."""

from typing import Annotated

import typer

from llmrun.cli.load_flags import option, split_commas
from llmrun.cli.output import say, show_log
from llmrun.errors import ArgumentError


def worker(
    plain: Annotated[bool, typer.Option("--plain", help="Speak bare ggml RPC, with no authentication.")] = False,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any free one.")] = "127.0.0.1:50052",
    device: Annotated[
        list[str] | None, option("--device", metavar="NAME,...", help="What to lend; by default the GPUs, or the CPU.")
    ] = None,
    threads: Annotated[int | None, option("-t", "--threads", help="CPU threads; by default one per core.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Let --plain listen beyond loopback.")] = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Show llama.cpp's log.")] = False,
) -> None:
    """Lend this machine's devices to a model that runs elsewhere."""
    from llmrun import checks
    from llmrun.cluster import plain_worker
    from llmrun.devices import default_threads
    from llmrun.options import LIMITS

    if not plain:
        raise ArgumentError("Only plain workers exist in this version, and they have no authentication. Add --plain.")
    show_log(verbose)
    threads = default_threads() if threads is None else checks.integer("--threads", threads, *LIMITS["threads"])
    plain_worker.run(listen, split_commas(device), threads, insecure, say)

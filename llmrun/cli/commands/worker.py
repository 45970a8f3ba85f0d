"""Implements `llmrun worker`, which runs a paired worker, or a plain one that speaks bare ggml RPC."""

from typing import Annotated

import typer

from llmrun.cli.output import say, show_log
from llmrun.cli.parameters import Verbose, value_flag
from llmrun.cli.service_unit import PrintUnit, print_unit
from llmrun.cli.shutdown import drain_seconds, exit_cleanly_on_request
from llmrun.config.flag_parsers import split_commas
from llmrun.config.server_settings import DEFAULT_DRAIN_S
from llmrun.errors import ArgumentError

_DEFAULT_CACHE = "32G"
_DEFAULT_PLAIN_ADDRESS = "127.0.0.1:50052"


def worker(
    context: typer.Context,
    listen: Annotated[
        str | None,
        value_flag(
            "--listen",
            metavar="HOST:PORT",
            help="By default 0.0.0.0:50060 or the next free port; for --plain, 127.0.0.1:50052.",
        ),
    ] = None,
    name: Annotated[str | None, value_flag("--name", metavar="NAME", help="By default this machine's.")] = None,
    device: Annotated[
        list[str] | None,
        value_flag("--device", metavar="NAME,...", help="What to lend; by default the GPUs and the RAM."),
    ] = None,
    memory: Annotated[
        str | None,
        value_flag("--memory", metavar="SIZE", help="The most to lend, to all clients together, such as 6G."),
    ] = None,
    cache: Annotated[
        str | None, value_flag("--cache", metavar="SIZE", help="Disk space for weights; by default 32G, and 0 is none.")
    ] = None,
    threads: Annotated[
        int | None, value_flag("-t", "--threads", help="CPU threads; by default one per fast core.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Speak bare ggml RPC, with no authentication.")] = False,
    insecure: Annotated[bool, typer.Option("--insecure", help="Let --plain listen beyond loopback.")] = False,
    drain: Annotated[
        float | None,
        value_flag(
            "--drain", metavar="SECONDS", help=f"How long work may go on after SIGTERM; by default {DEFAULT_DRAIN_S}."
        ),
    ] = None,
    unit: PrintUnit = None,
    verbose: Verbose = False,
) -> None:
    """Lend this machine's devices to a model that runs elsewhere."""
    import math

    from llmrun.cluster.pairing.peers import checked_name
    from llmrun.cluster.worker import plain_worker
    from llmrun.config.load_options import OPTIONS
    from llmrun.config.units import parse_size
    from llmrun.system.machine import default_threads
    from llmrun.system.sockets import split_endpoint

    if context.invoked_subcommand:
        _refuse_flags_before_subcommand(context)
        return
    show_log(verbose)
    exit_cleanly_on_request()
    threads = default_threads() if threads is None else OPTIONS["threads"].check("--threads", threads)
    if insecure and not plain:
        raise ArgumentError("--insecure is for --plain. Without that, only paired machines get in; leave it out.")
    for flag, value in (("--name", name), ("--memory", memory), ("--cache", cache), ("--drain", drain)):
        if plain and value is not None:
            raise ArgumentError(
                f"A plain worker has no {flag}. Leave out --plain and pair with it, or leave out {flag}."
            )
    cap_bytes = math.inf if memory is None else parse_size("--memory", memory)
    cache_bytes = parse_size("--cache", _DEFAULT_CACHE if cache is None else cache)
    drain_s = drain_seconds(drain)
    if unit is not None:
        if listen is not None:  # only the address is checked, since the running service may hold the port
            host, _ = split_endpoint(listen, lowest_port=0)
            may_leave_loopback = insecure or not plain
            plain_worker.checked_address(f"{host}:0", may_leave_loopback)
        print_unit(unit, "worker", drain_s, instance=None if name is None else checked_name(name))
    elif plain:
        address = _DEFAULT_PLAIN_ADDRESS if listen is None else listen
        plain_worker.run(address, split_commas(device), threads, insecure, say)
    else:
        _run_paired(listen, name, split_commas(device), threads, cap_bytes, cache_bytes, drain_s)


def _refuse_flags_before_subcommand(context: typer.Context) -> None:
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if source and source.name == "COMMANDLINE":
            command = f"llmrun worker {context.invoked_subcommand}"
            raise ArgumentError(f"{flag.opts[-1]} in that place is for starting a worker. See `{command} --help`.")


def _run_paired(
    listen: str | None,
    name: str | None,
    devices: list[str],
    threads: int,
    cap_bytes: float,
    cache_bytes: int,
    drain_s: float,
) -> None:
    """Prints a pairing code, and serves paired clients until the process is told to stop."""
    import math

    from llmrun.cli.commands.pairing import show_code
    from llmrun.cluster.worker.memory_budget import MemoryBudget
    from llmrun.cluster.worker.paired_worker import PairedWorker, listener_for
    from llmrun.cluster.worker.state import WorkerState
    from llmrun.config.units import size

    with WorkerState.claimed(name) as state, listener_for(state, listen) as listener:
        budget = MemoryBudget(devices, threads, cap_bytes)
        paired_worker = PairedWorker(state, budget, cache_bytes, say)
        offered = ", ".join(f"{each.name} ({budget.describe(index)})" for index, each in enumerate(budget.devices))
        ip, port = listener.getsockname()
        cap = "" if cap_bytes == math.inf else f"{size(cap_bytes)} of "
        say(f"Listening on {ip}:{port} as {state.name}, lending {cap}{offered}.")
        if clients := state.clients.all():
            say(f"Paired with {', '.join(each.name for each in clients)}.")
        show_code(state, (ip, port))
        try:
            paired_worker.run(listener)
        except SystemExit:  # raised by SIGTERM; a second one ends the drain
            paired_worker.drain(drain_s)

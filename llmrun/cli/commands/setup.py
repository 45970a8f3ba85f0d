"""Implements `llmrun setup`, which fetches or compiles llama.cpp unless the build in use is already the right one."""

from typing import Annotated

import typer

from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag


def setup(
    backend: Annotated[
        str | None,
        value_flag("--backend", metavar="NAME", help="cuda, metal, rocm, vulkan, cpu, or auto to detect it anew."),
    ] = None,
    compiles: Annotated[bool, typer.Option("--build", help="Compile it, and take no published archive.")] = False,
) -> None:
    """Get llama.cpp with RPC and this machine's GPU, into llmrun's own folder."""
    from llmrun.config import checks
    from llmrun.toolchain import builds, provision
    from llmrun.toolchain.backend import BACKEND_NAMES, gpus_present

    if backend is not None:
        name = checks.one_of("--backend", backend.lower(), (*BACKEND_NAMES, "auto"))
        provision.set_up(None if name == "auto" else name, compiles, anew=True)
    elif compiles:
        provision.set_up(builds.asked_backend(), compiles=True)
    else:
        provision.improve()
    if build := builds.in_use():
        if not (build.gpu_backends or builds.asked_backend()):
            for name, missing_toolkit in gpus_present():
                if missing_toolkit:
                    say(f"To compile for this machine's {name} device, install {missing_toolkit}, and run this again.")
        say(f"Ready: {build} ({build.origin}), in {build.libraries}.")

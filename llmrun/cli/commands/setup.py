"""Implements `llmrun setup`, which fetches or compiles llama.cpp unless the build in use is already the right one."""

import os
from typing import Annotated

import typer

from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag


def setup(
    backend: Annotated[
        str | None,
        value_flag("--backend", metavar="NAME", help="cuda, metal, rocm, vulkan or cpu; by default it is detected."),
    ] = None,
    compiles: Annotated[bool, typer.Option("--build", help="Compile it, and take no published archive.")] = False,
) -> None:
    """Get llama.cpp with RPC and this machine's GPU, into llmrun's own folder."""
    from llmrun.config import checks
    from llmrun.toolchain import builds, provision
    from llmrun.toolchain.backend import BACKEND_NAMES, gpus_present

    if backend is not None:
        provision.set_up(checks.one_of("--backend", backend.lower(), BACKEND_NAMES), compiles)
    elif compiles or _could_be_better():
        provision.set_up(builds.asked_backend(), compiles or builds.asked_to_compile())
    if build := builds.in_use():
        if not (build.gpu_backends or builds.asked_backend()):
            for name, missing_toolkit in gpus_present():
                if missing_toolkit:
                    say(f"To compile for this machine's {name} device, install {missing_toolkit}, and run this again.")
        say(f"Ready: {build} ({build.origin}), in {build.libraries}.")


def _could_be_better() -> bool:
    """True if a set-up may give more than the build in use."""
    from llmrun.toolchain import builds, mirror, provision

    build = builds.in_use()
    if not build or provision.lacking(rpc=True) or not build.has_vision or os.environ.get("CMAKE_ARGS"):
        return True
    if build.is_from_archive and not mirror.is_off():  # A better one may work by now, and this one is checked again.
        return True
    is_cpu_by_default = not build.gpu_backends and not builds.asked_backend()
    return is_cpu_by_default and provision.best_backend() != "CPU"

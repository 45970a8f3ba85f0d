"""`llmrun setup`."""

import os
from typing import Annotated

from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag


def setup(
    backend: Annotated[
        str | None,
        value_flag("--backend", metavar="NAME", help="cuda, metal, rocm, vulkan or cpu; by default it is detected."),
    ] = None,
) -> None:
    """Build llama.cpp with RPC and this machine's GPU, in llmrun's own folder."""
    from llmrun.config import checks
    from llmrun.toolchain import builds, provision
    from llmrun.toolchain.backend import BACKEND_NAMES, choose

    if backend is not None:
        provision.set_up(checks.one_of("--backend", backend.lower(), BACKEND_NAMES))
    else:
        build, asked = builds.in_use(), builds.asked_backend()
        has_idle_gpu = build and not (asked or build.gpu_backends) and choose("").backend != "CPU"
        if provision.lacking(rpc=True) or has_idle_gpu or os.environ.get("CMAKE_ARGS"):
            provision.set_up(asked)
    if build := builds.in_use():
        say(f"Ready: {build}, in {build.libraries}.")

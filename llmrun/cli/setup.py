"""`llmrun setup`."""

import os
from typing import Annotated

from llmrun.cli.load_flags import option
from llmrun.cli.output import say


def setup(
    backend: Annotated[
        str | None,
        option("--backend", metavar="NAME", help="cuda, metal, rocm, vulkan or cpu; by default it is detected."),
    ] = None,
) -> None:
    """Build llama.cpp with RPC and this machine's GPU, in llmrun's own folder."""
    from llmrun import checks
    from llmrun.toolchain import builds, provision
    from llmrun.toolchain.backend import BACKEND_NAMES, choose

    if backend is not None:
        provision.set_up(checks.one_of("--backend", backend.lower(), BACKEND_NAMES))
    elif provision.lacking(rpc=True):
        provision.set_up(builds.asked_backend())
    elif (build := builds.in_use()) and (
        os.environ.get("CMAKE_ARGS") or (not build.gpu_backends and choose("").backend != "CPU")
    ):
        provision.set_up(None)
    if build := builds.in_use():
        say(f"Ready: {build}, in {build.libraries}.")

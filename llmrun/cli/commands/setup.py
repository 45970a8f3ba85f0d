"""Implements `llmrun setup`, which builds llama.cpp unless the build in use is already the right one."""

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
    from llmrun.toolchain.backend import BACKEND_NAMES, choose, gpus_present

    if backend is not None:
        provision.set_up(checks.one_of("--backend", backend.lower(), BACKEND_NAMES))
    else:
        build = builds.in_use()
        chosen_backend = builds.asked_backend()  # by an earlier --backend
        is_cpu_by_default = build and not build.gpu_backends and not chosen_backend
        has_unused_gpu = is_cpu_by_default and choose("").backend != "CPU"
        lacks_vision = build and not build.has_vision
        if provision.lacking(rpc=True) or lacks_vision or has_unused_gpu or os.environ.get("CMAKE_ARGS"):
            provision.set_up(chosen_backend)
        elif is_cpu_by_default:
            for name, missing_toolkit in gpus_present():
                say(f"To use this machine's {name} device, install {missing_toolkit}, and run this again.")
    if build := builds.in_use():
        say(f"Ready: {build}, in {build.libraries}.")

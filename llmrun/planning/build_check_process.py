"""Runs as the child process that checks an unpacked archive, before anything else uses it."""

import tempfile
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.system.child_process import answer
from llmrun.toolchain import builds
from llmrun.toolchain.source import COMMIT, SHORT_COMMIT
from llmrun.types.devices import Device

_LIBRARY_NAMES = {"CUDA": "cuda", "Vulkan": "vulkan"}  # of the GPU backends that are libraries of their own


def check(job: tuple[Path, str], _: object) -> list[str]:
    """Returns the devices on which the build in a site computes correctly. Raises SetupError for any fault.

    The job is that site, and the backend that must find a device. An error's message is a reason that fits into a line.
    """
    site, backend = job
    builds.try_out(site)
    from llmrun.native import library
    from llmrun.native.devices import local_devices
    from llmrun.native.library_files import load_fault
    from llmrun.native.projector import mtmd_bindings

    commit = library.commit()
    if len(commit) < SHORT_COMMIT or not COMMIT.startswith(commit):
        raise SetupError(f"it was built from commit {commit}, and llmrun needs {COMMIT[:SHORT_COMMIT]}")
    if not library.llama.llama_supports_rpc():
        raise SetupError(f"it has no RPC: {load_fault(library.FOLDER, 'rpc') or 'its backend refuses to start'}")
    library.ggml.bind_all()
    mtmd_bindings()

    devices = [each for each in local_devices() if each.kind == "cpu" or each.default]
    if backend != "CPU" and all(each.kind == "cpu" for each in devices):
        fault = backend in _LIBRARY_NAMES and load_fault(library.FOLDER, _LIBRARY_NAMES[backend])
        raise SetupError(
            f"its {backend} backend can't be loaded: {fault}" if fault else f"it finds no {backend} device"
        )
    _compute_on(devices)
    return ["the CPU" if each.kind == "cpu" else f"{each.name} ({each.description})" for each in devices]


def _compute_on(devices: list[Device]) -> None:
    from llmrun.planning import tiny_llama

    with tempfile.TemporaryDirectory(prefix="llmrun-") as folder:
        path = Path(folder, "tiny.gguf")
        expected = tiny_llama.logits_in_numpy(tiny_llama.write(path))
        for device in devices:
            error = tiny_llama.relative_error(tiny_llama.logits_on(device, path), expected)
            if not error <= tiny_llama.TOLERANCE:  # which NaN isn't
                raise SetupError(f"it computes a tiny model wrongly on {device.name}, with logits off by {error:.0%}")


if __name__ == "__main__":
    answer(check)

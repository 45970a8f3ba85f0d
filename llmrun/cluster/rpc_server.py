"""The child process that runs ggml's RPC server, which has no way to stop."""

from collections.abc import Callable

from llmrun.child import answer
from llmrun.devices import CPU, Device, find
from llmrun.errors import ArgumentError, WorkerError
from llmrun.toolchain import aligned_new


def serve(job: tuple[str, list[str], int], announce: Callable[[list[Device]], None]) -> None:
    aligned_new.preload()
    from llmrun.native.devices import local_devices, serve_rpc
    from llmrun.native.log import recording

    address, names, threads = job
    with recording():
        found = local_devices()
    devices = [find(name, found) for name in names] or [each for each in found if each.default] or [find(CPU, found)]
    if len(set(devices)) < len(devices):
        raise ArgumentError(f"--device {','.join(names)} names a device twice. Name it once.")
    announce(devices)
    serve_rpc(address, devices, threads)
    raise WorkerError(f"llama.cpp's RPC server could not listen on {address}. Check that the port is free.")


if __name__ == "__main__":
    answer(serve)

"""Lists this machine's devices without loading native code into the caller."""

from llmrun.toolchain import provision
from llmrun.types.devices import Device


def local_devices() -> list[Device]:
    """Returns the devices that llama.cpp finds in a child process."""
    return list(provision.call("llmrun.planning.device_list_process", "lists the devices", None))

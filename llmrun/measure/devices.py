"""Lists this machine's devices without loading native code into the caller."""

from llmrun.devices import Device
from llmrun.toolchain import provision


def local_devices() -> list[Device]:
    return list(provision.call("llmrun.measure", "lists the devices", None))

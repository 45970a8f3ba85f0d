"""Lists this machine's devices without loading native code into the caller."""

from llmrun import child
from llmrun.devices import Device


def local_devices() -> list[Device]:
    return list(child.call("llmrun.measure", "lists the devices", None))

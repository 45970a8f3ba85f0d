"""Lists this machine's devices without loading native code into the caller."""

from llmrun.toolchain import provision
from llmrun.types.devices import Device, DeviceList


def list_devices() -> DeviceList:
    """Returns what llama.cpp finds in a child process."""
    found: DeviceList = provision.call("llmrun.planning.device_list_process", "lists the devices", None)
    return found


def local_devices() -> list[Device]:
    return list_devices().devices

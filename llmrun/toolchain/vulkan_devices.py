"""This script prints "gpu" or "software" for each Vulkan device. It needs only the loader that a driver installs.

It runs as a process of its own, since a driver may crash or hang.
"""

import ctypes
import sys

_INSTANCE_CREATE_INFO = 1  # a VkStructureType
_DEVICE_TYPE_CPU = 4  # a VkPhysicalDeviceType
_LOAD_LIBRARY_SEARCH_SYSTEM32 = 0x800


class _InstanceCreateInfo(ctypes.Structure):
    """Mirrors `VkInstanceCreateInfo`, whose other fields stay zero."""

    _fields_ = (("type", ctypes.c_int), ("rest", ctypes.c_void_p * 7))


class _DeviceProperties(ctypes.Structure):
    """Mirrors the start of `VkPhysicalDeviceProperties`, with ample room for the rest."""

    _fields_ = (("versions_and_ids", ctypes.c_uint32 * 4), ("type", ctypes.c_int), ("rest", ctypes.c_uint64 * 256))


def main() -> None:
    if sys.platform == "win32":
        vulkan = ctypes.CDLL("vulkan-1.dll", winmode=_LOAD_LIBRARY_SEARCH_SYSTEM32)
    else:
        vulkan = ctypes.CDLL("libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1")
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(ctypes.byref(_InstanceCreateInfo(_INSTANCE_CREATE_INFO)), None, ctypes.byref(instance)):
        return
    count = ctypes.c_uint32()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    devices = (ctypes.c_void_p * count.value)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    for device in devices[: count.value]:
        properties = _DeviceProperties()
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), ctypes.byref(properties))
        print("software" if properties.type == _DEVICE_TYPE_CPU else "gpu")


if __name__ == "__main__":
    main()

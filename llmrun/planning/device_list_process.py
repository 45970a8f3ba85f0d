"""Runs as the child process of `device_list.list_devices`."""

from llmrun.planning.search.unified_memory import with_system_figures
from llmrun.system.child_process import answer
from llmrun.system.ram import measure_ram
from llmrun.types.devices import DeviceList


def list_devices(*_: object) -> DeviceList:
    from llmrun.native.devices import local_devices
    from llmrun.native.library import commit

    return DeviceList(with_system_figures(local_devices(), measure_ram()), commit())


if __name__ == "__main__":
    answer(list_devices)

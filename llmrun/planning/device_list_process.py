"""Runs as the child process of `device_list.local_devices`."""

from llmrun.planning.search.unified_memory import with_system_figures
from llmrun.system.child_process import answer
from llmrun.system.ram import measure_ram
from llmrun.types.devices import Device


def list_devices(*_: object) -> list[Device]:
    from llmrun.native.devices import local_devices

    return with_system_figures(local_devices(), measure_ram())


if __name__ == "__main__":
    answer(list_devices)

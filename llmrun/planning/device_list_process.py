"""Runs as the child process of `device_list.local_devices`."""

from llmrun.system.child_process import answer
from llmrun.types.devices import Device


def list_devices(*_: object) -> list[Device]:
    from llmrun.native.devices import local_devices

    return local_devices()


if __name__ == "__main__":
    answer(list_devices)

"""The child's side of `measure.devices`."""

from llmrun.child import answer
from llmrun.devices import Device


def list_devices(*_: object) -> list[Device]:
    from llmrun.native.devices import local_devices

    return local_devices()


if __name__ == "__main__":
    answer(list_devices)

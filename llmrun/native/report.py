"""Reads from a load's log where llama.cpp really put the model. Its C interface doesn't tell."""

import collections
import re
from collections.abc import Sequence

from llmrun.devices import CPU, Device, find
from llmrun.layout import Layout
from llmrun.native.devices import names_in_log
from llmrun.plan import DevicePlan, Plan, Unused

_LAYER = re.compile(r"layer +(\d+) assigned to device (.+?), ")
_BUFFER = re.compile(r": +(\S+) +(model|LoRA|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
_CLASSES = {"model": "weights", "LoRA": "weights", "KV": "kv", "RS": "kv", "compute": "compute", "output": "compute"}


def plan_from_log(log: str, layout: Layout, found: Sequence[Device], context: int) -> Plan:
    cpu = find(CPU, found)
    by_name = {name: device for device in layout.devices for name in names_in_log(device)}

    def owners(name: str) -> Sequence[Device]:
        if name.startswith("Meta"):  # split mode "tensor" wraps all devices in one, and logs what each holds
            return layout.devices
        return [by_name.get(name, cpu)]  # such as CPU_Mapped, CPU_REPACK and CUDA_Host

    *blocks, output = (owners(name) for name in dict(_LAYER.findall(log)).values())
    sizes: dict[tuple[Device, str], int] = collections.defaultdict(int)
    for name, kind, mebibytes in _BUFFER.findall(log):
        for device in owners(name):
            sizes[device, _CLASSES[kind]] += round(float(mebibytes) * 2**20)

    devices = [
        DevicePlan(
            device.name,
            sum(device in each for each in blocks),
            device == layout.output if layout.output else device in output,
            sizes[device, "weights"],
            sizes[device, "kv"],
            sizes[device, "compute"],
            device.free_bytes,
        )
        for device in dict.fromkeys((cpu, *layout.devices))
    ]
    used = [device for device in devices if device.blocks or device.output or device.weights_bytes]
    names = [device.name for device in used]
    unused = [Unused(device.name, "the placement gives it no layer") for device in found if device.name not in names]
    return Plan(context, tuple(used), tuple(unused))

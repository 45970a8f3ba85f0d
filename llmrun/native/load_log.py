"""Reads from a load's log where llama.cpp put the model. Its C interface doesn't tell."""

import collections
import re
from collections.abc import Sequence

from llmrun.config.context_params import ContextParams
from llmrun.native.devices import names_in_log
from llmrun.types.devices import Device
from llmrun.types.layout import Layout
from llmrun.types.plans import DevicePlan

_LAYER = re.compile(r"layer +(\d+) assigned to device (.+?), ")
_BUFFER = re.compile(r": +(\S+) +(model|LoRA|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
_LAZY = re.compile(r"\(size = (\d+) MiB\) lazy read enabled")
_CLASSES = {"model": "weights", "LoRA": "weights", "KV": "kv", "RS": "kv", "compute": "compute", "output": "compute"}


class LoadLog:
    def __init__(self, log: str, layout: Layout, cpu: Device, shape: ContextParams) -> None:
        self._layout, self._cpu = layout, cpu
        self._by_name = {name: device for device in layout.devices for name in names_in_log(device)}
        self._layers = list(dict(_LAYER.findall(log)).values())  # the blocks, then the output layer
        self._sizes: dict[tuple[Device, str], int] = collections.defaultdict(int)
        for name, kind, mebibytes in _BUFFER.findall(log):
            growth = shape.outputs / shape.sequences if kind == "output" else 1  # it starts at a row a sequence
            self.add(name, _CLASSES[kind], round(float(mebibytes) * 2**20 * growth))
        # A huge table of embeddings stays on the disk, and only the rows in use are read.
        self._sizes[cpu, "weights"] -= sum(int(mebibytes) * 2**20 for mebibytes in _LAZY.findall(log))

    def add(self, name: str, kind: str, size_bytes: int, whole: bool = False) -> None:
        """To the device or buffer type of that name. A `whole` size is shared out where several devices own it."""
        owners = self.owners(name)
        shares = self._layout.shares if len(owners) > 1 and self._layout.shares else (1.0,) * len(owners)
        for device, share in zip(owners, shares, strict=False):
            self._sizes[device, kind] += round(size_bytes * share / sum(shares)) if whole else size_bytes

    def owners(self, name: str) -> Sequence[Device]:
        if name.startswith("Meta"):  # split mode "tensor" wraps all devices in one, and logs what each holds
            return self._layout.devices
        # The rest, such as CPU_Mapped, CPU_REPACK and CUDA_Host, are the host's; MTL0_Mapped is its device's.
        return [self._by_name.get(name) or self._by_name.get(name.removesuffix("_Mapped"), self._cpu)]

    def device_name_of(self, block: int | None) -> str:
        return self._layers[block] if block is not None and block < len(self._layers) else self._cpu.name

    def devices(self) -> tuple[DevicePlan, ...]:
        """The host, then the others that hold anything."""
        *blocks, output = (self.owners(name) for name in self._layers)
        devices = [
            DevicePlan(
                device.name,
                sum(device in each for each in blocks),
                device == self._layout.output if self._layout.output else device in output,
                *(self._sizes[device, kind] for kind in ("weights", "kv", "compute")),
            )
            for device in dict.fromkeys((self._cpu, *self._layout.devices))
        ]
        return tuple(each for each in devices if each.blocks or each.output or each.used_bytes or each is devices[0])

"""Reads from a load's log where llama.cpp put the model. Its C interface doesn't tell."""

import collections
import re
from collections.abc import Mapping, Sequence

from llmrun.config.context_params import ContextParams
from llmrun.native.devices import names_in_log
from llmrun.types.devices import Device
from llmrun.types.layout import Layout
from llmrun.types.plans import DevicePlan

_LAYER = re.compile(r"layer +(\d+) assigned to device (.+?), ")
_BUFFER = re.compile(r": +(\S+) +(.+?) buffer size = +([\d.]+) MiB")
_MOE_CACHE = re.compile(r": +(\S+) MoE cache size = +([\d.]+) MiB")
_LAZY = re.compile(r"\(size = (\d+) MiB\) lazy read enabled")
# Every other buffer is some kind of KV cache or state. llama.cpp marks a cache's rotation matrices as weights.
_CLASSES = {"model": "weights", "LoRA": "weights", "rotation": "weights", "compute": "compute", "output": "compute"}


def last_block_device(log: str, layout: Layout) -> Device | None:
    """Returns the device of the last block in a model's log, or None if that is the host or all devices share it."""
    *_, name, _ = dict(_LAYER.findall(log)).values()
    return next((device for device in layout.devices if name in names_in_log(device) and device.kind != "cpu"), None)


class LoadLog:
    """Adds up, by device, the bytes of weights, KV cache and compute buffers that a load's log reports."""

    def __init__(self, log: str, layout: Layout, cpu: Device, params: ContextParams) -> None:
        self._layout = layout
        self._cpu = cpu
        self._by_name = {name: device for device in layout.devices for name in names_in_log(device)}
        self._layers = list(dict(_LAYER.findall(log)).values())  # the blocks, then the output layer
        self._sizes: dict[tuple[Device, str], int] = collections.defaultdict(int)
        self.add_log(log, params)

    def add_log(self, log: str, params: ContextParams) -> None:
        """Adds the buffers that a log reports, such as a draft head's, whose context has those parameters."""
        for name, kind, mebibytes in _BUFFER.findall(log):
            # The output buffer is logged with one row for each sequence, and grows later.
            growth = params.outputs / params.sequences if kind == "output" else 1
            self.add(name, _CLASSES.get(kind, "kv"), round(float(mebibytes) * 2**20 * growth))
        for name, mebibytes in _MOE_CACHE.findall(log):
            self.add(name, "moe_cache", round(float(mebibytes) * 2**20))
        # A huge table of embeddings stays on the disk, and only the rows in use are read.
        self._sizes[self._cpu, "weights"] -= sum(int(mebibytes) * 2**20 for mebibytes in _LAZY.findall(log))

    def set_compute(self, size_bytes: Mapping[str, int]) -> None:
        """Replaces the logged sizes of some devices' compute buffers, by the devices' names."""
        for device in self._layout.devices:
            if device.name in size_bytes:
                self._sizes[device, "compute"] = size_bytes[device.name]

    def add(self, name: str, kind: str, size_bytes: int, whole: bool = False) -> None:
        """Adds bytes to the device or buffer type of that name. A `whole` size is divided among several owners."""
        owners = self.owners(name)
        shares = self._layout.shares if len(owners) > 1 and self._layout.shares else (1.0,) * len(owners)
        for device, share in zip(owners, shares, strict=False):
            self._sizes[device, kind] += round(size_bytes * share / sum(shares)) if whole else size_bytes

    def owners(self, name: str) -> Sequence[Device]:
        """Returns the devices behind a name in the log, which may be a device's or a buffer type's."""
        if name.startswith("Meta"):  # split mode "tensor" wraps all devices in one, and logs what each holds
            return self._layout.devices
        # The rest, such as CPU_Mapped, CPU_REPACK and CUDA_Host, are the host's; MTL0_Mapped is its device's.
        return [self._by_name.get(name) or self._by_name.get(name.removesuffix("_Mapped"), self._cpu)]

    def device_name_of(self, block: int | None) -> str:
        """Returns the log's name for the device that holds a block. What is in no block is the host's."""
        return self._layers[block] if block is not None and block < len(self._layers) else self._cpu.name

    def devices(self) -> tuple[DevicePlan, ...]:
        """Returns what the host holds, and then each other device that holds anything."""
        host = self._plan_of(self._cpu)
        others = [self._plan_of(device) for device in dict.fromkeys(self._layout.devices) if device != self._cpu]
        return (host, *(each for each in others if each.blocks or each.output or each.used_bytes))

    def _plan_of(self, device: Device) -> DevicePlan:
        *block_names, output_name = self._layers
        blocks = [name for name in block_names if device in self.owners(name)]
        output_devices = [self._layout.output] if self._layout.output else self.owners(output_name)
        return DevicePlan(
            device.name,
            len(blocks),
            device in output_devices,
            weights_bytes=self._sizes[device, "weights"],
            kv_bytes=self._sizes[device, "kv"],
            compute_bytes=self._sizes[device, "compute"] + self._sizes[device, "moe_cache"],
            moe_cache_bytes=self._sizes[device, "moe_cache"],
        )

"""Carries out the controls on either kind of loop: flushing, emptying, pausing, resuming and reporting."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from llmrun.engine.loop import EngineLoop
from llmrun.engine.protocol import Control, EmptyDeviceCache, FlushCache, Pause, ReportMemory, ReportSlots, Resume
from llmrun.types.plans import DeviceMemory, DevicePlan


class Controls:
    """Runs on the decode thread, between steps. The parent decides when a control may run."""

    def __init__(
        self,
        loop: EngineLoop[Any],
        devices: Sequence[DevicePlan],
        free_bytes: Callable[[str], int],
        has_projector: Callable[[], bool] = lambda: False,
    ) -> None:
        self._has_projector = has_projector  # whether that is loaded now
        self._loop = loop
        self._devices = devices  # with the sizes that the load really took
        self._free_bytes = free_bytes  # asks the device of that name

    def carry_out(self, control: Control) -> object:
        """Returns the control's answer."""
        if not isinstance(control, ReportMemory | ReportSlots):
            self._loop.drain()
        match control:
            case FlushCache():
                self._loop.flush_cache()
            case EmptyDeviceCache():
                freed_bytes = sum(device.used_bytes - device.weights_bytes for device in self._devices_now())
                self._loop.release_memory()
                return freed_bytes
            case Pause():
                self._loop.paused = True
                if control.retract:
                    self._loop.retract()
            case Resume():
                if not self._loop.is_idle:
                    self._loop.take_memory()  # if that fails, the requests stay paused
                self._loop.paused = False
            case ReportMemory():
                return {device.name: self._memory_of(device) for device in self._devices_now()}
            case ReportSlots():
                return self._loop.report_slots()
        return None

    def _devices_now(self) -> Sequence[DevicePlan]:
        devices = self._devices
        if self._loop.is_memory_released:
            devices = [replace(device, kv_bytes=0, compute_bytes=0) for device in devices]
        return devices if self._has_projector() else [replace(device, projector_bytes=0) for device in devices]

    def _memory_of(self, device: DevicePlan) -> DeviceMemory:
        left_of_budget = device.budget_bytes - device.used_bytes
        available = max(0, min(self._free_bytes(device.name), left_of_budget))
        compute_bytes = device.compute_bytes + device.projector_bytes  # emptying the cache frees both
        return DeviceMemory(device.weights_bytes, device.kv_bytes, compute_bytes, device.used_bytes, available)

"""Carries out the cache controls, on the decode thread and between steps. The parent decides when they may run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from llmrun.engine.loop import Loop
from llmrun.engine.protocol import Control, EmptyDeviceCache, FlushCache, Pause, ReportMemory, Resume
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.stash import Stash
from llmrun.plans import DeviceMemory, DevicePlan


class Controls:
    def __init__(
        self,
        loop: Loop,
        scheduler: Scheduler[Request],
        stash: Stash,
        devices: Sequence[DevicePlan],
        free_bytes: Callable[[str], int],
    ) -> None:
        self._loop, self._scheduler, self._stash = loop, scheduler, stash
        self._devices, self._free_bytes = devices, free_bytes

    def carry_out(self, control: Control) -> object:
        match control:
            case FlushCache():
                self._stash.flush()
            case EmptyDeviceCache():
                held = sum(each.kv_bytes + each.compute_bytes for each in self._now())
                self._stash.release(self._loop.pace.prompt_token_s)
                return held
            case Pause():
                self._loop.paused = True
                if control.retract:
                    self._scheduler.retract()
            case Resume():
                if not self._scheduler.idle:
                    self._stash.take()  # if that fails, the requests stay paused
                self._loop.paused = False
            case ReportMemory():
                return {each.name: self._memory(each) for each in self._now()}
        return None

    def _now(self) -> list[DevicePlan]:
        released = self._stash.is_released
        return [replace(each, kv_bytes=0, compute_bytes=0) if released else each for each in self._devices]

    def _memory(self, device: DevicePlan) -> DeviceMemory:
        available = max(0, min(self._free_bytes(device.name), device.budget_bytes - device.used_bytes))
        return DeviceMemory(device.weights_bytes, device.kv_bytes, device.compute_bytes, device.used_bytes, available)

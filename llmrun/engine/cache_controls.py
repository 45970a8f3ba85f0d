"""Carries out the cache controls, on the decode thread and between steps. The parent decides when they may run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from llmrun.engine.core import EngineCore
from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.protocol import Control, EmptyDeviceCache, FlushCache, Pause, ReportMemory, Resume
from llmrun.engine.scheduler import Scheduler
from llmrun.types.plans import DeviceMemory, DevicePlan


class Gauge:
    def __init__(self, devices: Sequence[DevicePlan], free_bytes: Callable[[str], int]) -> None:
        self._devices, self._free_bytes = devices, free_bytes

    def cache_bytes(self, is_released: bool) -> int:
        return 0 if is_released else sum(each.kv_bytes + each.compute_bytes for each in self._devices)

    def read(self, is_released: bool) -> dict[str, DeviceMemory]:
        now = (replace(each, kv_bytes=0, compute_bytes=0) if is_released else each for each in self._devices)
        return {each.name: self._memory(each) for each in now}

    def _memory(self, device: DevicePlan) -> DeviceMemory:
        available = max(0, min(self._free_bytes(device.name), device.budget_bytes - device.used_bytes))
        return DeviceMemory(device.weights_bytes, device.kv_bytes, device.compute_bytes, device.used_bytes, available)


class CacheControls:
    def __init__(self, loop: EngineCore, scheduler: Scheduler, stash: KVOffload, gauge: Gauge) -> None:
        self._loop, self._scheduler, self._stash, self._gauge = loop, scheduler, stash, gauge

    def carry_out(self, control: Control) -> object:
        match control:
            case FlushCache():
                self._stash.flush()
            case EmptyDeviceCache():
                held = self._gauge.cache_bytes(self._stash.is_released)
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
                return self._gauge.read(self._stash.is_released)
        return None

"""The cache controls: when each may run, and what it does on the parent's side."""

import contextlib
import copy
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from llmrun.config.units import size
from llmrun.engine.protocol import (
    Answer,
    Command,
    EmptyDeviceCache,
    Event,
    Failed,
    FlushCache,
    Pause,
    ReportMemory,
    Resume,
)
from llmrun.errors import BusyError, Error, ModelError
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.supervisor import STARTING, Supervisor
from llmrun.system.interruptible import next_of, result_of
from llmrun.system.ram import free_ram_bytes
from llmrun.types.devices import CPU
from llmrun.types.plans import DeviceMemory

_POLL_S = 0.01  # a cancellation can't take a lock, and so can't notify

_log = logging.getLogger("llmrun")


def ask(supervisor: Supervisor, command: Command) -> Callable[[], Any]:
    """Sends a command at once. The function that it returns waits for the answer."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    cancel = supervisor.submit(lambda _: command, events.put)

    def wait() -> Any:
        try:
            event = next_of(events)
        except BaseException:  # Ctrl-C
            cancel()
            raise
        if isinstance(event, Failed):
            raise copy.copy(event.error)
        assert isinstance(event, Answer)
        return event.value

    return wait


class Controls:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._reloading, self._watching = threading.Lock(), threading.Lock()
        self._empty_s = self._unload_s = math.inf

    def flush_cache(self, timeout_s: float) -> None:
        with self.quiet(timeout_s, 'pause it first in the mode "retract"', retracted=True):
            ask(self._supervisor, FlushCache())()

    def empty_device_cache(self, timeout_s: float) -> int:
        with self.quiet(timeout_s):
            freed = ask(self._supervisor, EmptyDeviceCache())()
            self._supervisor.is_emptied = freed is not None
            return int(freed or 0)

    def pause(self, mode: str) -> None:
        self._set_pause(Pause(retract=mode == "retract"))
        if mode == "abort":
            self._supervisor.abort()

    def resume(self) -> None:
        ask(self._supervisor, Resume())()  # which raises if the cache's memory can't be had back
        self._set_pause(None)

    def memory(self) -> dict[str, DeviceMemory]:
        devices: dict[str, DeviceMemory] = ask(self._supervisor, ReportMemory())() or {}
        if host := devices.get(CPU):
            devices[CPU] = replace(host, available_bytes=min(host.available_bytes, free_ram_bytes()))
        return devices

    def unload(self, timeout_s: float) -> None:
        with self.quiet(timeout_s):
            if self._supervisor.state in STARTING:
                raise BusyError(f"{self._supervisor.name} is still loading. Try again when it is ready.")
            self._supervisor.unload()

    def reload(self, renew: Callable[[ModelSpec], ModelSpec], timeout_s: float, abort: bool) -> None:
        """The new weights get a new engine, which is how no old KV can meet them."""
        supervisor = self._supervisor
        with self._reloading:
            model_spec = renew(supervisor.model_spec)
            model_spec.loads.check()
            with supervisor.holding():
                if abort:
                    supervisor.abort()
                with self.quiet(timeout_s):
                    self._swap(model_spec)

    def _swap(self, model_spec: ModelSpec) -> None:
        supervisor = self._supervisor
        if not model_spec.has_tokens_of(supervisor.model_spec) and any(each.has_begun for each in supervisor.requests):
            raise BusyError(
                "Paused replies can't go on in a model with another vocabulary. Resume them first, or abort them."
            )
        if supervisor.state in STARTING:  # two loads at once would get in each other's way at the workers
            supervisor.load().exception()
        was_loaded = supervisor.state == "ready"
        try:
            result_of(supervisor.load(model_spec))
        except Error as error:
            if was_loaded and not supervisor.closed and (also := supervisor.load().exception()):
                raise ModelError(f"{error}\nThe previous model can't be loaded again either. {also}") from None
            raise

    def _set_pause(self, pause: Pause | None) -> None:
        supervisor = self._supervisor
        with supervisor.lock:
            supervisor.pause = pause
            supervisor.is_emptied &= bool(pause) or not any(each.generates for each in supervisor.requests)
            wait = ask(supervisor, pause or Resume())
            supervisor.dispatch()
        wait()

    @contextlib.contextmanager
    def quiet(self, timeout_s: float, advice: str = "pause it first", retracted: bool = False) -> Iterator[None]:
        """Once no request runs. New ones wait from the start, or a busy server would never fall quiet."""
        supervisor, deadline = self._supervisor, time.monotonic() + timeout_s
        supervisor.check_open()
        with supervisor.holding():
            while count := sum(each.generates and each.sent for each in supervisor.requests):
                if (pause := supervisor.pause) and (pause.retract or not retracted):
                    break
                if time.monotonic() >= deadline:
                    raise BusyError(
                        f"{supervisor.name} is busy with {count} request{'s' * (count > 1)}. Try again later, give "
                        f"a {'longer ' * (timeout_s > 0)}timeout, or {advice}."
                    )
                time.sleep(_POLL_S)
            yield

    def set_idle_timers(self, empty_s: float | None, unload_s: float | None) -> None:
        self._empty_s, self._unload_s = (math.inf if each is None else each for each in (empty_s, unload_s))
        if min(self._empty_s, self._unload_s) < math.inf and self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch_idleness, name="llmrun_idle", daemon=True).start()

    def _watch_idleness(self) -> None:
        """Until the model is closed."""
        supervisor = self._supervisor
        while not supervisor.closed:
            time.sleep(min(1, max(0.05, min(self._empty_s, self._unload_s) / 10)))
            empty_s, unload_s = self._empty_s, self._unload_s
            if supervisor.state != "ready" or supervisor.requests:
                continue
            idle_s = time.monotonic() - supervisor.last_used
            with contextlib.suppress(Error):  # a request has just come, or the engine has just ended
                if idle_s >= unload_s:
                    self.unload(0)
                    _log.info("%s was idle, and is unloaded.", supervisor.name)
                elif idle_s >= empty_s and not supervisor.is_emptied:
                    _log.info("%s was idle, and gave back %s.", supervisor.name, size(self.empty_device_cache(0)))

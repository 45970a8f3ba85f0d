"""Defines a queue that one reader can wait on, be it a thread or a coroutine on any event loop."""

import asyncio
import contextlib
import queue
from typing import Generic, TypeVar

from llmrun.system.interruptible import next_of

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Has one reader and any number of writers. `put` takes no lock, so a signal handler may call it."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._waiter: asyncio.Future[None] | None = None
        self._woken: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        self._items.put(item)
        waiter = self._waiter
        if waiter and waiter is not self._woken:  # waking a loop costs a system call, so a burst does it once
            self._woken = waiter
            with contextlib.suppress(RuntimeError):  # its loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    @property
    def waiting(self) -> int:
        return self._items.qsize()

    def get(self) -> T:
        return next_of(self._items)

    async def get_async(self) -> T:
        while self._items.empty():
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                if self._items.empty():  # again, for an item that came before there was a waiter to wake
                    await self._waiter
            finally:
                self._waiter = None
        return self._items.get()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)

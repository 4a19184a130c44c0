"""Keeping an async context open on a thread of its own.

Leases and tunnels must go on while the caller computes, blocks, or runs its own event loop.
"""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

T = TypeVar("T")


class Portal(Generic[T]):
    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self.entered: Future[T] = Future()
        self.left: Future[None] = Future()
        for future in (self.entered, self.left):
            future.set_running_or_notify_cancel()
        self._leave: Future[None] = Future()
        # Threads of executors are gone by the time that atexit runs, and stopping needs them.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]
        thread = threading.Thread(target=asyncio.run, args=[self._hold(context)], daemon=True)
        thread.start()

    def enter(self) -> T:
        try:
            return self.entered.result()
        except BaseException:
            self.close()
            raise

    async def enter_async(self) -> T:
        try:
            return await asyncio.wrap_future(self.entered)
        except BaseException:
            await self.close_async()
            raise

    def close(self) -> None:
        """Raises what leaving the context raised, but only the first time."""
        is_first = self._ask_to_leave()
        wait([self.left])
        if is_first:
            self.left.result()

    async def close_async(self) -> None:
        if self._ask_to_leave():
            await asyncio.wrap_future(self.left)

    def _ask_to_leave(self) -> bool:
        if self._leave.done():
            return False
        self._leave.set_result(None)
        return True

    async def _hold(self, context: AbstractAsyncContextManager[T]) -> None:
        leave = asyncio.wrap_future(self._leave)
        task = asyncio.current_task()
        assert task
        leave.add_done_callback(lambda _: self.entered.done() or task.cancel())
        try:
            async with context as value:
                self.entered.set_result(value)
                await leave
        except BaseException as error:
            if self.entered.done():
                return self.left.set_exception(error)
            self.entered.set_exception(error)
        return self.left.set_result(None)

"""Keeping an async context open on a thread of its own.

Leases and tunnels must go on while the caller computes, blocks, or runs its own event loop.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


def before_exit(method: Callable[[], object]) -> None:
    """Call a method as the interpreter exits, if its object is still alive.

    This is earlier than `atexit`, by which time asyncio can start no thread. The last one
    registered runs first, and none runs in a fork, which lacks our threads.
    """
    pid = os.getpid()
    reference = weakref.WeakMethod(method)

    def call() -> None:
        alive = reference()
        if os.getpid() == pid and alive:
            try:
                alive()
            except Exception as error:  # Raising would skip the others.
                print(f"gpulaunch: {error}", file=sys.stderr)

    threading._register_atexit(call)  # type: ignore[attr-defined]


def run_blocking(work: Awaitable[T]) -> T:
    """Its result. It runs on a thread of its own, so this also works inside an event loop."""

    @asynccontextmanager
    async def result() -> AsyncIterator[T]:
        yield await work

    context = BackgroundContext(result())
    try:
        return context.enter()
    finally:
        context.close()


class BackgroundContext(Generic[T]):
    """An async context that is entered at once, on its own thread, and stays open until closed."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self.entered: Future[T] = Future()
        self.left: Future[None] = Future()
        for future in (self.entered, self.left):
            future.set_running_or_notify_cancel()
        self._leave: Future[None] = Future()
        before_exit(self.close)
        thread = threading.Thread(target=asyncio.run, args=[self._keep_open(context)], daemon=True)
        thread.start()

    def enter(self) -> T:
        """Wait for the context's value. An interrupt cancels the entering, and waits for that."""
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
        """Leave the context. Only the first call raises what that raised."""
        is_first = self._ask_to_leave()
        wait([self.left])
        if is_first:
            self.left.result()

    async def close_async(self) -> None:
        is_first = self._ask_to_leave()
        (outcome,) = await asyncio.gather(asyncio.wrap_future(self.left), return_exceptions=True)
        if is_first and outcome:
            raise outcome

    def _ask_to_leave(self) -> bool:
        try:
            self._leave.set_result(None)
        except InvalidStateError:
            return False
        return True

    async def _keep_open(self, context: AbstractAsyncContextManager[T]) -> None:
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

"""Background tasks, each with an owner, and small asyncio helpers that Python 3.10 lacks."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_on_failure: ContextVar[Callable[[BaseException], object]] = ContextVar("on_failure")
_running: set[asyncio.Task[Any]] = set()
"""The event loop holds only weak references to them."""


def own_tasks(on_failure: Callable[[BaseException], object]) -> None:
    """Become the owner of the background tasks that the current task starts from now on.

    That includes those of its own tasks, callbacks and connections, unless one names another owner.
    `on_failure` gets a task's error, and should log it and stop what the task was a part of.
    """
    _on_failure.set(on_failure)


def background(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that must not fail. For one whose error the caller awaits, use `create_task`."""
    task = asyncio.create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_on_done)
    return task


def _on_done(task: asyncio.Task[Any]) -> None:
    _running.remove(task)
    error = None if task.cancelled() else task.exception()
    if error:
        _on_failure.get(_log_failure)(error)


def _log_failure(error: BaseException) -> None:
    context = {"message": "a background task has failed", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context)


async def first(*awaitables: Awaitable[Any], timeout: float | None = None) -> bool:
    """Wait for any one; False if the time ran out. Futures go on, coroutines are cancelled."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future, awaitable in zip(futures, awaitables, strict=True):
            if future is not awaitable:
                future.cancel()
    return bool(done)


async def together(one: Awaitable[T], other: Awaitable[U]) -> tuple[T, U]:
    """Both results. Unlike with `asyncio.gather`, an error in either ends the other."""
    tasks = asyncio.ensure_future(one), asyncio.ensure_future(other)
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def all_done(awaitables: Iterable[Awaitable[Any]], timeout: float) -> None:
    """Wait for all, or until the time has run out. Whatever is not done by then goes on."""
    futures = [asyncio.ensure_future(each) for each in awaitables]
    if futures:
        await asyncio.wait(futures, timeout=timeout)


async def until(condition: Callable[[], object], timeout: float, interval: float = 0.01) -> bool:
    """Poll for what gives no event; False if the time ran out."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while not condition():
        if loop.time() >= deadline:
            return False
        await asyncio.sleep(interval)
    return True


def settle(future: asyncio.Future[T], result: T) -> None:
    """Give a future its result, unless it has one."""
    if not future.done():
        future.set_result(result)


class Signal:
    """Wakes all who wait at that moment. They then look for themselves what has changed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()

    async def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Return once the condition holds, or False if the time runs out first."""

        async def watch() -> None:
            while not condition():
                await self._event.wait()

        return bool(condition()) or await first(watch(), timeout=timeout)


async def read_some(fd: int) -> bytes:
    """The next bytes of a non-blocking pipe or terminal; none at its end."""
    loop = asyncio.get_running_loop()
    while True:
        await _until_ready(fd, loop.add_reader, loop.remove_reader)
        with suppress(BlockingIOError):
            return os.read(fd, 2**18)


async def write_all(fd: int, data: bytes) -> None:
    """Write to a non-blocking pipe, socket or terminal, waiting for room."""
    loop = asyncio.get_running_loop()
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await _until_ready(fd, loop.add_writer, loop.remove_writer)


async def _until_ready(fd: int, add: Callable[..., None], remove: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    add(fd, ready.set)
    try:
        await ready.wait()
    finally:
        remove(fd)


async def run_shielded(work: Awaitable[T]) -> T:
    """Await clean-up that a cancellation must not cut short. That is raised afterwards."""
    task = asyncio.ensure_future(work)
    was_cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            was_cancelled = True
    if was_cancelled and not task.exception():
        raise asyncio.CancelledError
    return task.result()

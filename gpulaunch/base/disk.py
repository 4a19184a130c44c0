"""A thread for file operations, so that a disk which hangs cannot stall the event loop."""

from __future__ import annotations

import asyncio
import errno
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from . import timeouts
from .waiting import first

T = TypeVar("T")

_STEP = 0.25


class FileThread:
    """Runs functions in the order given. Unlike asyncio's executor, it never delays the exit."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._busy_since = math.inf

    @property
    def is_hung(self) -> bool:
        return time.monotonic() - self._busy_since >= timeouts.DISK_HUNG

    def submit(self, work: Callable[[], T]) -> asyncio.Future[T]:
        if not self._thread.ident:
            self._thread.start()
        outcome: Future[T] = Future()
        self._waiting.put((work, outcome))
        return asyncio.wrap_future(outcome)

    async def run(self, directory: Path, work: Callable[[], T]) -> T:
        """The result of work in that directory. Raises TimeoutError if the disk does not answer."""
        outcome = self.submit(work)
        # In steps, and looking twice, so that time in which this process was stopped is no hang.
        for _ in range(int(timeouts.DISK_SLOW / _STEP)):
            was_hung = self.is_hung
            if await first(outcome, timeout=_STEP):
                return outcome.result()
            if was_hung and self.is_hung:
                break
        outcome.cancel()
        raise TimeoutError(errno.ETIMEDOUT, "the disk does not answer", str(directory))

    def _serve(self) -> None:
        while True:
            self._run_one(*self._waiting.get())

    def _run_one(self, work: Callable[[], T], outcome: Future[T]) -> None:
        if outcome.set_running_or_notify_cancel():
            self._busy_since = time.monotonic()
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._busy_since = math.inf


DISK = FileThread()
"""Does this process's work in log directories."""

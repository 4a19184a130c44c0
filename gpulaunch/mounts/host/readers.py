"""The threads of a mount's client, which take turns at reading the kernel's requests."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from .channel import CHANNELS, new_buffer

_MOST_IDLE = 2 * CHANNELS


class Readers:
    """One thread reads a request and handles it, and so on, until it is relieved during a slow one.

    So quick requests wake no other thread, and slow ones hold up no other request.
    """

    def __init__(
        self,
        read: Callable[[memoryview], int],
        handle: Callable[[memoryview, int], None],
        fail: Callable[[Exception], None],
    ) -> None:
        """`read` fills a buffer and gives the size, or 0 at the end. `handle` gets both."""
        self._read = read
        self._handle = handle
        self._fail = fail
        self._lock = threading.Lock()
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._idle = 0
        self._busy: threading.Thread | None = None
        """The thread whose turn it is, while it handles a request."""

    def start(self) -> None:
        with self._lock:
            self._pass_turn()

    def relieve(self) -> None:
        """Have another thread read on, unless one does already."""
        with self._lock:
            if self._busy:
                self._busy = None
                self._pass_turn()

    def _pass_turn(self) -> None:
        if self._idle:
            self._idle -= 1
        else:
            threading.Thread(target=self._work, daemon=True).start()
        self._turns.put(None)

    def _work(self) -> None:
        buffer = new_buffer()
        try:
            while True:
                self._turns.get()
                self._take_turn(buffer)
                with self._lock:
                    if self._idle >= _MOST_IDLE:
                        return
                    self._idle += 1
        except Exception as error:
            self._fail(error)

    def _take_turn(self, buffer: memoryview) -> None:
        me = threading.current_thread()
        while size := self._read(buffer):
            self._busy = me
            self._handle(buffer, size)
            with self._lock:
                if self._busy is not me:
                    return
                self._busy = None

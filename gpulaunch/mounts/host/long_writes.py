"""The pieces of a long write, of which several are under way at once.

The kernel cuts a write into pieces, and waits for each. One of exactly the largest size is not the
last, unless the write is a multiple of that size, which is therefore an odd one. Such a piece is
answered before it has arrived. Every other request waits for it, and so the write itself does.
"""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable

from . import fuse
from .channel import BODY, Channels

PIECE = fuse.MOST_BYTES - 4097
"""It fits into the kernel's pages of a request, wherever in the first one it begins."""
_UNDER_WAY = 2
"""For each file. One travels while the one before it is written."""
_MUST_REPORT = (fuse.WRITE, fuse.FLUSH, fuse.FSYNC)


def is_piece(opcode: int, body: memoryview) -> bool:
    if opcode != fuse.WRITE:
        return False
    _, _, size, flags, _ = fuse.IO_IN.unpack_from(body)
    return bool(size == PIECE and not flags & fuse.WRITE_CACHE)


class LongWrites:
    """After a piece has failed, no later write of that open file succeeds, nor does its close."""

    def __init__(self, channels: Channels, tell_kernel: Callable[[bytes], None]) -> None:
        self._under_way: list[tuple[int, threading.Event]] = []
        """Each piece's handle, and whether it has arrived."""
        self._channels = channels
        self._tell_kernel = tell_kernel
        self._errors: dict[int, int] = {}
        """By handle."""

    @property
    def has_news(self) -> bool:
        """Whether a close may have to wait, or to fail."""
        return bool(self._under_way or self._errors)

    def send(self, unique: int, message: memoryview) -> None:
        (handle,) = fuse.U64.unpack_from(message, BODY)
        earlier = [arrival for each, arrival in list(self._under_way) if each == handle]
        if len(earlier) >= _UNDER_WAY:
            earlier[-_UNDER_WAY].wait()
        if handle in self._errors:
            self._tell_kernel(fuse.reply(unique, error=self._errors[handle]))
            return

        def may_follow() -> bool:
            for arrival in earlier:
                arrival.wait()
            return handle not in self._errors

        used = self._channels.take()
        arrived = threading.Event()
        self._under_way.append((handle, arrived))
        whole = fuse.reply(unique, fuse.WRITE_OUT.pack(PIECE))
        self._tell_kernel(whole)
        reply = used.call_if(message, may_follow)
        if reply and reply != whole:
            self._errors[handle] = -fuse.OUT_HEADER.unpack_from(reply)[1] or errno.ENOSPC
        self._channels.give_back(used)
        self._under_way.remove((handle, arrived))
        arrived.set()

    def wait(self) -> None:
        """For the pieces that have been answered so far."""
        for _, arrival in list(self._under_way):
            arrival.wait()

    def error_for(self, opcode: int, body: memoryview) -> int:
        """The errno that this request has to report, or 0."""
        if not self._errors:
            return 0
        if opcode == fuse.RELEASE:
            self._errors.pop(fuse.U64.unpack_from(body)[0], None)
        return self._errors.get(fuse.U64.unpack_from(body)[0], 0) if opcode in _MUST_REPORT else 0

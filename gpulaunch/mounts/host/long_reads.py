"""Reading ahead of a lone program, so that the link is busy while that is.

What was read ahead is read again once the program asks for it, but travels again only if it has
changed. So it is never stale.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from . import fuse
from .channel import SAME_AGAIN, Channel


class _Read(NamedTuple):
    node: int
    handle: int
    offset: int
    size: int

    def request(self, unique: int) -> bytes:
        body = fuse.IO_IN.pack(self.handle, self.offset, self.size, 0, 0)
        return fuse.request(fuse.READ, self.node, body, unique)


class _ReadAhead(NamedTuple):
    read: _Read
    request: bytes
    reply: Future[memoryview]


def is_long_read(opcode: int, body: memoryview) -> bool:
    return opcode == fuse.READ and fuse.IO_IN.unpack_from(body)[2] >= fuse.MOST_BYTES // 2


class LongReads:
    """Its two channels take turns: one has the present read, and the other the next."""

    def __init__(
        self, channels: Iterable[Channel], tell_kernel: Callable[[memoryview], None]
    ) -> None:
        self._channels = deque(channels)
        self._tell_kernel = tell_kernel
        self._thread = ThreadPoolExecutor(1)
        self._turn = threading.Lock()
        self._last_offset = 0
        self._ahead: _ReadAhead | None = None

    def answer(self, unique: int, node: int, body: memoryview) -> None:
        read = _Read(node, *fuse.IO_IN.unpack_from(body)[:3])
        with self._turn:
            self._channels.rotate()
            channel, other = self._channels
            ahead = self._ahead
            self._ahead = self._read_ahead(other, unique, read)
            earlier = ahead.reply.result() if ahead else None
            request = ahead.request if ahead and ahead.read == read else read.request(unique)
            reply = channel.ask(request)
            _, error, _ = fuse.OUT_HEADER.unpack_from(reply)
            if earlier and reply == SAME_AGAIN:
                reply = earlier
                error = 0
            fuse.OUT_HEADER.pack_into(reply, 0, len(reply), error, unique)
            self._tell_kernel(reply)

    def _read_ahead(self, channel: Channel, unique: int, read: _Read) -> _ReadAhead | None:
        """Guess that the program goes on as it has from its last read to this one."""
        stride = read.offset - self._last_offset
        self._last_offset = read.offset
        if not 0 < stride <= fuse.MOST_BYTES:
            return None
        following = read._replace(offset=read.offset + stride)
        request = following.request(unique)
        return _ReadAhead(following, request, self._thread.submit(channel.ask, request))

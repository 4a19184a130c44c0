"""The large reads and writes of a lone program, spread over several channels.

The kernel asks for a megabyte at a time and waits for each, so the link would rest while a disk
works, and the other way round. No write is answered early here, and no read is stale.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from . import fuse
from .channel import SAME_AGAIN, Channel

_LEAST = fuse.MOST_BYTES // 2
_DATA = fuse.IN_HEADER.size + fuse.IO_IN.size


class _Read(NamedTuple):
    node: int
    handle: int
    offset: int
    size: int


class _ReadAhead(NamedTuple):
    read: _Read
    request: bytes
    reply: Future[memoryview]


class _Lane:
    """A channel with a thread of its own."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.thread = ThreadPoolExecutor(1)


def is_bulk(request: memoryview) -> bool:
    """Not an append, which another host's must not split, nor pages that were mapped."""
    opcode = fuse.IN_HEADER.unpack_from(request)[1]
    if opcode not in (fuse.READ, fuse.WRITE):
        return False
    _, _, size, flags, file_flags = fuse.IO_IN.unpack_from(request, fuse.IN_HEADER.size)
    return size >= _LEAST and not (file_flags & os.O_APPEND or flags & fuse.WRITE_CACHE)


class Bulk:
    """Answers the requests for which `is_bulk` holds, one at a time."""

    def __init__(
        self, channels: Sequence[Channel], tell_kernel: Callable[[bytes | memoryview], None]
    ) -> None:
        self._lanes = deque(map(_Lane, channels))
        self._tell_kernel = tell_kernel
        self._turn = threading.Lock()
        self._last_offset = 0
        self._ahead: _ReadAhead | None = None
        """It is on the first lane."""

    def answer(self, request: memoryview) -> None:
        _, opcode, unique, node, _ = fuse.IN_HEADER.unpack_from(request)
        handle, offset, size, _, _ = fuse.IO_IN.unpack_from(request, fuse.IN_HEADER.size)
        with self._turn:
            if opcode == fuse.READ:
                self._read(unique, _Read(node, handle, offset, size))
            else:
                self._write(unique, node, handle, offset, request[_DATA : _DATA + size])

    def _read(self, unique: int, read: _Read) -> None:
        """What was read ahead is read again, but travels again only if it has changed."""
        ahead = self._ahead
        lane = self._lanes[0]
        self._lanes.rotate()
        self._read_ahead(unique, read)
        earlier = ahead.reply.result() if ahead else None
        if ahead and earlier and ahead.read == read:
            reply = lane.channel.ask(ahead.request)
            if reply == SAME_AGAIN:
                fuse.OUT_HEADER.pack_into(earlier, 0, len(earlier), 0, 0)
                reply = earlier
        else:
            reply = lane.channel.ask(_request_to_read(unique, read))
        length, error, _ = fuse.OUT_HEADER.unpack_from(reply)
        fuse.OUT_HEADER.pack_into(reply, 0, length, error, unique)
        self._tell_kernel(reply)

    def _read_ahead(self, unique: int, read: _Read) -> None:
        """Guess that the program goes on as it has from its last read to this one."""
        stride = read.offset - self._last_offset
        self._last_offset = read.offset
        self._ahead = None
        if 0 < stride <= fuse.MOST_BYTES:
            following = read._replace(offset=read.offset + stride)
            request = _request_to_read(unique, following)
            lane = self._lanes[0]
            reply = lane.thread.submit(lane.channel.ask, request)
            self._ahead = _ReadAhead(following, request, reply)

    def _write(self, unique: int, node: int, handle: int, offset: int, data: memoryview) -> None:
        """The parts travel side by side. Each is written once the one before it is whole."""
        size = -(-len(data) // len(self._lanes))
        parts: list[Future[int]] = []

        def write(channel: Channel, start: int, before: Future[int] | None) -> int:
            """Returns how much of all the data is written now, or else the negative errno."""
            part = data[start : start + size]
            body = fuse.IO_IN.pack(handle, offset + start, len(part), 0, 0)
            request = fuse.request(fuse.WRITE, node, body, following=len(part))
            reply = channel.call_if(request, part, lambda: not before or before.result() == start)
            if not reply:
                assert before
                return before.result()
            error: int = fuse.OUT_HEADER.unpack_from(reply)[1]
            if error:
                return start or error
            return start + int(fuse.WRITE_OUT.unpack_from(reply, fuse.OUT_HEADER.size)[0])

        for lane, start in zip(self._lanes, range(0, len(data), size), strict=True):
            parts.append(
                lane.thread.submit(write, lane.channel, start, parts[-1] if parts else None)
            )
        written = parts[-1].result()
        if written < 0:
            self._tell_kernel(fuse.reply(unique, error=-written))
        else:
            self._tell_kernel(fuse.reply(unique, fuse.WRITE_OUT.pack(written)))


def _request_to_read(unique: int, read: _Read) -> bytes:
    body = fuse.IO_IN.pack(read.handle, read.offset, read.size, 0, 0)
    return fuse.request(fuse.READ, read.node, body, unique=unique)

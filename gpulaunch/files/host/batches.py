"""Batches: a few megabytes of files, or of a file, compressed together. All content travels so."""

from __future__ import annotations

import asyncio
import io
import json
import os
import time
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import NamedTuple

_SIZE = 2**20
_SIZE_WHEN_FAST = 4 * _SIZE
_HEADER_PER_PIECE = 100
_THREADS = max(1, min((os.cpu_count() or 1) // 2, 8))
_AHEAD = 9
"""More than the threads, so that the link has work while a batch is slow to compress."""
_PLAIN = b"p"
_COMPRESSED = b"z"
"""A batch's first byte."""
_BYTES_PER_SECOND = {6: 25e6, 1: 60e6}
"""About what one core compresses at these levels of zlib."""
_FAST = 150e6
"""From these bytes a second on, the hosts would spend longer decompressing than it saves."""
_REMEMBERED = 16 * _SIZE
_SAMPLE_STRIDE = 61


class Outgoing(NamedTuple):
    """A file to send, from an offset on."""

    key: str
    source: str | bytes
    """A path, or the content itself."""
    offset: int = 0


class Piece(NamedTuple):
    key: str
    offset: int
    is_last: bool
    data: memoryview


class Batch(NamedTuple):
    data: bytes
    content_size: int


class _Link:
    """How fast a link has been of late. It counts as slow until it has shown otherwise."""

    def __init__(self) -> None:
        self._bytes = float(_REMEMBERED)
        self._seconds = 2 * _REMEMBERED / _BYTES_PER_SECOND[1]

    @property
    def level(self) -> int:
        """The hardest compression that it leaves time for."""
        rates = _BYTES_PER_SECOND.items()
        levels = (level for level, rate in rates if min(rate * _THREADS, _FAST) > self._speed)
        return next(levels, 0)

    @property
    def batch_size(self) -> int:
        return _SIZE if self._speed < _FAST else _SIZE_WHEN_FAST

    @property
    def _speed(self) -> float:
        return self._bytes / self._seconds

    def note(self, size: int, seconds: float) -> None:
        kept = _REMEMBERED / (_REMEMBERED + size)
        self._bytes = (self._bytes + size) * kept
        self._seconds = (self._seconds + seconds) * kept


async def pack(files: Iterable[Outgoing]) -> AsyncGenerator[Batch, None]:
    """Read and compress in threads, a few batches ahead. Raises OSError."""
    link = _Link()
    plain = _plain_batches(files, link)
    ahead: deque[asyncio.Task[Batch]] = deque()
    try:
        while True:
            while len(ahead) < _AHEAD:
                batch = await asyncio.to_thread(next, plain, None)
                if not batch:
                    break
                ahead.append(asyncio.create_task(asyncio.to_thread(_compress, batch, link.level)))
            if not ahead:
                return
            ready = await ahead.popleft()
            begun = time.monotonic()
            yield ready
            link.note(len(ready.data), time.monotonic() - begun)
    finally:
        for each in ahead:
            each.cancel()


def decompress(batch: bytes) -> bytes:
    """The same batch, plain. Several threads may do this ahead of the one that unpacks."""
    if not batch.startswith(_COMPRESSED):
        return batch
    return zlib.decompressobj().decompress(memoryview(batch)[1:], 4 * _SIZE_WHEN_FAST)


def unpack(batch: bytes) -> Iterator[Piece]:
    plain = decompress(batch)
    position = plain.index(b"\n") + 1
    for key, offset, is_last, size in json.loads(plain[1:position]):
        yield Piece(key, offset, is_last, memoryview(plain)[position : position + size])
        position += size


def _plain_batches(files: Iterable[Outgoing], link: _Link) -> Iterator[Batch]:
    header: list[tuple[str, int, bool, int]] = []
    chunks: list[bytes] = []
    room = link.batch_size

    def finish() -> Batch:
        data = b"".join([_PLAIN, json.dumps(header).encode(), b"\n", *chunks])
        batch = Batch(data, sum(map(len, chunks)))
        del header[:], chunks[:]
        return batch

    for key, source, offset in files:
        with io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source) as file:
            left = file.seek(0, os.SEEK_END) - offset  # A file that grows must end somewhere.
            file.seek(offset)
            is_last = False
            while not is_last:
                chunk = file.read(max(0, min(room, left)))
                left -= len(chunk)
                is_last = not (left and chunk)
                header.append((key, offset, is_last, len(chunk)))
                chunks.append(chunk)
                offset += len(chunk)
                room -= len(chunk) + _HEADER_PER_PIECE
                if room <= 0:
                    yield finish()
                    room = link.batch_size
    if header:
        yield finish()


def _compress(batch: Batch, level: int) -> Batch:
    """Content that is compressed already is not worth the time."""
    sample = batch.data[::_SAMPLE_STRIDE] if level else b""
    is_random = len(sample) > 1000 and len(zlib.compress(sample, 1)) >= len(sample)
    if is_random or not level:
        return batch
    return batch._replace(data=_COMPRESSED + zlib.compress(batch.data, level))

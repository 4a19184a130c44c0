"""The buffering and the time limits that every kind of pipe shares."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import cast

CHUNK = 1 << 18
STDERR_KEPT = 8192
CLOSE_SECONDS = 2
"""How long a shell may take to exit once its input has ended."""

# Both SSH clients give up one interval after the last unanswered keepalive: at 16 s.
KEEPALIVE_SECONDS = 4
KEEPALIVE_COUNT = 3


class Streams:
    """Turns a protocol's callbacks into `read` and `write`, with back-pressure both ways."""

    def __init__(self) -> None:
        self.output_ended = False
        self.input_ended = False
        self._output = asyncio.StreamReader(limit=CHUNK)
        self._stderr = b""
        self._writable = asyncio.Event()
        self._writable.set()

    async def read(self) -> bytes:
        return await self._output.read(CHUNK)

    async def write(self, data: bytes) -> None:
        if not self.input_ended:
            self._send(data)
            if self._writable.is_set():
                return
            await self._writable.wait()
        if self.input_ended:
            raise BrokenPipeError("the connection is closed")

    @property
    def said(self) -> str:
        """The end of standard error so far."""
        return self._stderr.decode(errors="replace").strip()

    def _send(self, data: bytes) -> None:
        raise NotImplementedError

    def throttle(self, source: object) -> None:
        """Name the object whose `pause_reading` holds back output that nobody reads."""
        self._output.set_transport(cast(asyncio.ReadTransport, source))

    def feed(self, output: bytes) -> None:
        self._output.feed_data(output)

    def note(self, stderr: bytes) -> None:
        self._stderr = (self._stderr + stderr)[-STDERR_KEPT:]

    def pause_writing(self) -> None:
        if not self.input_ended:
            self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def input_closed(self) -> None:
        self.input_ended = True
        self._writable.set()

    def output_closed(self) -> None:
        self.output_ended = True
        self._output.feed_eof()


async def wait_briefly(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()

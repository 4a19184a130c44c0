"""The standard streams of a job in the foreground, which the agent passes on and also logs."""

from __future__ import annotations

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Literal

from ...base import timeouts
from ...base.waiting import background, read_some, until, write_all
from ...cluster.host.logs.writer import Log
from ..messages import CommandOutput
from ..spec import TerminalSettings


class AttachedStreams:
    """Three pipes, or one terminal. Once its reader has gone, output goes to the log alone."""

    def __init__(self, terminal: TerminalSettings | None, log: Log) -> None:
        self._log = log
        self._terminal = terminal
        self._queue: asyncio.Queue[CommandOutput] | None = asyncio.Queue(4)
        outputs: dict[Literal["stdout", "stderr"], int] = {}
        if terminal:
            outputs["stdout"], end = os.openpty()
            self._input: int | None = os.dup(outputs["stdout"])
            self.child_ends = end, os.dup(end), os.dup(end)
            self.resize(terminal["rows"], terminal["columns"])
        else:
            stdin, self._input = os.pipe()
            outputs["stdout"], stdout = os.pipe()
            outputs["stderr"], stderr = os.pipe()
            self.child_ends = stdin, stdout, stderr
        for fd in (self._input, *outputs.values()):
            os.set_blocking(fd, False)
        self._writing = asyncio.Lock()
        self.pumps = [background(self._pump(name, fd)) for name, fd in outputs.items()]

    def close_child_ends(self) -> None:
        """Call it once the process has them, or could not be started."""
        for fd in self.child_ends:
            os.close(fd)

    async def output(self) -> AsyncGenerator[CommandOutput, None]:
        """All output, with empty data at the end of each stream."""
        open_streams = len(self.pumps)
        while self._queue and open_streams:
            item = await self._queue.get()
            yield item
            if not item["data"]:
                open_streams -= 1

    async def feed(self, data: bytes) -> None:
        """Empty data ends the input."""
        async with self._writing:
            if self._input is not None and data:
                await write_all(self._input, data)
            elif self._input is not None and not self._terminal:
                os.close(self._input)
                self._input = None

    def close_input(self) -> None:
        """Also a terminal's, and as soon as no write is under way."""
        self._terminal = None
        background(self.feed(b""))

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal and self._input is not None:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def detach(self) -> None:
        queue = self._queue
        self._queue = None
        while queue and not queue.empty():
            queue.get_nowait()  # Frees a pump that waits for room.
        self.close_input()

    async def _pump(self, name: Literal["stdout", "stderr"], fd: int) -> None:
        data = b"..."
        while data:
            data = b""
            with suppress(OSError):  # A terminal ends with EIO.
                data = await read_some(fd)
            if data:
                self._log.write(data)
                await until(lambda: not self._log.is_full, timeouts.DISK_HUNG)
            if self._queue:
                await self._queue.put(CommandOutput(stream=name, data=data))
        os.close(fd)

"""The agent's side of logs: a run's log directory, and the pipes that processes write to."""

from __future__ import annotations

import asyncio
import codecs
import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from weakref import WeakSet

from ....base.debug import ignoring
from ....base.disk import DISK
from ....base.waiting import background
from .. import rundir
from . import ALARM, EVENT, FINAL_STATUS, HOSTNAME, OUTPUT, PIECE, format_entries, retention
from .segment_writer import SegmentWriter

_PIPE_SIZE = 2**20  # The most that a pipe holds, so one read empties it.
_PIECE_SIZE = 2**16
_PIECE_DELAY = 0.3
_RECENT_SIZE = 2**13
_BACKLOG_SIZE = 2**20

_logs: WeakSet[Log] = WeakSet()


async def open_logs(directory: Path) -> None:
    """Make a run's log directory, CLUSTER/HOST/RUN, and keep old logs bounded. Raises OSError."""
    await DISK.run(directory, lambda: _make_run_directory(directory))
    background(retention.keep_pruned(directory))


async def close_logs(directory: Path, final_status: bytes) -> None:
    """Write out all logs, and then the agent's final status. Gives up if the disk hangs."""
    for log in list(_logs):
        if log.directory == directory:
            log.flush()
            log._write_backlog()
    path = directory / FINAL_STATUS
    with ignoring(OSError):
        await DISK.run(directory, lambda: rundir.write_private(path, final_status))


def _make_run_directory(directory: Path) -> None:
    try:
        (directory / FINAL_STATUS).unlink(missing_ok=True)
        rundir.write_private(directory / HOSTNAME, os.uname().nodename.encode())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # That costs lines, not the start.
            raise


class Log:
    """One log, and the pipe that feeds it. Each process that it serves writes to `fd`.

    Entries wait in a backlog until the disk thread has written the ones before them. While the
    backlog is full the pipe is not read, so a slow disk slows the process. If the disk hangs, the
    pipe is read again, and what does not fit is dropped.
    """

    def __init__(self, source: str, directory: Path | None = None, is_new: bool = False) -> None:
        self.source = source
        self._is_new = is_new
        self.directory: Path | None = None
        self.observer: Callable[[bytes], None] | None = None
        """Is given all output: whole lines, except for those that come in pieces."""
        self.filter: Callable[[bytes], bytes] | None = None
        """Turns output into what is stored. Given nothing, it gives up what it has held back."""
        self.lost = 0
        """The number of lines that could not be written."""
        self._segments: SegmentWriter | None = None
        self._backlog = bytearray()
        self._dropped = self._pending_writes = 0
        self._recent = self._unfinished = b""
        self._piece_timer: asyncio.TimerHandle | None = None
        self._pause_timer: asyncio.TimerHandle | None = None
        self._is_closed = self._is_at_end = False
        self._pipe, self.fd = os.pipe()
        os.set_blocking(self._pipe, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe, self._read)
        self._while_open = ExitStack()
        self._while_open.enter_context(retention.keeping(f"{source}."))
        _logs.add(self)
        if directory:
            self.file_in(directory)

    def file_in(self, directory: Path) -> None:
        """Begin to write to this directory. Until then, output waits in the backlog."""
        self.directory = directory
        self._segments = SegmentWriter(directory, self.source, self._is_new)
        self._write_backlog()

    def event(self, text: str, *, alarm: bool = False) -> None:
        """Add a line of our own, after all that the process has written so far."""
        self.flush()
        line = text.encode(errors="backslashreplace")
        self._store(format_entries(ALARM if alarm else EVENT, line))

    def flush(self) -> None:
        """Take in all that the process has written, even an unfinished line."""
        self._read()
        if self.filter:
            self.write(b"")
        self._store_piece(len(self._unfinished))

    async def sync(self) -> None:
        """Flush, and wait until a reader would see it all, unless the disk hangs."""
        self.flush()
        self._write_backlog()
        with ignoring(OSError):
            if self.directory and not DISK.is_hung:
                await DISK.run(self.directory, lambda: None)

    @property
    def is_full(self) -> bool:
        """Whether a caller of `write` should wait for the disk."""
        return len(self._backlog) >= _BACKLOG_SIZE and not self._must_drop

    def last_lines(self, count: int = 12) -> list[str]:
        self._read()
        return self._recent.decode(errors="replace").splitlines()[-count:]

    def close(self) -> None:
        """Close our copy of `fd`. Processes that still have theirs are read until they end."""
        self._is_closed = True
        os.close(self.fd)

    def _read(self) -> None:
        if self._is_at_end:
            return
        if not self._is_closed:
            # All writers share this flag. Once one had cleared it, a full pipe would lose output.
            os.set_blocking(self.fd, True)
        try:
            data = os.read(self._pipe, _PIPE_SIZE)
        except BlockingIOError:
            return
        if not data:
            self._is_at_end = True
            self._loop.remove_reader(self._pipe)
            os.close(self._pipe)
            self._while_open.close()
            self.flush()
        else:
            self.write(data)

    def write(self, data: bytes) -> None:
        """Take in output that has come another way than through `fd`."""
        data = self.filter(data) if self.filter else data
        self._recent = (self._recent + data[-_RECENT_SIZE:])[-_RECENT_SIZE:]
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._cancel_piece_timer()
            self._store_output(OUTPUT, lines)
        if len(self._unfinished) >= _PIECE_SIZE:
            self._store_whole_characters()
        elif self._unfinished and not self._piece_timer:
            self._piece_timer = self._loop.call_later(_PIECE_DELAY, self._store_whole_characters)

    def _cancel_piece_timer(self) -> None:
        if self._piece_timer:
            self._piece_timer.cancel()
            self._piece_timer = None

    def _store_whole_characters(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(self._unfinished[-3:])
        half, _ = decoder.getstate()
        self._store_piece(len(self._unfinished) - len(half))

    def _store_piece(self, size: int) -> None:
        self._cancel_piece_timer()
        piece = self._unfinished[:size]
        self._unfinished = self._unfinished[size:]
        if piece:
            self._store_output(PIECE, piece)

    def _store_output(self, kind: str, lines: bytes) -> None:
        if self.observer:
            self.observer(lines)
        self._store(format_entries(kind, lines))

    @property
    def _must_drop(self) -> bool:
        # Once dropping has begun it goes on until the backlog is written, so that there is one gap.
        is_stuck = not self._segments or DISK.is_hung or self._dropped > 0
        return is_stuck and len(self._backlog) >= _BACKLOG_SIZE

    def _store(self, entries: bytes) -> None:
        if self._must_drop:
            self._dropped += entries.count(b"\n")
            self.lost += entries.count(b"\n")
            return
        self._backlog += entries
        if not self._pending_writes:
            self._write_backlog()
        elif len(self._backlog) >= _BACKLOG_SIZE:
            self._pause_or_resume()

    def _pause_or_resume(self) -> None:
        """Leave the pipe unread while the backlog is full, unless the disk has hung."""
        if self._pause_timer:
            self._pause_timer.cancel()
        if self._is_at_end:
            return
        if not self.is_full:
            self._loop.add_reader(self._pipe, self._read)
        else:
            self._loop.remove_reader(self._pipe)
            self._pause_timer = self._loop.call_later(0.1, self._pause_or_resume)

    def _write_backlog(self) -> None:
        if self._segments and self._backlog:
            work = partial(self._segments.write, bytes(self._backlog), self._dropped)
            self._backlog.clear()
            self._dropped = 0
            self._pending_writes += 1
            DISK.submit(work).add_done_callback(self._on_written)
            self._pause_or_resume()

    def _on_written(self, failed_lines: asyncio.Future[int]) -> None:
        self._pending_writes -= 1
        self._write_backlog()
        self.lost += failed_lines.result()

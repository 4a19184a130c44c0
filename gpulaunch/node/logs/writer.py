"""From a process's stdout and stderr into rotating files."""

from __future__ import annotations

import asyncio
import glob
import os
import re
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from . import (
    ALARM,
    EVENT,
    FINAL_STATUS,
    MADE_UP_KEPT,
    MADE_UP_PREFIX,
    OUTPUT,
    PIECE,
    segment_path,
    segments,
)

SEGMENT_SIZE = 64 * 2**20
SEGMENTS_KEPT = 4
RUNS_KEPT = 5
_PIECE_SIZE = 2**16
_PIECE_DELAY = 0.3
_RUN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")


def open_run_directory(directory: Path) -> None:
    """Make this run's directory, CLUSTER/HOST/RUN, and prune the oldest runs."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    others = [p for p in directory.parent.iterdir() if _RUN_NAME.fullmatch(p.name)]
    for old in sorted(set(others) - {directory}, reverse=True)[RUNS_KEPT - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    # A name that was made up is used only once, so those are pruned among each other.
    host, clusters = directory.parent.name, directory.parents[2]
    finished = clusters.glob(
        f"{MADE_UP_PREFIX}{'[0-9a-f]' * 8}/{glob.escape(host)}/*/{FINAL_STATUS}"
    )
    for words in sorted(finished, key=lambda p: p.parent.name, reverse=True)[MADE_UP_KEPT:]:
        shutil.rmtree(words.parents[1], ignore_errors=True)
        with suppress(OSError):
            words.parents[2].rmdir()


class Log:
    """One log. Each process that it serves, one after another, writes to `fd`."""

    def __init__(self, source: str, directory: Path | None = None) -> None:
        self.source = source
        self.directory: Path | None = None
        self.observer: Callable[[bytes], None] | None = None
        self.lost = 0
        self._unreported = 0
        self._unfiled = bytearray()
        self._recent = b""
        self._rest = b""
        self._piece_timer: asyncio.TimerHandle | None = None
        self._file: int | None = None
        self._segments = deque([0])
        self._size = 0
        self._pipe, self.fd = os.pipe()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)
        if directory:
            self.file_in(directory)

    def file_in(self, directory: Path) -> None:
        """Until this is called, output is held back. A host that rejoins a run appends."""
        self.directory = directory
        self._segments = deque(segments(directory).get(self.source, [0]))

    def event(self, text: str, *, alarm: bool = False) -> None:
        """Add a line of our own, after all that the process has written so far."""
        self.flush()
        self._append(ALARM if alarm else EVENT, text.encode(errors="replace"))

    def flush(self) -> None:
        self._read()
        self._flush_piece()

    def last_lines(self, count: int = 12) -> list[str]:
        self.flush()
        return self._recent.decode(errors="replace").splitlines()[-count:]

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, 2**20)
        except BlockingIOError:
            return
        self._recent = (self._recent + data[-8192:])[-8192:]
        lines, newline, self._rest = (self._rest + data).rpartition(b"\n")
        if newline:
            self._append(OUTPUT, lines)
            self._cancel_piece_timer()
        if len(self._rest) >= _PIECE_SIZE:
            self._flush_piece()
        elif self._rest and not self._piece_timer:
            loop = asyncio.get_running_loop()
            self._piece_timer = loop.call_later(_PIECE_DELAY, self._flush_piece)

    def _cancel_piece_timer(self) -> None:
        if self._piece_timer:
            self._piece_timer.cancel()
            self._piece_timer = None

    def _flush_piece(self) -> None:
        self._cancel_piece_timer()
        if self._rest:
            piece, self._rest = self._rest, b""
            self._append(PIECE, piece)

    def _append(self, kind: str, lines: bytes) -> None:
        if self.observer:
            self.observer(lines)
        stamp = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        prefix = f"{stamp} {kind} ".encode()
        data = prefix + lines.replace(b"\n", b"\n" + prefix) + b"\n"
        if self.directory is None:
            if len(self._unfiled) < 2**20:
                self._unfiled += data
            return
        gap = f"{stamp} {ALARM} {self._unreported} lines were lost: the disk was full or failing\n"
        try:
            self._store(
                self.directory, bytes(self._unfiled) + gap.encode() * bool(self._unreported) + data
            )
        except OSError:
            count = lines.count(b"\n") + 1
            self.lost += count
            self._unreported += count
        else:
            self._unfiled.clear()
            self._unreported = 0

    def _store(self, directory: Path, data: bytes) -> None:
        if self._file is not None and self._size >= SEGMENT_SIZE:
            os.close(self._file)
            self._segments.append(self._segments[-1] + self._size)
            self._file, self._size = None, 0
            if len(self._segments) > SEGMENTS_KEPT:
                with suppress(OSError):
                    segment_path(directory, self.source, self._segments.popleft()).unlink()
        if self._file is None:
            path = segment_path(directory, self.source, self._segments[-1])
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            self._size = os.fstat(self._file).st_size
        written = os.write(self._file, data)
        if written < len(data):
            whole = data.rfind(b"\n", 0, written) + 1
            self._size += whole
            os.ftruncate(self._file, self._size)
            raise OSError("short write")
        self._size += written

"""One log's files, kept under their cap."""

from __future__ import annotations

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from . import loss_path, losses, segment_path, segments

SEGMENT_SIZE = 64 * 2**20
SEGMENTS_KEPT = 4
_CHECK_INTERVAL = 1


class Store:
    """Never raises: what cannot be written is the caller's to count."""

    def __init__(self, directory: Path, source: str) -> None:
        self._directory, self._source = directory, source
        self._offsets: deque[int] = deque()
        self._end = self._lost = 0
        self._file: int | None = None
        self._checked = 0.0
        with suppress(OSError):  # A host that rejoins a run goes on where it left off.
            self._lost = losses(directory).get(source, 0)
            self._offsets += segments(directory).get(source, [])
            if self._offsets:
                self._end = self._offsets[-1]
                self._end += self._path(self._end).stat().st_size

    def append(self, entries: bytes) -> int:
        """The number of bytes that were stored, which are always whole entries."""
        try:
            file = self._file_with_room(len(entries))
            written = os.write(file, entries)
        except OSError:
            return 0
        whole = entries.rfind(b"\n", 0, written) + 1
        self._end += whole
        if whole < written:
            with suppress(OSError):
                os.ftruncate(file, self._end - self._offsets[-1])
        return whole

    def count_lost(self, lines: int) -> None:
        """Leave word for readers, who may come after the agent has gone."""
        old = loss_path(self._directory, self._source, self._lost)
        self._lost += lines
        new = loss_path(self._directory, self._source, self._lost)
        with suppress(OSError):
            try:
                old.rename(new)
            except FileNotFoundError:
                new.touch(0o600)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                os.close(file)

    def _file_with_room(self, size: int) -> int:
        if self._file is not None:
            used = self._end - self._offsets[-1]
            if used + size <= SEGMENT_SIZE and self._is_intact(self._file, used):
                return self._file
            self.close()
        if self._end not in self._offsets:
            self._offsets.append(self._end)
        while len(self._offsets) > SEGMENTS_KEPT:
            with suppress(OSError):
                self._path(self._offsets.popleft()).unlink()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._file = os.open(self._path(self._end), flags, 0o600)
        return self._file

    def _is_intact(self, file: int, size: int) -> bool:
        """Someone who is short of space may delete or empty the file that we hold open."""
        if time.monotonic() - self._checked < _CHECK_INTERVAL:
            return True
        self._checked = time.monotonic()
        with suppress(OSError):
            found = os.fstat(file)
            return found.st_nlink > 0 and found.st_size == size
        return False

    def _path(self, offset: int) -> Path:
        return segment_path(self._directory, self._source, offset)

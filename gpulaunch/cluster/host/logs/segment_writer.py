"""Appends to one log's segments, and rotates them. It blocks, so it runs in the disk thread."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from ....base.debug import ignoring
from ..rundir import open_private
from . import ALARM, STAMP_SIZE, format_entries, losses, segment_path, segments

SEGMENT_SIZE = 64 * 2**20
SEGMENTS_KEPT = 4


class SegmentWriter:
    """Writes entries, and counts those that it cannot write instead of raising.

    No file stays open between writes. Each new process would have to close it, and on a network
    disk that has hung, closing a file blocks.
    """

    def __init__(self, directory: Path, source: str, is_new: bool = False) -> None:
        self._directory = directory
        self._source = source
        self._offsets: list[int] = []
        self._is_new = is_new
        """Whether its name is hardly ever used twice. Listing a large directory takes long."""
        self._end = self._lost = self._unreported = 0

    def write(self, entries: bytes, dropped: int) -> int:
        """Append entries, after which `dropped` lines are missing. Returns how many failed."""
        if not self._offsets and (not self._is_new or os.path.exists(self._path(0))):
            with ignoring(OSError):  # A host that rejoins a run goes on where it left off.
                self._lost = losses(self._directory).get(self._source, 0)
                self._offsets = segments(self._directory).get(self._source, [])
        stored = self._append(entries) if self._report_gap(entries[:STAMP_SIZE]) else 0
        failed = entries.count(b"\n", stored)
        if failed or dropped:
            self._count_lost(failed + dropped)
        if dropped:
            self._report_gap(entries[entries.rfind(b"\n", 0, -1) + 1 :][:STAMP_SIZE])
        return failed

    def _append(self, entries: bytes) -> int:
        """Returns the number of bytes that were stored, which are always whole entries."""
        try:
            with open(self._segment_with_room(len(entries)), "ab", 0, opener=open_private) as file:
                written = file.write(entries)
                whole = entries.rfind(b"\n", 0, written) + 1
                if whole < written:
                    file.truncate(self._end + whole - self._offsets[-1])
        except OSError:
            return 0
        self._end += whole
        return whole

    def _segment_with_room(self, size: int) -> Path:
        with suppress(FileNotFoundError, IndexError):
            start = self._offsets[-1]
            self._end = max(self._end, start)
            end = start + self._path(start).stat().st_size
            if end == self._end and end - start + size <= SEGMENT_SIZE:
                return self._path(start)
            # It is full, or someone has emptied it, or it may end in half a line of another agent.
            self._end = max(self._end, end)
        if self._end not in self._offsets:
            self._offsets.append(self._end)
        while len(self._offsets) > SEGMENTS_KEPT:
            self._path(self._offsets.pop(0)).unlink(missing_ok=True)
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._path(self._end)

    def _report_gap(self, stamp: bytes) -> bool:
        """Say in the log how many lines are missing here, if any. False if that fails too."""
        if self._unreported:
            text = f"the disk was full, failing or hung; lines lost here: {self._unreported:,}"
            if self._append(format_entries(ALARM, text.encode(), stamp)):
                self._unreported = 0
        return not self._unreported

    def _count_lost(self, lines: int) -> None:
        """Keep the total in the name of an empty file, for which even a full disk has room."""
        old = self._directory / f"{self._source}.{self._lost}.lost"
        self._lost += lines
        self._unreported += lines
        new = self._directory / f"{self._source}.{self._lost}.lost"
        with ignoring(OSError):
            try:
                old.rename(new)
            except FileNotFoundError:
                new.touch(0o600)

    def _path(self, offset: int) -> Path:
        return segment_path(self._directory, self._source, offset)

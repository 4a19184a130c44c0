"""Parses one log into entries with levels, a chunk at a time so that other tasks can run."""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator
from datetime import datetime
from itertools import pairwise

from ...cluster.host.logs import ALARM, EVENT, EVENT_KINDS, OUTPUT, PIECE, STAMP_SIZE
from ..messages import Level
from .filter import LogEntry, LogFilter
from .levels import LevelClassifier
from .segment_reader import SegmentReader

_FIRST_WINDOW = 2**15
_CONTEXT = 2**14
"""What is read before a position, to know whether it is in the middle of a traceback."""
_OUTPUT_PREFIX = re.compile(rf"\n[-:.T\d]{{{STAMP_SIZE - 1}}}Z {re.escape(OUTPUT)} ".encode())


class LogSource:
    """One log that is being read: the entries that pass a filter, from any position."""

    def __init__(self, segments: SegmentReader, filter: LogFilter) -> None:
        self.segments = segments
        self._filter = filter
        self._missed = 0
        self._reset()

    @property
    def position(self) -> int:
        """The position from which another reader would continue."""
        return self._filter.pending[0].start if self._filter.pending else self.segments.position

    def seek(self, position: int) -> None:
        self._reset()
        self.segments.seek_line(position - _CONTEXT, position)
        while data := self.segments.read(position):
            self._parse(data)
        self.segments.position = position

    def has_unread(self, end: int) -> bool:
        return self.segments.position < end or self._missed > 0

    async def read(self, end: int, joins_lines: bool = False) -> AsyncIterator[list[LogEntry]]:
        """The wanted entries from here to `end`, with an alarm in place of any that are gone.

        With `joins_lines` an entry may hold many lines, which have passed no filter.
        """
        segments = self.segments
        while self.has_unread(end):
            if self._missed:
                yield [self._gap_entry()]
            elif data := segments.read(end):
                entries = self._join(data) if joins_lines else []
                if not entries:
                    entries = self._filter.apply(self._parse(data), segments.position >= end)
                if entries:
                    yield entries
                await asyncio.sleep(0)
            elif not self._find_more():
                return

    async def skip_to(self, position: int) -> int:
        """Pass over entries unread; returns their number."""
        count = 0
        while self.segments.position < position:
            if data := self.segments.read(position):
                count += data.count(b"\n")
                await asyncio.sleep(0)
            elif not self._find_more():
                break
        if count:
            self.seek(self.segments.position)
        return count

    def position_at(self, moment: float) -> int:
        """A position before that time, searched for from the end of the log."""
        end = self.segments.end()
        window = _FIRST_WINDOW
        while True:
            position = self.segments.seek_line(end - window, end)
            if (_time_of(self.segments.peek()) or moment) < moment:
                return position
            if end - window <= self.segments.start:
                return 0
            window *= 2

    async def last_lines(self, count: int, floor: int, end: int) -> list[tuple[float, int]]:
        """When and where the last wanted lines begin, looking only as far back as it takes."""
        found: list[tuple[float, int]] = []
        floor = max(floor, self.segments.start)
        window = _FIRST_WINDOW
        while len(found) < count and end > floor:
            start = self.segments.seek_line(end - window, end) if end - window > floor else floor
            self.seek(start)
            lines: deque[tuple[float, int]] = deque(maxlen=count - len(found))
            goes_on = False
            async for entries in self.read(end):
                for entry in entries:
                    if not goes_on or entry.kind in EVENT_KINDS:
                        lines.append((entry.time, entry.start))
                    goes_on = entry.kind == PIECE
            found = [*lines, *found]
            end = start
            window *= 2
        return found

    def _reset(self) -> None:
        self._classifier = LevelClassifier()
        self._level: Level = "info"
        self._is_mid_line = False
        self._filter.reset()

    def _parse(self, data: bytes) -> list[LogEntry]:
        """The entries in `data`, which must be what has just been read."""
        entries = []
        source = self.segments.source
        end = self.segments.position - len(data)
        stamp = None
        moment = None
        for line, following in pairwise(data.split(b"\n")):
            start = end
            end += len(line) + 1
            if line[:STAMP_SIZE] != stamp:
                stamp = line[:STAMP_SIZE]
                moment = _time_of(line)
            if moment is None or len(line) < STAMP_SIZE + 3:
                continue  # Left by a power cut.
            kind = chr(line[STAMP_SIZE + 1])
            text = line[STAMP_SIZE + 3 :].decode("utf-8", "surrogateescape")
            if kind in EVENT_KINDS:
                self._classifier = LevelClassifier()
                self._level = "info" if kind == EVENT else "error"
            elif not self._is_mid_line:
                self._level = self._classifier.classify(text, moment, following)
            self._is_mid_line = kind == PIECE
            entries.append(LogEntry(moment, source, kind, self._level, text, start, end))
        return entries

    def _join(self, data: bytes) -> list[LogEntry]:
        """As `_parse`, but into one entry. Empty unless all of `data` is whole lines of output."""
        lines, count = _OUTPUT_PREFIX.subn(b"\n", b"\n" + data)
        moment = _time_of(data)
        if count != data.count(b"\n") or moment is None:
            return []
        text = lines[1:-1].decode("utf-8", "surrogateescape")
        end = self.segments.position
        return [LogEntry(moment, self.segments.source, OUTPUT, "info", text, end - len(data), end)]

    def _find_more(self) -> bool:
        """Whether anything follows, after a read gave nothing although more had been written."""
        missed = self.segments.skip_gap()
        self._missed += missed
        return bool(missed or self.segments.peek())

    def _gap_entry(self) -> LogEntry:
        size = self._missed
        self._missed = 0
        self._reset()
        text = f"{size:,} bytes of this log were rotated away or deleted before they were read"
        moment = _time_of(self.segments.peek()) or time.time()
        end = self.segments.position
        return LogEntry(moment, self.segments.source, ALARM, "error", text, end - size, end)


def _time_of(entry: bytes) -> float | None:
    try:
        return datetime.fromisoformat(entry[: STAMP_SIZE - 1].decode() + "+00:00").timestamp()
    except ValueError:
        return None

"""Reading logs: the end, a selection, or all that is still to come."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol, TypedDict, TypeVar

from ..rpc import Refusal
from . import ALARM, EVENT, PIECE, STAMP_SIZE, segment_path, segments
from .levels import LEVELS, Classifier, Level

_POLL = 0.1
_POLLS_PER_LOOK = 10
_LEAST_ALLOWANCE = 2**13
_BATCH_ENTRIES = 2000
_BATCH_BYTES = 2**20


class Entry(NamedTuple):
    time: float
    source: str
    kind: str
    level: Level
    text: str
    end: int
    """The position from which to read on."""


class _Piece(Protocol):
    @property
    def source(self) -> str: ...
    @property
    def kind(self) -> str: ...


E = TypeVar("E", bound=_Piece)


class Query(TypedDict):
    sources: list[str] | None
    level: Level
    grep: str | None
    since: float | None
    lines: int | None
    follow: bool
    rate: int | None
    """Bytes a second of one source beyond which a follower would rather skip than fall behind."""


class Batch(TypedDict):
    entries: list[Entry]
    positions: dict[str, int]
    """Where to read on, for the sources that have moved."""
    skipped: int
    lost: int
    """Lines that the agent could not write."""
    is_current: bool
    """Whether the past has now been read."""


@lru_cache(maxsize=64)
def _seconds(stamp: bytes) -> float:
    return datetime.fromisoformat(stamp[:-1].decode() + "+00:00").timestamp()


class Source:
    """A position in one log."""

    def __init__(self, directory: Path, name: str, offsets: list[int], query: Query) -> None:
        self.directory, self.name, self.offsets, self.query = directory, name, offsets, query
        self.position = 0
        self._classifier = Classifier()
        self._level: Level = "info"
        self._mid_line = False

    def end(self) -> int:
        path = segment_path(self.directory, self.name, self.offsets[-1])
        return self.offsets[-1] + path.stat().st_size

    def read(self, end: int) -> Iterator[Entry]:
        """The wanted entries from here to `end`."""
        levels = LEVELS[LEVELS.index(self.query["level"]) :]
        since = self.query["since"] or 0
        pattern = re.compile(self.query["grep"]) if self.query["grep"] else None
        for entry in self._entries(end):
            if entry.level in levels and entry.time >= since:
                if not pattern or pattern.search(entry.text):
                    yield entry

    def tail(self, count: int) -> list[Entry]:
        """The last wanted lines, looking only as far back as it takes."""
        end, window = self.end(), 2**16
        while True:
            start = self._seek(end - window)
            found = last_lines(self.read(end), count + 1)
            if start == self.offsets[0] or sum(e.kind != PIECE for e in found) > count:
                return last_lines(found, count)
            window *= 4

    def rewind_to(self, since: float) -> None:
        end, window = self.end(), 2**16
        while (start := self._seek(end - window)) > self.offsets[0]:
            if any(entry.time < since for entry in itertools.islice(self._entries(end), 1)):
                break
            window *= 4
        self.position = start

    def skip_to(self, position: int) -> int:
        """Jump ahead; returns the number of lines passed over."""
        return sum(1 for _ in self._lines(position))

    def _seek(self, position: int) -> int:
        """Go to the first line that starts after a position, or to the very first."""
        self._classifier, self._mid_line = Classifier(), False
        self.position = max(position, self.offsets[0])
        if self.position > self.offsets[0]:
            self.skip_to(self.position + 1)
        return self.position

    def _lines(self, end: int) -> Iterator[bytes]:
        for offset, following in itertools.pairwise([*self.offsets, end]):
            if self.position >= min(following, end) or self.position < offset:
                continue
            try:
                with segment_path(self.directory, self.name, offset).open("rb") as file:
                    file.seek(self.position - offset)
                    while self.position < end and (line := file.readline()).endswith(b"\n"):
                        self.position += len(line)
                        yield line
            except FileNotFoundError:
                return  # Rotated away just now; the next look at the directory reports it.

    def _entries(self, end: int) -> Iterator[Entry]:
        for line in self._lines(end):
            try:
                time, kind = _seconds(line[:STAMP_SIZE]), chr(line[STAMP_SIZE + 1])
            except (ValueError, IndexError):
                continue  # Half a line, left by a power cut.
            text = line[STAMP_SIZE + 3 : -1].decode(errors="surrogateescape")
            if kind in (EVENT, ALARM):
                self._level = "info" if kind == EVENT else "error"
            elif not self._mid_line:
                self._level = self._classifier.classify(text)
            self._mid_line = kind == PIECE
            yield Entry(time, self.name, kind, self._level, text, self.position)

    def rotation_notice(self) -> Iterator[Entry]:
        """Say so if rotation has removed what was still to be read."""
        if (missing := self.offsets[0] - self.position) > 0:
            self.position = self.offsets[0]
            text = f"{missing:,} bytes of this log were rotated away before they were read"
            time = next((entry.time for entry in self._entries(self.position + 1)), 0)
            self.position = self.offsets[0]
            yield Entry(time, self.name, ALARM, "error", text, self.position)


def last_lines(entries: Iterable[E], count: int) -> list[E]:
    """The entries of the last lines; a long line in many pieces counts once."""
    lines: deque[list[E]] = deque(maxlen=count)
    unfinished: dict[str, list[E]] = {}
    for entry in entries:
        line = unfinished.pop(entry.source, None)
        if line is None:
            lines.append(line := [])
        line.append(entry)
        if entry.kind == PIECE:
            unfinished[entry.source] = line
    return list(itertools.chain.from_iterable(lines))


def _merged(streams: Iterable[Iterable[Entry]]) -> Iterator[Entry]:
    return heapq.merge(*streams, key=lambda entry: entry.time)


def _batches(entries: Iterable[Entry], skipped: int = 0) -> Iterator[Batch]:
    def batch() -> Batch:
        positions = {entry.source: entry.end for entry in held}
        return Batch(entries=held, positions=positions, skipped=skipped, lost=0, is_current=False)

    held: list[Entry] = []
    size = 0
    for entry in entries:
        held.append(entry)
        size += len(entry.text)
        if len(held) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
            yield batch()
            held, size, skipped = [], 0, 0
    if held or skipped:
        yield batch()


async def read_logs(
    directory: str,
    query: Query,
    positions: dict[str, int] | None,
    lost_lines: Callable[[], Awaitable[int | None]],
) -> AsyncGenerator[Batch, None]:
    """One host's logs merged by time. With `positions`, only what came after them.

    `lost_lines` asks the agent, and gives None once it is gone; that ends the following.
    """
    sources: dict[str, Source] = {}

    def refresh() -> None:
        try:
            found = segments(Path(directory))
        except FileNotFoundError:
            raise Refusal(f"there are no logs in {directory}") from None
        for name, offsets in found.items():
            if name in sources:
                sources[name].offsets = offsets
            elif query["sources"] is None or name in query["sources"]:
                sources[name] = Source(Path(directory), name, offsets, query)
                sources[name].position = (positions or {}).get(name, 0)

    def unread() -> Iterator[Entry]:
        return _merged(
            itertools.chain(source.rotation_notice(), source.read(source.end()))
            for source in sources.values()
        )

    def milestone(lost: int) -> Batch:
        where = {name: source.position for name, source in sources.items()}
        return Batch(entries=[], positions=where, skipped=0, lost=lost, is_current=True)

    lost = await lost_lines()
    refresh()
    if positions is None and (count := query["lines"]) is not None:
        past: Iterable[Entry] = last_lines(_merged(s.tail(count) for s in sources.values()), count)
    else:
        for source in sources.values() if positions is None and query["since"] else ():
            source.rewind_to(query["since"] or 0)
        past = () if positions and query["rate"] else unread()
    for batch in _batches(past):
        yield batch
    yield milestone(lost or 0)

    for poll in itertools.count(1) if query["follow"] else ():
        if lost is None:
            return
        await asyncio.sleep(_POLL)
        if poll % _POLLS_PER_LOOK == 0:
            before, lost = lost, await lost_lines()
            if lost and not before:
                yield milestone(lost)
        refresh()
        skipped = 0
        if query["rate"]:
            allowance = max(_LEAST_ALLOWANCE, int(query["rate"] * _POLL))
            skipped = sum(source.skip_to(source.end() - allowance) for source in sources.values())
        for batch in _batches(unread(), skipped):
            yield batch

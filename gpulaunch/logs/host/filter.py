"""Selects log entries by level, time and pattern."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...base.rpc import RemoteError
from ...cluster.host.logs import EVENT_KINDS, PIECE
from ..messages import LEVELS, Level

_LOG_SEARCH_TIMEOUT = 10.0
"""CPU time for matching one chunk. A search cannot be cancelled in any other way."""
_LONGEST_LINE = 2**24


class LogEntry(NamedTuple):
    """A parsed entry, and the positions in its log where it starts and ends."""

    time: float
    source: str
    kind: str
    level: Level
    text: str
    start: int
    end: int


class LogFilter:
    """Filters one log's entries, in order. A line in pieces is matched and passed as a whole."""

    def __init__(self, level: Level, since: float | None, grep: str | None) -> None:
        self._levels = LEVELS[LEVELS.index(level) :]
        self._since = since or 0
        try:
            self._pattern = re.compile(grep) if grep else None
        except re.error as error:
            raise RemoteError(f"this host's Python cannot read the pattern: {error}") from None
        self.pending: list[LogEntry] = []
        """The pieces of a line that has not matched so far."""
        self._pending_size = 0
        self._is_matched = False

    def apply(self, entries: list[LogEntry], is_last: bool) -> list[LogEntry]:
        """The entries that pass. `is_last` says that nothing follows them in the log so far."""
        entries = [e for e in entries if e.level in self._levels and e.time >= self._since]
        if not self._pattern:
            return entries
        with _cpu_time_limit():
            passed = list(self._matching(self._pattern, entries))
            return passed + self._match_pending(self._pattern) if is_last else passed

    def reset(self) -> None:
        self._drop_pending()
        self._is_matched = False

    def _drop_pending(self) -> None:
        self.pending = []
        self._pending_size = 0

    def _matching(self, pattern: re.Pattern[str], entries: list[LogEntry]) -> Iterator[LogEntry]:
        for entry in entries:
            if entry.kind in EVENT_KINDS:
                yield from self._match_pending(pattern)
                self.reset()
            if self._is_matched:
                yield entry
            elif entry.kind != PIECE and not self.pending:
                if pattern.search(entry.text):
                    yield entry
                continue
            else:
                self.pending.append(entry)
                self._pending_size += len(entry.text)
                if entry.kind != PIECE or self._pending_size > _LONGEST_LINE:
                    yield from self._match_pending(pattern)
                    self._drop_pending()
            if entry.kind != PIECE:
                self.reset()

    def _match_pending(self, pattern: re.Pattern[str]) -> list[LogEntry]:
        pieces = self.pending
        if not (pieces and pattern.search("".join(entry.text for entry in pieces))):
            return []
        self._drop_pending()
        self._is_matched = True
        return pieces


@contextmanager
def _cpu_time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        what = f"the pattern took over {_LOG_SEARCH_TIMEOUT:g} s to search a few lines"
        raise RemoteError(what, "a simpler one, with no leading .* and no nested repeats")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LOG_SEARCH_TIMEOUT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

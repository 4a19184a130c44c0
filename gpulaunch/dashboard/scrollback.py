"""The log lines that the dashboard remembers: a bounded number, each of bounded length."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from gpulaunch.logs.host.levels import LevelClassifier
from gpulaunch.logs.lines import LogLine

CAPACITY = 20_000
LONGEST_LINE = 1000
_LONGEST_GROUP = 200
_LONGEST_GAP = 1.0
_ALWAYS_CONTINUES = ("Traceback", " ", "=========  ")

LineGroup = list[LogLine]
"""A line and those that belong to it, such as its traceback. They stay together."""


class _GroupBuffer:
    """Groups of lines, oldest first, with each source's latest. `trim` drops the oldest."""

    def __init__(self, groups: Iterable[LineGroup] = ()) -> None:
        self.groups = deque(groups)
        self.latest = {group[0].source: group for group in self.groups}
        self.lines = sum(map(len, self.groups))

    def append(self, group: LineGroup) -> None:
        self.groups.append(group)
        self.latest[group[0].source] = group
        self.lines += len(group)

    def trim(self) -> None:
        while self.lines > CAPACITY:
            group = self.groups.popleft()
            self.lines -= len(group)
            if self.latest.get(group[0].source) is group:
                del self.latest[group[0].source]


class Scrollback:
    """The recent lines of the selected logs, and those of them that match the search."""

    def __init__(self) -> None:
        self.search_text = ""
        self.arrived = self.skipped = 0
        self._all = _GroupBuffer()
        self._found = _GroupBuffer()  # Kept apart, so that a flood does not push matches out.
        self._in_long_line: set[str] = set()
        self._is_sorted = True

    def add_past(self, lines: Sequence[LogLine]) -> None:
        """Add one host's earlier lines, which may be older than what other hosts have sent."""
        self.add(lines)
        self._is_sorted = False

    def add(self, lines: Sequence[LogLine]) -> None:
        for line in lines:
            if not self._is_rest_of_long_line(line):
                self._add(line)
        self._all.trim()
        self._found.trim()

    def clear(self) -> None:
        self._all = _GroupBuffer()
        self._found = _GroupBuffer()

    def skip(self, count: int) -> None:
        self.skipped += count

    def search(self, text: str) -> None:
        """Show only groups that contain it, in any letter case."""
        self.search_text = text.lower()
        self._found = _GroupBuffer()
        if self.search_text:
            wanted = self.search_text
            groups = self._all.groups
            found = {id(g): g for g in groups for line in g if wanted in line.text.lower()}
            self._found = _GroupBuffer(found.values())

    def last(self, count: int = CAPACITY) -> list[LogLine]:
        """The newest lines that the search lets through, oldest first."""
        if not self._is_sorted:
            self._is_sorted = True
            for kept in self._all, self._found:
                kept.groups = deque(sorted(kept.groups, key=lambda group: group[0].time))
        lines: list[LogLine] = []
        for group in reversed((self._found if self.search_text else self._all).groups):
            lines += group[::-1]
            if len(lines) >= count:
                break
        return lines[:count][::-1]

    def _add(self, line: LogLine) -> None:
        if len(line.text) > LONGEST_LINE:
            line = line._replace(text=line.text[:LONGEST_LINE] + "…")
        self.arrived += 1
        group = self._all.latest.get(line.source)
        if group and _continues(group, line):
            group.append(line)
            self._all.lines += 1
        else:
            group = [line]
            self._all.append(group)
        if self._found.latest.get(line.source) is group:
            self._found.lines += 1
        elif self.search_text and self.search_text in line.text.lower():
            self._found.append(group)

    def _is_rest_of_long_line(self, line: LogLine) -> bool:
        """Output without a newline comes in pieces. Short ones, as of a progress bar, are shown."""
        is_rest = line.source in self._in_long_line and not line.is_event
        if line.is_piece and len(line.text) > LONGEST_LINE:
            self._in_long_line.add(line.source)
        else:
            self._in_long_line.discard(line.source)
        return is_rest


def _continues(group: LineGroup, line: LogLine) -> bool:
    """Whether the line belongs to the group: it has its level only from the lines before it."""
    last = group[-1]
    return (
        line.level in ("warning", "error")
        and line.level == last.level
        and not line.is_event
        and not last.is_event
        and line.time - last.time < _LONGEST_GAP
        and len(group) < _LONGEST_GROUP
        and (
            line.text.startswith(_ALWAYS_CONTINUES)
            or LevelClassifier().classify(line.text, 0) == "info"
        )
    )

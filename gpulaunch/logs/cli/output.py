"""Log lines for a terminal, a pipe, JSON or files. Not through Rich, as there may be millions."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gpulaunch.base.text import escape_control_chars
from gpulaunch.cluster.host.rundir import open_private
from gpulaunch.errors import Error, InputError, Problem
from gpulaunch.logs.lines import LogLine

_COLOURS = {"debug": "\x1b[2m", "info": "", "warning": "\x1b[33m", "error": "\x1b[31m"}
_LABEL = "\x1b[36m"
_PLAIN = "\x1b[0m"


def _text_of(line: LogLine) -> str:
    return f"[gpulaunch] {line.text}" if line.is_event else line.text


class LogFormat:
    """Turns one stream of lines into bytes."""

    suffix = ".log"

    def render(self, lines: Sequence[LogLine]) -> bytes:
        raise NotImplementedError

    def finish(self) -> bytes:
        return b""


class VerbatimFormat(LogFormat):
    """One log's bytes as they were written, with gpulaunch's events on lines of their own."""

    def __init__(self) -> None:
        self._is_mid_line = False

    def render(self, lines: Sequence[LogLine]) -> bytes:
        parts = []
        for line in lines:
            if self._is_mid_line and line.is_event:
                parts.append("\n")
            self._is_mid_line = line.is_piece
            parts += _text_of(line), "" if self._is_mid_line else "\n"
        return "".join(parts).encode(errors="surrogateescape")


class TerminalFormat(LogFormat):
    """Lines for people. No text in them can control a terminal or pass for another log's."""

    def __init__(self, has_labels: bool) -> None:
        self._has_labels = has_labels
        self._has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._open_row: str | None = None
        """The source whose unfinished line is on the last row."""
        self._mid_line: set[str] = set()

    def render(self, lines: Sequence[LogLine]) -> bytes:
        return "".join(map(self._render, lines)).encode(sys.stdout.encoding, "backslashreplace")

    def finish(self) -> bytes:
        return self._end_row().encode()

    def _render(self, line: LogLine) -> str:
        source = line.source
        shown = ""
        is_rest = source in self._mid_line and not line.is_event
        if self._open_row and not (is_rest and self._open_row == source):
            shown = self._end_row()
        # A progress bar redraws itself after a carriage return; here each state gets a row.
        first, *redrawn = _text_of(line).split("\r")
        if first or not (is_rest or any(redrawn)):
            shown += self._add(line, first)
        for state in redrawn:
            shown += self._end_row()
            if state:
                shown += self._add(line, state)
        if line.is_piece:
            self._mid_line.add(source)
            return shown
        self._mid_line.discard(source)
        return shown + self._end_row()

    def _add(self, line: LogLine, text: str) -> str:
        needs_label = self._has_labels and not self._open_row
        name = line.source if line.worker is None else f"{line.worker} {line.source}"
        label = self._coloured(f"[{name}] ", _LABEL) if needs_label else ""
        self._open_row = line.source
        return label + self._coloured(escape_control_chars(text), _COLOURS[line.level])

    def _end_row(self) -> str:
        was_open = self._open_row
        self._open_row = None
        return "\n" if was_open else ""

    def _coloured(self, text: str, colour: str) -> str:
        return f"{colour}{text}{_PLAIN}" if colour and self._has_colour else text


class JsonFormat(LogFormat):
    """One JSON object for each entry."""

    suffix = ".jsonl"

    def render(self, lines: Sequence[LogLine]) -> bytes:
        return "".join(json.dumps(line.as_json()) + "\n" for line in lines).encode()


class LogFiles:
    """Writes `logs --save`: one private file for each log, named after its source."""

    def __init__(self, directory: str, new_format: Callable[[], LogFormat]) -> None:
        self.formats: dict[str, LogFormat] = {}
        self._directory = Path(directory)
        self._new_format = new_format
        self._suffix = new_format().suffix
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(self._problem(f"cannot be made: {error.strerror}")) from None
        if any(self._directory.glob(f"*{self._suffix}")):
            raise InputError(self._problem("holds logs already"))

    def write(self, lines: Sequence[LogLine]) -> None:
        by_name: dict[str, list[LogLine]] = {}
        for line in lines:
            name = line.source if line.worker is None else f"worker-{line.worker}-{line.source}"
            by_name.setdefault(name.replace("/", "-").replace(" ", "-"), []).append(line)
        try:
            for name, own in by_name.items():
                format = self.formats.setdefault(name, self._new_format())
                with open(
                    self._directory / (name + self._suffix), "ab", opener=open_private
                ) as file:
                    file.write(format.render(own))
        except OSError as error:
            raise Error(self._problem(f"cannot be written: {error.strerror}")) from None

    def _problem(self, what: str) -> Problem:
        return Problem("--save", f"{self._directory} {what}", "name another directory")

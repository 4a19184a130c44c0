"""Log lines to a terminal, a pipe, JSON or files. Written directly, as there may be millions."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..control.logs import Line
from ..errors import InputError, Problem
from ..node.logs import ALARM, EVENT, PIECE
from .text import harmless

_COLOURS = {"debug": "\x1b[2m", "info": "", "warning": "\x1b[33m", "error": "\x1b[31m"}
_LABEL, _PLAIN = "\x1b[36m", "\x1b[0m"


def text_of(line: Line) -> str:
    return f"[gpulaunch] {line.text}" if line.kind in (EVENT, ALARM) else line.text


def label_of(line: Line) -> str:
    return line.source if line.worker is None else f"{line.worker} {line.source}"


class LogPrinter:
    def __init__(self, is_single: bool) -> None:
        is_terminal = sys.stdout.isatty()
        self._has_labels = not is_single
        self._is_raw = is_single and not is_terminal
        self._has_colour = is_terminal and not os.environ.get("NO_COLOR")
        self._unfinished: str | None = None

    def write(self, lines: Sequence[Line]) -> None:
        parts = []
        for line in lines:
            goes_on = self._unfinished == line.source and line.kind not in (EVENT, ALARM)
            if self._unfinished and not goes_on:
                parts.append("\n")
            if self._has_labels and not goes_on:
                parts.append(self._paint(f"[{label_of(line)}] ", _LABEL))
            text = text_of(line) if self._is_raw else harmless(text_of(line))
            parts.append(self._paint(text, _COLOURS[line.level]))
            self._unfinished = line.source if line.kind == PIECE else None
            parts.append("" if self._unfinished else "\n")
        sys.stdout.buffer.write("".join(parts).encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()

    def _paint(self, text: str, colour: str) -> str:
        return f"{colour}{text}{_PLAIN}" if colour and self._has_colour else text


def print_json(lines: Sequence[Line]) -> None:
    for line in lines:
        entry = {
            "time": line.time,
            "host": line.host,
            "source": line.source,
            "worker": line.worker,
            "level": line.level,
            "event": line.kind in (EVENT, ALARM),
            "partial": line.kind == PIECE,
            "text": line.text.encode(errors="surrogateescape").decode(errors="replace"),
        }
        print(json.dumps(entry))
    sys.stdout.flush()


class LogFiles:
    """One file for each log, named after its source."""

    def __init__(self, directory: str) -> None:
        self.names: set[str] = set()
        self._directory = Path(directory)
        if any(self._directory.glob("*.log")):
            what = f"{directory} holds logs already"
            raise InputError(Problem("--save", what, "name a new directory"))

    def write(self, lines: Sequence[Line]) -> None:
        texts: dict[str, list[str]] = {}
        for line in lines:
            name = line.source if line.worker is None else f"worker-{line.worker}-{line.source}"
            ending = "" if line.kind == PIECE else "\n"
            texts.setdefault(name.replace("/", "-") + ".log", []).append(text_of(line) + ending)
        self.names |= texts.keys()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            for name, parts in texts.items():
                with (self._directory / name).open("ab") as file:
                    file.write("".join(parts).encode(errors="surrogateescape"))
        except OSError as error:
            raise InputError(Problem("--save", str(error), "name another directory")) from None

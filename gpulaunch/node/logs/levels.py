"""The level of a line of text, with tracebacks and the like kept with their first line."""

from __future__ import annotations

import re
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]
LEVELS: tuple[Level, ...] = ("debug", "info", "warning", "error")

_STATED = re.compile(
    r"(?:^|\s-\s|\[|NCCL |UCX  )(DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)(?:[\s:\]])"
)
_LEVEL_OF: dict[str, Level] = {
    "DEBUG": "debug",
    "INFO": "info",
    "WARNING": "warning",
    "WARN": "warning",
}
_PYTHON_WARNING = re.compile(r":\d+: \w*Warning: ")
_TRACEBACK = "Traceback (most recent call last):"
_FATAL = ("Fatal Python error", "Exception in thread", "Exception ignored", "terminate called")
_CONTINUES = re.compile(
    r"$|\s|(?:Key|State|Task|Function|args|kwargs|Exception|Traceback): "
    r"|During handling of the above|The above exception was|(?:Current thread|Thread) 0x"
)
_SANITIZER = "========="
_SANITIZER_CALM = re.compile(r"=+ (?:COMPUTE-SANITIZER|CUDA-MEMCHECK|ERROR SUMMARY: 0 )")


class Classifier:
    """Reads one source's lines in order. What states no level is `info`."""

    def __init__(self) -> None:
        self._level: Level = "info"
        self._stated = False
        self._in_traceback = False

    def classify(self, line: str) -> Level:
        head = line[:200]
        if head.startswith(_TRACEBACK):
            if not self._stated or self._level == "info":
                self._level = "error"
            self._in_traceback = self._stated = True
        elif _CONTINUES.match(head):
            pass
        elif stated := _STATED.search(head):
            self._begin(_LEVEL_OF.get(stated[1], "error"))
        elif self._in_traceback:
            self._in_traceback = False  # The exception itself.
        elif head.startswith(_SANITIZER):
            self._begin("info" if _SANITIZER_CALM.match(head) else "error")
        elif head.startswith(_FATAL):
            self._begin("error")
        elif _PYTHON_WARNING.search(head):
            self._begin("warning")
        else:
            self._level, self._stated = "info", False
        return self._level

    def _begin(self, level: Level) -> None:
        self._level, self._stated, self._in_traceback = level, True, False

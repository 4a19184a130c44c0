"""The level of a line of text, with tracebacks and the like kept with their first line."""

from __future__ import annotations

import re
from typing import Literal

from ..messages import Level

_HEAD = 300
_PAUSE = 2.0
"""Seconds of silence after which a line continues nothing."""

_LEVEL_OF: dict[str, Level] = {
    "TRACE": "debug",
    "DEBUG": "debug",
    "INFO": "info",
    "DIAG": "info",
    "WARN": "warning",
    "WARNING": "warning",
    "ERROR": "error",
    "CRITICAL": "error",
    "FATAL": "error",
}
_WORD = re.compile(rf"({'|'.join(_LEVEL_OF)})[ :\]]")
_BEFORE_WORD = (" - ", "[", "NCCL ", "UCX  ", "UCXPY  ")
_LOGGER = re.compile(r"(?: - |^[A-Z]+:)([\w.]+)(?: - |:)", re.ASCII)
_PYTHON_WARNING = re.compile(r":\d+: \w*Warning: ")
_FATAL = re.compile(
    r"Fatal Python error|Exception in (?:thread|callback)|Exception ignored|terminate called"
    r"|(?:Task|Future) exception was never|\[[^\]]+\] Caught signal \d"
)
_SANITIZER = re.compile(r"={9} (?!.*=$)(?:(COMPUTE-SAN|CUDA-MEMCHECK|\w+ SUMMARY: 0 )|(Warning))?")

_TRACEBACK = ("Traceback (most recent call last):", "  + Exception Group Traceback")
_FRAME = '  File "'
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)(?:: |$)")
_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_CONTINUES = re.compile(
    r"$|\s"
    r"|(?:Key|State|Task|Function|args|kwargs|Exception|Traceback): "  # Dask's failed task
    r"|(?:future|handle): <|Stack \(most recent call"  # asyncio and logging
    r"|Current thread|Thread 0x|Extension modules: "  # faulthandler
    r"|==== backtrace |\d+  \S*\(.*\) \[0x|={33}$"  # UCX
    r"|={9} ?$"  # compute-sanitizer
)


class LevelClassifier:
    """Gives the level of each line of one log, in order. A line that states none is `info`."""

    def __init__(self) -> None:
        self._level: Level = "info"
        self._time = 0.0
        self._message = ""
        self._place: Literal["nowhere", "message", "traceback", "exception", "chain"] = "nowhere"

    def classify(self, line: str, time: float = 0, following: bytes = b"") -> Level:
        """The line's level. `following` is the next line, if it is known."""
        head = line[:_HEAD]
        pause = time - self._time
        self._time = time
        if pause > _PAUSE:
            self._level = "info"
            self._place = "nowhere"
        # A logger writes its message and the traceback at once, so they have the same time.
        is_of_message = self._place == "message" and not pause

        if head.startswith(_TRACEBACK):
            if not (self._place == "chain" or (is_of_message and self._was_logged(following))):
                self._level = "error"
            # A group's last lines are indented, unlike the exception that ends a traceback.
            self._place = "exception" if head.startswith(" ") else "traceback"
        elif self._place == "nowhere" and head.startswith(_FRAME):  # Its beginning was not read.
            self._level = "error"
            self._place = "traceback"
        elif head.startswith(_CHAIN):
            self._place = "chain"
        elif _CONTINUES.match(head):
            pass
        elif stated := _stated_level(head):
            self._level = stated
            self._place = "message"
            self._message = head
        elif self._place == "traceback" or (is_of_message and _EXCEPTION.match(head)):
            self._place = "exception"
        else:
            self._level = "info"
            self._place = "nowhere"
        return self._level

    def _was_logged(self, first_frame: bytes) -> bool:
        """Whether a traceback belongs to the message before it, which has the same time.

        A busy agent gives unrelated lines the same time too. So that this hides no error, a message
        below `warning` gets the traceback only if it was caught in the logger's own module.
        """
        if self._level in ("warning", "error"):
            return True
        logger = _LOGGER.search(self._message)
        return logger is not None and f"/{logger[1].replace('.', '/')}".encode() in first_frame


def _stated_level(head: str) -> Level | None:
    for word in _WORD.finditer(head):
        if word.start() == 0 or head.endswith(_BEFORE_WORD, 0, word.start()):
            return _LEVEL_OF[word[1]]
    if _FATAL.match(head):
        return "error"
    if report := _SANITIZER.match(head):
        return "info" if report[1] else "warning" if report[2] else "error"
    return "warning" if "Warning: " in head and _PYTHON_WARNING.search(head) else None

"""Log files: the agent writes them, gateways read them, and neither waits for the other.

A log is a series of segments, `SOURCE.OFFSET.log`, each named by the number of bytes that came
before it. So one number is a position in the log, however it has rotated. Every line is
`TIME KIND TEXT`, where TIME is UTC.
"""

from __future__ import annotations

import os
from pathlib import Path

OUTPUT = "|"
"""A line, or the end of one, that the process wrote."""
PIECE = "+"
"""Output that goes on in the next entry, without a newline."""
EVENT = "*"
ALARM = "!"
"""gpulaunch's own words: as expected, and not."""

STAMP_SIZE = len("2000-01-01T00:00:00.000000Z")
FINAL_STATUS = "status.json"
MADE_UP_PREFIX = "run-"
MADE_UP_KEPT = 20


def segment_path(directory: Path, source: str, offset: int) -> Path:
    return directory / f"{source}.{offset:015}.log"


def segments(directory: Path) -> dict[str, list[int]]:
    """The offsets of the segments that exist, oldest first, by source."""
    found: dict[str, list[int]] = {}
    for name in sorted(os.listdir(directory)):
        source, _, offset = name.removesuffix(".log").rpartition(".")
        if name.endswith(".log") and offset.isdigit():
            found.setdefault(source, []).append(int(offset))
    return found

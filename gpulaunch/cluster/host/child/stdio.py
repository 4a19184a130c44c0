"""Standard streams that lose nothing when another process has made their pipe non-blocking.

Every child shares the pipe's flags, and Node.js, for one, sets O_NONBLOCK. Python's unbuffered
streams then drop, without a word, whatever does not fit.
"""

from __future__ import annotations

import io
import select
import sys
from typing import Any


class _WaitingFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        while rest:
            written = super().write(rest)
            if written is None:
                room = select.poll()
                room.register(self, select.POLLOUT)
                room.poll()
            rest = rest[written or 0 :]
        return len(whole)


def make_writes_wait() -> None:
    """Replace stdout and stderr. Call it before a logging handler has taken the old ones."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        file = _WaitingFile(fd, "w", closefd=False)
        file.name = old.name
        stream = io.TextIOWrapper(file, old.encoding, old.errors, write_through=True)
        vars(sys).update({name: stream, f"__{name}__": stream})

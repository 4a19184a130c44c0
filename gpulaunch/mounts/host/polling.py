"""Waiting for a moment without sleeping.

A request passes from the program to the client, to the server and back. To wake an idle core at
each step takes longer than the work, so each end looks out for the next message for a moment.
"""

from __future__ import annotations

import os
import select
import time

_MOMENT = 0.0003
_CROWDED = 0.002
"""Another program that keeps our core for this long needs it, and a sleeper would get it sooner."""
_REST = 0.2

_resting_until = 0.0


def is_readable_soon(fd: int) -> bool:
    global _resting_until
    now = time.monotonic()
    if now < _resting_until:
        return False
    end = now + _MOMENT
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    while not poller.poll(0):
        if now > end:
            return False
        os.sched_yield()
        before = now
        now = time.monotonic()
        if now - before > _CROWDED:
            _resting_until = now + _REST
    return True

"""The core's time limits, in seconds, and `Deadline`, the one type that counts a limit down.

This module travels to the hosts with `base`, so it runs on Python 3.10 and imports only the
standard library. Read a limit as `timeouts.NAME` when it is needed. How often something is polled
is no limit, and stands beside the loop that polls.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

# Logging in. --ssh-timeout replaces the first three.
LOGIN = 20.0
SHELL = 60.0
"""From the login to a running gateway. A start allows half of its --start-timeout."""
STATUS = 8.0
"""A login and the answer together, so that with Python's start `status` takes under 10 s."""
MOST_EXCUSED = 120.0
"""How far a `Deadline` moves for delays that are not the host's. sshd waits as long for a login."""
SSH_KEEPALIVE = 4
"""Between keepalives. A connection is given up after three that get no answer."""
PASSWORD_TRIAL = 10.0
"""A password that no server has refused by then counts as right."""
LATE_HOST_KEY = 3.0
"""How long the question about host keys waits for one more host to show its key."""
SCONTROL = 30
SHELL_EXIT = 2.0
"""How long a shell may take to exit once its input has ended."""

# Calls and heartbeats
CALL = 30.0
"""For a call that states no other limit."""
QUICK_CALL = 5.0
"""For a call whose answer is of use only at once: a signal, or a look at what has failed."""
HEARTBEAT = 2.0
"""Between the heartbeats that agents send each other and their children."""
AGENT_SILENCE = 3 * HEARTBEAT
GATEWAY_HEARTBEAT = 5.0
GATEWAY_SILENCE = 3 * GATEWAY_HEARTBEAT
AGENT_ANSWER = 4.0
"""After this, a gateway counts its agent as frozen."""
HANG_UP = 0.1
"""For the goodbye on a connection that has stalled."""

# Probing and connecting
GPU_DRIVER = 30.0
GPU_READING = 10.0
"""For the readings that the dashboard and `gpus` show."""
XID_EFFECT = 900.0
"""For how long an Xid can explain a death. PyTorch gives up on a collective after 10 minutes."""
PORT_PROBE = 5.0
PORT_PROBE_STRAGGLERS = 0.5
"""How much longer silent addresses are waited for, once one has answered."""
TUNNEL_CONNECTION = 10.0

# Leases
START_LEASE_MARGIN = 5.0
"""Added to --start-timeout, so that a controller which is still there says what was late."""
LONGEST_RENEWAL_PAUSE = 10.0
SHORTEST_RENEWAL = 2.0

# Several controllers
RECORD_UPDATE = 4.0
"""For the master to say which hosts there are, where a command can also do without it."""
RECORD_LOCK = 10.0
"""A controller loses the lock this long after the agent has noticed its silence."""

# Supervision
FORK = 10.0
"""After this, a fork server that has not forked counts as frozen."""
STEADY_RUN = 10.0
"""After running this long, a process's next crash counts as its first."""
LONGEST_RESTART_PAUSE = 10.0
REPAIR = 2.0
"""Within this time an agent restores what a cleaner has taken from its directory."""

# Files
FILE_WORK = 3600.0
"""For a host to hash, copy or delete many files, or to wait for another that does."""
DISK_HUNG = 5.0
"""After this, a single file operation counts as hung."""
DISK_SLOW = 15.0
"""How long a disk that is slow, but does answer, is waited for."""

# Stopping. Each limit covers the ones that it waits for.
LAST_MESSAGE = 2.0
"""For telling another process why this one ends."""
EXIT_HANDLERS = 1.0
PROCESS_CLOSE = 10.0
"""For a scheduler's or a worker's own teardown."""
TERM = 2.0
"""Between SIGTERM and SIGKILL."""
KILL = 10.0
"""After this, a process counts as having survived SIGKILL."""
AGENT_STOP = 2 * PROCESS_CLOSE + TERM + DISK_SLOW
HOST_STOP = 2 * AGENT_ANSWER + 2 * AGENT_STOP + TERM + KILL
ROLLBACK = 30.0
"""How long `stop` waits for a `start` or `add` to roll back."""

_TICK = 1.0
_USUAL_LATENESS = 0.1


class Deadline:
    """A time limit that can be paused and started again.

    Time does not count while this process is too busy or starved to look, nor while `is_excused`
    says that the delay is not the other side's fault. Both together add at most `MOST_EXCUSED`.
    """

    def __init__(self, seconds: float, is_excused: Callable[[], bool] = bool) -> None:
        self._is_excused = is_excused
        self._pauses = 0
        self._paused_at = 0.0
        self.restart(seconds)

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - self._now())

    def restart(self, seconds: float | None = None) -> None:
        """Count from the beginning again, with the same limit unless another is given."""
        if seconds is not None:
            self.seconds = seconds
        self._end = self._now() + self.seconds
        self._excusable = MOST_EXCUSED

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop counting, as while a person types a password."""
        self._paused_at = self._now()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._end += time.monotonic() - self._paused_at

    async def expiry(self) -> None:
        """Return once the time has run out."""
        while self._pauses or self.remaining:
            before = self._end - self._now()
            tick = _TICK if self._pauses else min(before, _TICK)
            await asyncio.sleep(tick)
            counted = before - (self._end - self._now())
            if self._is_excused():
                self._excuse(max(counted, 0))
            elif counted > tick + _USUAL_LATENESS:
                self._excuse(counted - tick)

    async def limit(self, work: Awaitable[T]) -> T:
        """The work's result. If the time runs out first, cancels it and raises TimeoutError."""
        task = asyncio.ensure_future(work)
        expiry = asyncio.ensure_future(self.expiry())
        try:
            await asyncio.wait([task, expiry], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            expiry.cancel()
            await asyncio.wait([task, expiry])
            if not task.cancelled():
                task.exception()  # Retrieved, in case our own cancellation hides it.
        if task.cancelled() and not expiry.cancelled():
            raise TimeoutError
        return task.result()

    def _excuse(self, seconds: float) -> None:
        granted = min(seconds, self._excusable)
        self._excusable -= granted
        self._end += granted

    def _now(self) -> float:
        return self._paused_at if self._pauses else time.monotonic()

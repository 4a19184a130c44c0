"""Time limits that tell many slow hosts from a dead one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

FEW = 8
MOST_CREDIT = 120
"""Seconds. By default sshd gives up on a login after as long."""
_TICK = 1


class Crowd:
    """The logins under way, and their limits.

    When more than a few hosts have answered and are all slow, the cause is one that they share:
    this machine, a bastion, a file server. Meanwhile no limit runs, up to a point. Nor does one
    while this process is too busy or starved to look.
    """

    def __init__(self) -> None:
        self.is_slow = False
        self._credit: dict[asyncio.Timeout, float] = {}
        self._alive: set[asyncio.Timeout] = set()
        self._next_tick: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def timeout(
        self, seconds: float | None, *, is_alive: bool = False
    ) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(seconds) as limit:
            self._credit[limit] = MOST_CREDIT
            if is_alive:
                self.heard_from(limit)
            if not self._next_tick:
                self._tick_later()
            try:
                yield limit
            finally:
                del self._credit[limit]
                self._alive.discard(limit)

    def heard_from(self, limit: asyncio.Timeout) -> None:
        """The host that this limit is for has shown life."""
        self._alive.add(limit)

    def _tick_later(self) -> None:
        loop = asyncio.get_running_loop()
        self._next_tick = loop.call_later(_TICK, self._tick, loop.time())

    def _tick(self, since: float) -> None:
        self._next_tick, self.is_slow = None, len(self._alive) > FEW
        passed = asyncio.get_running_loop().time() - since
        excused = passed if self.is_slow else passed - _TICK
        for limit, credit in self._credit.items():
            if (deadline := limit.when()) is not None and not limit.expired():
                self._credit[limit] -= (granted := min(excused, credit))
                limit.reschedule(deadline + granted)
        if self._credit:
            self._tick_later()

"""When logins start, how long they may take, and which are tried again."""

from __future__ import annotations

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from gpulaunch.transport.crowd import Crowd
from gpulaunch.transport.failure import Dropped, timed_out
from gpulaunch.transport.person import Person

T = TypeVar("T")

TRIES = 10


class Clock:
    """One login's time limit, which stands still while it waits for a person or in a queue."""

    def __init__(self, seconds: float, crowd: Crowd) -> None:
        self.seconds, self.crowd = seconds, crowd
        self._left = seconds
        self._pauses = 0
        self._timeout: asyncio.Timeout | None = None
        self.last_words: Callable[[], list[str]] = list
        """Gives the evidence to show if time runs out."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with self.crowd.timeout(self._left) as self._timeout:
                yield
        except TimeoutError:
            raise timed_out(self.seconds, self.last_words()) from None
        finally:
            self._timeout = None

    def host_is_alive(self) -> None:
        if self._timeout:
            self.crowd.heard_from(self._timeout)

    @contextmanager
    def paused(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        self._pauses += 1
        if self._timeout and (deadline := self._timeout.when()) is not None:
            self._left = deadline - now()
            self._move_deadline(None)
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._move_deadline(now() + self._left)

    def _move_deadline(self, when: float | None) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(when)


class Gate:
    """Lets a few logins run at once. A slow one loses its place, so dead hosts block nobody."""

    def __init__(self, person: Person, width: int, lease: float) -> None:
        self._person = person
        self._places = asyncio.Semaphore(width)
        self._lease = lease

    @asynccontextmanager
    async def place(self, clock: Clock) -> AsyncIterator[None]:
        def leave() -> None:
            if not expiry.cancelled():
                expiry.cancel()
                self._places.release()

        with clock.paused():
            await self._places.acquire()
            try:  # While a person types, logins would only pile up at the server.
                await self._person.idle()
            except BaseException:
                self._places.release()
                raise
        expiry = asyncio.get_running_loop().call_later(self._lease, leave)
        try:
            yield
        finally:
            leave()


class Pacer:
    """Keeps a crowd of logins within what one sshd, and this machine's CPU, can take."""

    def __init__(self, person: Person) -> None:
        # By default sshd starts to drop connections at ten logins in progress.
        self._servers: dict[Hashable, Gate] = defaultdict(lambda: Gate(person, width=8, lease=2))
        self._everyone = Gate(person, width=128, lease=1)

    async def run(self, server: Hashable, clock: Clock, attempt: Callable[[], Awaitable[T]]) -> T:
        """Make the attempt when `server`, the first one on its way, has room for it."""
        tries = 0
        while True:
            try:
                async with self._servers[server].place(clock), self._everyone.place(clock):
                    return await attempt()
            except Dropped as dropped:
                tries += 1
                if tries == TRIES:
                    raise
                problem = dropped.problem
            clock.last_words = [problem.what, *problem.evidence].copy
            await asyncio.sleep(min(0.05 * 2**tries, 2) * random.uniform(0.5, 1.5))

"""The coordinator's part of jobs: it applies events to the queue, and carries out what follows."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from ...base import timeouts
from ...base.debug import ignoring, logger
from ...base.rpc import RemoteError
from ...base.waiting import Signal, all_done, background
from ..calls import RunnerCalls
from ..messages import SAVE_STACKS_TIMEOUT, AttemptLaunch, JobInput, JobSource, directories_of
from . import events as e
from .history import History
from .journal import Journal
from .transitions import apply

if TYPE_CHECKING:
    from ...files.host.code import SyncedCode

_POLL_INTERVAL = 2.0
"""How often a host is asked whether the GPUs that it has refused are usable again."""
_CHANGING_WAITS = (e.Registered, e.GpusRead, e.Disconnected, e.HostGone, e.Leaving)
"""The events that can change what any job waits for."""


class Dispatcher:
    """No host and no watcher hears of an event before the journal has it."""

    def __init__(self, history: History, code: SyncedCode | None) -> None:
        self.history = history
        self._code = code
        self.state = history.current.state
        self.runners: dict[str, RunnerCalls] = {}
        """By host that is in touch."""
        self.watchers: list[set[int]] = []
        """Each gets the numbers of the jobs that change."""
        self.changed = Signal()
        self.idle_since = time.monotonic()
        self._journal = Journal(history.current.directory, self.state)
        self._timers: dict[e.TimeIsUp, asyncio.TimerHandle] = {}
        self._outbox: list[e.Instruction] = []
        self._held: list[e.Instruction] = []
        """The starts of attempts that the journal could not take yet."""
        self._delivering = asyncio.Lock()
        self._being_read: set[str] = set()
        self._telling: set[asyncio.Task[None]] = set()
        self._polling = background(self._poll())

    @property
    def fault(self) -> str | None:
        """Why the queue stands still: a job that the journal lacks could be started twice."""
        return None if self.state.is_leased else self._journal.fault

    def apply(self, event: e.Event) -> None:
        """Take in an event, and place the jobs that can start after it."""
        self._record(event)
        if self._code:
            self._code.forget_ended_jobs(self.state.unfinished)
        if isinstance(event, _CHANGING_WAITS):
            for news in self.watchers:
                news.update(self.state.unfinished)
        self._place_jobs()
        background(self._deliver())

    async def commit(self, event: e.Event) -> None:
        """As `apply`, but return only once the journal has the event, or `fault` says why not."""
        self.apply(event)
        await asyncio.shield(background(self._deliver()))

    async def close(self) -> None:
        """Leave a journal without events, which any later release can read."""
        self._polling.cancel()
        await self._deliver(is_last=True)
        await all_done(self._telling, timeouts.LAST_MESSAGE)

    def _place_jobs(self) -> None:
        while self.state.interrupted is None:
            start = self.state.queue.next_start(only_attached=bool(self.fault))
            if not start:
                return
            self._record(e.Placed(start[0], os.urandom(8).hex(), list(start[1])))

    def _record(self, event: e.Event) -> None:
        now = time.time()
        self._journal.add(event, now)
        for each in apply(self.state, event, now):
            if isinstance(each, e.Timer):
                self._set_timer(each)  # At once, so that none outlives what it is for.
            else:
                self._outbox.append(each)

    def _set_timer(self, timer: e.Timer) -> None:
        def ring() -> None:
            del self._timers[timer.event]
            logger.debug("the queue: %s", timer.event)
            self.apply(timer.event)

        if timer.event in self._timers:
            self._timers.pop(timer.event).cancel()
        if timer.seconds is not None:
            self._timers[timer.event] = asyncio.get_running_loop().call_later(timer.seconds, ring)

    async def _deliver(self, is_last: bool = False) -> None:
        """Write the events so far to the journal, and then carry out their instructions."""
        async with self._delivering:
            todo = self._held + self._outbox
            self._held = []
            self._outbox = []
            is_lasting = any(isinstance(each, e.Announce) and each.is_lasting for each in todo)
            await self._journal.flush(is_lasting and not self.state.is_leased, is_last)
            for each in todo:
                self._carry_out(each)
            self.changed.fire()

    def _carry_out(self, instruction: e.Instruction) -> None:
        match instruction:
            case e.Announce(job):
                self.idle_since = time.monotonic()
                for news in self.watchers:
                    news.add(job)
            case e.SyncAttempt(host, launch) if host in self.runners:
                if self.fault and launch["phase"] == "run" and "is_attached" not in launch["spec"]:
                    self._held.append(instruction)
                else:
                    self._tell(self._sync_attempt(self.runners[host], launch))
            case e.CloseAttempt(host, ticket) if host in self.runners:
                self._tell(self.runners[host].close_attempt(ticket))
            case e.SaveStacks():
                background(self._save_stacks(instruction))

    async def _sync_attempt(self, runner: RunnerCalls, launch: AttemptLaunch) -> None:
        job = self.state.placed.get(launch["job"])
        if job and launch["phase"] == "prepare":
            try:
                launch = launch | {"inputs": [await self._input(each) for each in job.sources]}
            except (RemoteError, OSError) as error:
                if self.state.has_ticket(job.id, launch["ticket"]):
                    self.apply(e.GivenUp([job.id], "failed", f"its input is not there: {error}"))
                return
            await self._await_hosts_with_files(launch)
        await runner.sync_attempt(launch)

    async def _input(self, source: JobSource) -> JobInput:
        """The state does not know where another job's files are, since that may be archived."""
        start = await self.history.start(source["start"])
        (other,) = await start.jobs([source["job"]])
        return JobInput(**source, attempt=other.this_attempt())

    async def _await_hosts_with_files(self, launch: AttemptLaunch) -> None:
        """One that is cut off, or has not come back yet after a `resume`, is given its time."""
        attempts = [launch["earlier"], *(each["attempt"] for each in launch["inputs"])]
        labels = {label for each in attempts if each for label in directories_of(each)}

        def is_decided() -> bool:
            hosts = (self.state.queue.hosts.get(label) for label in labels)
            is_over = not self.state.has_ticket(launch["job"], launch["ticket"])
            return is_over or all(not host or host.is_reachable or host.is_down for host in hosts)

        if self._code:
            await self.changed.wait_for(is_decided)

    async def _save_stacks(self, order: e.SaveStacks) -> None:
        runners = [self.runners[label] for label in order.hosts if label in self.runners]
        saving = (self._tell(each.save_stacks(order.job, order.reason)) for each in runners)
        await all_done(saving, SAVE_STACKS_TIMEOUT)
        self.apply(e.StacksSaved(order.job, order.ticket))

    async def _poll(self) -> None:
        """Look at what passes without an event: obstacles, waits, and the journal's fault."""
        while True:
            # With jitter, so that two clusters which want the same GPUs do not collide in step.
            await asyncio.sleep(_POLL_INTERVAL * random.uniform(0.5, 1))
            for label in set(self.state.queue.hosts_to_read()) - self._being_read:
                self._being_read.add(label)
                background(self._read_gpus(label, self.runners[label]))
            while overdue := next(self.state.overdue(time.time()), None):
                logger.debug("the queue: %s", overdue)
                self.apply(overdue)
            if self._journal.fault:
                await self._deliver()
            self._place_jobs()
            if self._outbox:
                await self._deliver()

    async def _read_gpus(self, label: str, runner: RunnerCalls) -> None:
        with ignoring(RemoteError, OSError, asyncio.TimeoutError):
            obstacles = await asyncio.wait_for(runner.gpu_obstacles(), timeouts.CALL)
            is_current = self.runners.get(label) is runner
            if is_current and obstacles != self.state.queue.hosts[label].obstacles:
                self.apply(e.GpusRead(label, obstacles))
        self._being_read.remove(label)

    def _tell(self, call: Awaitable[None]) -> asyncio.Task[None]:
        async def tell() -> None:
            with ignoring(RemoteError, OSError):  # It learns what it has missed when it registers.
                await call

        task = background(tell())
        self._telling.add(task)
        task.add_done_callback(self._telling.discard)
        return task

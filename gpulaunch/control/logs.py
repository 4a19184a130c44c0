"""`logs`: lines from many hosts, merged by time, and followed through lost connections."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import Error, HostError, LoginError, Problem
from ..node.logs.levels import Level
from ..node.logs.reader import Query, last_lines
from . import record as records
from .fleet import Fleet
from .record import HostRecord, Record
from .reporter import Reporter
from .selection import select_hosts, select_workers

_RETRY_PAUSE = 1
_NEW_HOSTS_INTERVAL = 2


class Line(NamedTuple):
    time: float
    """By the controller's clock."""
    source: str
    """A worker's name, `scheduler`, or `HOST/agent` and `HOST/exec-N`."""
    kind: str
    level: Level
    text: str
    host: str
    worker: int | None


@dataclass(frozen=True)
class Selector:
    """Whose logs. With nothing named, everyone's."""

    workers: Sequence[str] = ()
    hosts: Sequence[str] = ()
    scheduler: bool = False

    def sources(self, record: Record) -> dict[str, list[str] | None]:
        """Log names by host; None for all that a host has."""
        hosts = [host for host in record.hosts if host.log_directory]
        if not (self.workers or self.hosts or self.scheduler):
            return dict.fromkeys(host.label for host in hosts)
        named: dict[str, list[str]] = {record.master.label: ["scheduler"]} if self.scheduler else {}
        for worker in select_workers(record.workers, self.workers):
            named.setdefault(worker.host, []).append(worker.log)
        return named | dict.fromkeys(h.label for h in select_hosts(hosts, self.hosts, "--host"))


class _Feed:
    """One host's lines: the past, then an empty batch, then what follows, then None."""

    def __init__(self, reading: Reading, host: HostRecord, sources: list[str] | None) -> None:
        self.queue: asyncio.Queue[list[Line] | None] = asyncio.Queue(2)
        self._reading, self._host, self._sources = reading, host, sources
        self._positions: dict[str, int] | None = None
        self._is_past_read = False
        self._names = {
            w.log: (w.name, w.id) for w in reading.record.workers if w.host == host.label
        }

    async def fill(self) -> None:
        reading, is_lost = self._reading, False
        while True:
            try:
                await self._read(is_lost)
                break
            except HostError as error:
                if not (reading.query["follow"] and isinstance(error, LoginError)):
                    reading.problems += error.problems
                    break
                if not is_lost:
                    what = f"{error.problems[0].what}; trying again"
                    reading.reporter.warn(Problem(self._host.label, what))
                is_lost = True
                await self._end_past()
                await asyncio.sleep(_RETRY_PAUSE)
        await self._end_past()
        await self.queue.put(None)

    async def _end_past(self) -> None:
        if not self._is_past_read:
            self._is_past_read = True
            await self.queue.put([])

    async def _read(self, was_lost: bool) -> None:
        reading, host = self._reading, self._host
        link = await reading.fleet.link(host)
        if was_lost:
            reading.reporter.notice(Problem(host.label, "connected again"))
        query = reading.query.copy()
        query["sources"] = self._sources
        query["since"] = query["since"] and query["since"] + link.clock_offset
        where = {"directory": host.log_directory, "positions": self._positions}
        identity = {"name": reading.record.name, "run": reading.record.run}
        async with aclosing(link.stream("logs", query=query, **where, **identity)) as batches:
            async for batch in batches:
                self._positions = (self._positions or {}) | batch["positions"]
                if batch["skipped"]:
                    reading.on_skip(batch["skipped"])
                if batch["lost"]:
                    what = f"{batch['lost']:,} log lines were lost: the disk was full or failing"
                    reading.reporter.warn(Problem(host.label, what))
                if lines := [self._line(link.clock_offset, *e) for e in batch["entries"]]:
                    await self.queue.put(lines)
                if batch["is_current"]:
                    await self._end_past()

    def _line(self, offset: float, time: float, log: str, *content: Any) -> Line:
        label = self._host.label
        name, number = self._names.get(log) or (
            log if log == "scheduler" else f"{label}/{log}",
            None,
        )
        kind, level, text, _ = content
        return Line(time - offset, name, kind, level, text, label, number)


class Reading:
    """One `logs` command. `problems` has the hosts that could not be read."""

    def __init__(
        self,
        fleet: Fleet,
        record: Record,
        selector: Selector,
        query: Query,
        reporter: Reporter,
        on_skip: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.fleet, self.record, self.query, self.reporter = fleet, record, query, reporter
        self.on_skip = on_skip
        self.problems: list[Problem] = []
        self._selector = selector
        self._feeds: dict[str, _Feed] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def batches(self) -> AsyncGenerator[list[Line], None]:
        try:
            feeds = self._open_feeds()
            past = _merge(feeds)
            if (count := self.query["lines"]) is not None:
                yield last_lines([line async for lines in past for line in lines], count)
            else:
                async for lines in past:
                    yield lines
            if self.query["follow"]:
                async with aclosing(self._follow(feeds)) as following:
                    async for lines in following:
                        yield lines
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _open_feeds(self) -> list[_Feed]:
        hosts = {host.label: host for host in self.record.hosts}
        sources = self._selector.sources(self.record)
        new = {k: _Feed(self, hosts[k], s) for k, s in sources.items() if k not in self._feeds}
        self._feeds |= new
        self._tasks += [asyncio.create_task(feed.fill()) for feed in new.values()]
        return list(new.values())

    async def _follow(self, feeds: list[_Feed]) -> AsyncGenerator[list[Line], None]:
        """As lines arrive, until every agent has ended. Hosts that join are followed too."""
        waiting = {asyncio.create_task(feed.queue.get()): feed for feed in feeds}
        loop, looked = asyncio.get_running_loop(), 0.0
        try:
            while waiting:
                done, _ = await asyncio.wait(
                    waiting, timeout=_NEW_HOSTS_INTERVAL, return_when=asyncio.FIRST_COMPLETED
                )
                arrived, going_on = [], []
                for task in done:
                    feed = waiting.pop(task)
                    if (lines := task.result()) is not None:
                        arrived.append(lines)
                        going_on.append(feed)
                if loop.time() - looked > _NEW_HOSTS_INTERVAL:
                    looked = loop.time()
                    going_on += self._feeds_of_new_hosts()
                waiting |= {asyncio.create_task(feed.queue.get()): feed for feed in going_on}
                if any(arrived):
                    yield list(heapq.merge(*arrived, key=lambda line: line.time))
        finally:
            for task in waiting:
                task.cancel()

    def _feeds_of_new_hosts(self) -> list[_Feed]:
        with suppress(Error):
            record = records.load(self.record.name)
            if record and record.run == self.record.run:
                self.record = record
        return self._open_feeds()


async def _merge(feeds: list[_Feed]) -> AsyncGenerator[list[Line], None]:
    """Every feed's past in order of time, holding only a batch of each."""
    held = {feed: await feed.queue.get() for feed in feeds}
    while batches := {feed: lines for feed, lines in held.items() if lines}:
        # Nothing that is still to come can be earlier than the end of the earliest batch.
        first = min(batches, key=lambda feed: batches[feed][-1].time)
        horizon = batches[first][-1].time
        due = []
        for feed, lines in batches.items():
            late = (i for i, line in enumerate(lines) if line.time > horizon)
            cut = len(lines) if feed is first else next(late, len(lines))
            due.append(lines[:cut])
            held[feed] = lines[cut:] or await feed.queue.get()
        yield list(heapq.merge(*due, key=lambda line: line.time))

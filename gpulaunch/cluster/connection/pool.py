"""Connections to many hosts: opened when needed, opened again when lost, and used all at once."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Mapping
from dataclasses import fields, replace
from typing import Self, TypeVar

from gpulaunch.base import timeouts
from gpulaunch.base.timeouts import Deadline
from gpulaunch.base.waiting import first
from gpulaunch.base.waiting import run_shielded as run_shielded
from gpulaunch.cluster.state.record import HostRecord, Record, SyncSettings
from gpulaunch.errors import Error, HostError, Problem
from gpulaunch.hostfile import Host
from gpulaunch.options import Options
from gpulaunch.transport import Connector, LoginOptions, Prompter

from .host import HostConnection
from .lookup import PythonLookup, spare_python

T = TypeVar("T")


class ConnectionPool:
    """At most one connection to each host, by label. Use it as `async with`.

    With a record, the SSH options and time limits of its start apply, unless `options` has others.
    """

    def __init__(
        self, options: Options, prompter: Prompter | None = None, record: Record | None = None
    ) -> None:
        stated = {each.name: getattr(options, each.name) for each in fields(LoginOptions)}
        stated = {name: value for name, value in stated.items() if value is not None}
        self.login = replace(record.login if record else LoginOptions(), **stated)
        self.connector = Connector(self.login, prompter)
        self.connections: dict[str, HostConnection] = {}
        self._python = options.python
        self._sync = record.sync if record else SyncSettings()
        self._shell_timeout = max(timeouts.SHELL, record.start_timeout / 2 if record else 0)
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._ahead: dict[str, asyncio.Task[HostConnection]] = {}

    async def __aenter__(self) -> Self:
        await self.connector.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        for login in self._ahead.values():
            login.cancel()
        await asyncio.gather(*self._ahead.values(), return_exceptions=True)
        await asyncio.gather(*(each.close() for each in self.connections.values()))
        await self.connector.__aexit__()

    async def open(
        self,
        label: str,
        host: Host,
        lookup: PythonLookup,
        *,
        deadline: Deadline | None = None,
        start_timeout: float | None = None,
        setup_tag: int | None = None,
    ) -> HostConnection:
        """The open connection, or a new one. A `deadline` takes the place of the usual limits."""
        async with self._opening[label]:
            if label in self.connections and not self.connections[label].is_open:
                await self.drop(label)
            if label not in self.connections:
                login, shell = self._limits(lookup, start_timeout)
                limits = (deadline, None) if deadline else (self.connector.deadline(login), shell)
                self.connections[label] = await HostConnection.open(
                    self.connector, label, host, lookup, *limits, setup_tag
                )
            return self.connections[label]

    async def connect(self, host: HostRecord, deadline: Deadline | None = None) -> HostConnection:
        """As `open`, for a host of a cluster that has been started. --setup does not run again."""
        if host.label in self._ahead:
            return await self._ahead.pop(host.label)
        return await self._connect(host, deadline)

    def connect_ahead(self, host: HostRecord, deadline: Deadline | None = None) -> None:
        """Begin a login now. The next `connect` to that host gets its outcome."""
        self._ahead[host.label] = asyncio.create_task(self._connect(host, deadline))

    async def _connect(self, host: HostRecord, deadline: Deadline | None) -> HostConnection:
        lookup = PythonLookup(
            python=self._python,
            likely_python=host.python,
            env={"LD_LIBRARY_PATH": host.library_path} if host.library_path else {},
            needs_packages=False,
            cache_directory=self._sync.cache_directory,
            archive=spare_python(self._sync),
        )
        return await self.open(host.label, host.host, lookup, deadline=deadline)

    async def hang_up(self, label: str) -> None:
        """Drop a connection that has stalled, without waiting for the other side's goodbye."""
        await first(self.drop(label), timeout=timeouts.HANG_UP)

    async def drop(self, label: str) -> None:
        if connection := self.connections.pop(label, None):
            await connection.close()

    def _limits(
        self, lookup: PythonLookup, start_timeout: float | None
    ) -> tuple[float, float | None]:
        """Seconds for a login, and for its shell; None if the first covers both."""
        shell = start_timeout / 2 if start_timeout else self._shell_timeout
        if stated := self.login.ssh_timeout:
            return stated, max(stated, shell) if lookup.setup or lookup.conda_env else None
        return min(timeouts.LOGIN, shell), shell


async def gather_by_host(work: Mapping[str, Awaitable[T]]) -> tuple[dict[str, T], dict[str, Error]]:
    """Do every host's work at once. Returns results and failures by label, in the order given."""

    async def attempt(call: Awaitable[T]) -> T | Error:
        try:
            return await call
        except HostError as error:
            return error

    tasks = {label: asyncio.create_task(attempt(call)) for label, call in work.items()}
    try:
        await asyncio.gather(*tasks.values())
    except BaseException:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        raise
    outcomes = {label: task.result() for label, task in tasks.items()}
    results = {label: o for label, o in outcomes.items() if not isinstance(o, Error)}
    return results, {label: o for label, o in outcomes.items() if isinstance(o, Error)}


def problems_of(failures: Mapping[str, Error]) -> list[Problem]:
    return [problem for error in failures.values() for problem in error.problems]

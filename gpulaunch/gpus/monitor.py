"""The GPUs of any hosts, once or kept fresh. A host in trouble delays no other."""

from __future__ import annotations

import asyncio
import random
import sys
import time
from collections import defaultdict, deque
from dataclasses import replace

from gpulaunch.base import timeouts
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import PythonLookup
from gpulaunch.cluster.connection.pool import ConnectionPool
from gpulaunch.cluster.state.record import HostRecord
from gpulaunch.errors import HostError, host_problem
from gpulaunch.hostfile import Host

from .calls import GPUS
from .occupancy import HostGpus, read_survey

HISTORY = 90
"""Readings of its use that are kept for each GPU."""
_INTERVAL = 2.0
_LONGEST_PAUSE = 60.0

Target = Host | HostRecord
"""A host that the user has named, or one of a cluster."""


class GpuMonitor:
    """What is known of some hosts' GPUs. `read` and `poll` bring one host up to date.

    Without `logs_in` it only uses open connections, which something else must look after.
    """

    def __init__(
        self, pool: ConnectionPool, python: str | None = None, logs_in: bool = True
    ) -> None:
        self.found: dict[str, HostGpus] = {}
        self.history: dict[tuple[str, str], deque[int | None]] = defaultdict(_new_history)
        """Use in percent by host and GPU index, oldest first. None is a reading that failed."""
        self.answered_at: dict[str, float] = {}
        """When each host's entry was made, be it from an answer or for lack of one."""
        self.has_logged_in = asyncio.Event()
        """Is set by the first login to any host."""
        self._pool = pool
        self._python = python
        self._logs_in = logs_in
        self._targets: dict[str, Target] = {}
        self._machines: dict[str, str] = {}
        self._indices: dict[str, set[str]] = defaultdict(set)

    @property
    def hosts(self) -> list[HostGpus]:
        """The hosts in the order given. Of several names for one machine, only the first."""
        by_machine: dict[str, HostGpus] = {}
        for label, found in self.found.items():
            by_machine.setdefault(self._machines.get(label, label), found)
        return list(by_machine.values())

    def add(self, label: str, target: Target) -> None:
        self._targets[label] = target
        self.found[label] = HostGpus(label, _host_of(target))

    def remove(self, label: str) -> None:
        self.found.pop(label, None)

    async def poll(self, label: str) -> None:
        """Read a host again and again, until cancelled."""
        pause = _INTERVAL
        while True:
            began = time.monotonic()
            await self.read(label)
            if self._logs_in and not self.found[label].survey:
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:  # A driver that is slow to answer is left in peace for at least as long.
                pause = max(_INTERVAL, time.monotonic() - began)
            await sleep_about(pause)

    async def read(self, label: str) -> None:
        host = self.found[label].host
        try:
            connection = await self._connect(label)
            self._machines[label] = connection.machine
            self.has_logged_in.set()
            seconds = max(timeouts.GPU_READING, self._pool.login.ssh_timeout or 0)
            gateway = connection.client(GPUS, seconds + timeouts.QUICK_CALL)
            found = read_survey(label, host, await gateway.survey_gpus(seconds))
        except HostError as error:
            found = HostGpus(label, host, problem=error.problems[0].on(label))
            if self._logs_in:
                await self._pool.hang_up(label)
        use = {each.gpu["index"]: each.gpu["utilization"] for each in found.gpus}
        self._indices[label].update(use)
        for index in self._indices[label]:
            self.history[label, index].append(use.get(index))
        self.found[label] = found
        self.answered_at[label] = time.monotonic()

    async def _connect(self, label: str) -> HostConnection:
        pool = self._pool
        target = self._targets[label]
        if not self._logs_in:
            connection = pool.connections.get(label)
            if not (connection and connection.is_open):
                raise HostError(host_problem(label, "cannot be reached"))
            return connection
        if isinstance(target, HostRecord):
            return await pool.connect(target, login_deadline(pool, target.login_seconds))
        lookup = PythonLookup(target.python or self._python, sys.executable, needs_packages=False)
        return await pool.open(label, target, lookup, deadline=login_deadline(pool, 0))


def login_deadline(pool: ConnectionPool, usual_seconds: float) -> timeouts.Deadline:
    """A limit as short as that of `status`, so that a dead host holds the answer up briefly."""
    return pool.connector.deadline(pool.login.ssh_timeout or timeouts.STATUS + 2 * usual_seconds)


async def sleep_about(seconds: float) -> None:
    """Sleep a little more or less, so that many hosts' answers do not all arrive at once."""
    await asyncio.sleep(seconds * random.uniform(0.8, 1.2))


def _new_history() -> deque[int | None]:
    return deque(maxlen=HISTORY)


def _host_of(target: Target) -> Host:
    """The host's line. Most masters are so only because they came first, which is not kept."""
    if isinstance(target, Host):
        return target
    return replace(target.host, master=target.host.master and target.host.workers == 0)

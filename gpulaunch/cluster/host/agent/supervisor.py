"""Starting, watching, restarting and ending processes. Nothing here knows what they are for.

starting ──▶ running ◀──▶ restarting
   │            │             │
   ▼            ▼             ▼
 failed     succeeded,     stopped
            failed or
             stopped

A process whose spec says `restart` fails only if it has never been ready. Once it has, it is
started again for as long as the agent lives, since whatever is in its way may pass.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ....base import timeouts
from ....base.rpc import Handlers
from ....base.waiting import Signal, background, first
from ...facts import GpuClaim, GpuUse
from ...messages import ON_REQUEST, ProcessSpec, ProcessState, ProcessStatus, Role
from ..gpus.driver import DriverReader, fault_of
from ..gpus.xid import Xid, XidHistory, XidMonitor
from ..logs.writer import Log
from .attempt import Attempt
from .launcher import Launcher
from .memcheck import MemcheckFindings

_REPAIR_INTERVAL = 5.0


class Exit(NamedTuple):
    """How an attempt has ended, and in what words."""

    kind: Literal["succeeded", "crashed", "stopped", "requested", "interrupted"]
    """`requested` is a restart that someone asked for; `interrupted`, one for an outside cause."""
    reason: str


def restart_pause(crashes: int, failed_starts: int) -> float:
    """Seconds before the next attempt, after this many crashes in a row.

    A process that gets ready and then dies was probably killed by its work, which cannot fail for
    good until the process is back. One that does not even get ready waits longer each time.
    """
    pause = 0.25 * 2 ** min(failed_starts - 1, 16) if failed_starts else 0.005 * (crashes - 1)
    return float(min(pause, timeouts.LONGEST_RESTART_PAUSE))


class SupervisedProcess:
    """A named process through all its attempts. A workload overrides the hooks."""

    def __init__(self, supervisor: Supervisor, spec: ProcessSpec) -> None:
        self.spec = spec
        self.log = Log(spec["log"], supervisor.launcher.log.directory, spec["role"] == "transient")
        self.state: ProcessState = "starting"
        self.reason: str | None = None
        self.attempt: Attempt | None = None
        self.failed_starts = 0
        self.stdio: tuple[int, int, int] | None = None
        """Its standard streams, if not /dev/null and the log."""
        self.gpu_use: GpuUse | None = None
        if spec["uuid"]:
            self.gpu_use = GpuUse(
                uuids=[spec["uuid"]], name=spec["name"], is_reserved=False, numbers={}
            )
        self._supervisor = supervisor
        self._restarts = 0
        self._last_end: str | None = None
        self._has_been_ready = False
        self._findings = MemcheckFindings() if spec["memcheck"] else None
        if self._findings:
            self.log.observer = self._findings.observe
        supervisor.add(self)
        self.task = background(self._supervise())

    # The hooks

    async def before_attempt(self) -> None:
        """Return once the process can be started."""

    def handlers(self) -> Handlers:
        """The calls that the process may make, beyond those of every child."""
        return {}

    def on_ready(self, details: Any) -> None:
        """Called with what the process has reported, before it counts as running."""

    async def while_running(self, attempt: Attempt) -> None:
        """Runs beside an attempt that is ready, and is cancelled when that ends."""

    async def classify_exit(self, attempt: Attempt) -> Exit:
        has_succeeded = attempt.ended.result() == 0 and not self.spec["restart"]
        return Exit("succeeded" if has_succeeded else "crashed", attempt.describe_end())

    def status(self) -> ProcessStatus:
        attempt = self.attempt
        living = attempt if attempt and not attempt.ended.done() else None
        is_in_trouble = self.state in ("failed", "starting") or self.failed_starts
        return ProcessStatus(
            name=self.spec["name"],
            state=self.state,
            pid=living.pid if living else None,
            exit_code=attempt.ended.result() if attempt and not living else None,
            restarts=self._restarts + (attempt.own_restarts if attempt else 0),
            failed_starts=self.failed_starts,
            reason=self.reason,
            last_end=self._last_end,
            last_lines=attempt.last_lines() if attempt and is_in_trouble else [],
            memory=living.memory() if living else None,
            memory_limit=None,
            findings=self._findings.total if self._findings else None,
            uuid=self.spec["uuid"],
        )

    @property
    def is_active(self) -> bool:
        """Whether it has an attempt that runs, or whose end has yet to be judged."""
        return bool(self.attempt and (self.state == "running" or not self.attempt.ended.done()))

    def show(self, state: ProcessState, reason: str | None) -> None:
        """Change the state without a line in the log, until `classify_exit` knows more."""
        self.state = state
        self.reason = reason
        self._supervisor.changed.fire()

    async def wait_until_started(self) -> None:
        """Return once it is ready, or has ended without having been."""
        await self._supervisor.changed.wait_for(lambda: self.state != "starting")

    async def restart(self, reason: str) -> None:
        self.task.cancel()
        self.failed_starts = 0
        self._enter("restarting", reason)
        if self.attempt:
            await self.attempt.close(0)
        if not self._supervisor.is_closed:
            self._restarts += 1
            self.task = background(self._supervise())

    async def close(self, grace: float) -> None:
        self.task.cancel()
        if self.attempt:
            await self.attempt.close(grace)
        if self.state not in ("succeeded", "failed", "stopped"):
            self._enter("stopped", self.attempt.killed_for if self.attempt else None)

    def discard(self) -> None:
        """Forget a process that has ended for good."""
        self.log.close()
        self._supervisor.remove(self)

    async def _supervise(self) -> None:
        crashes = 0
        while True:
            attempt, seconds = await self._make_attempt()
            kind, reason = await self.classify_exit(attempt)
            if kind in ("succeeded", "stopped"):
                return self._enter(kind, reason)
            if kind != "crashed":
                self._enter("restarting", reason, alarm=kind == "interrupted")
            elif not (self.spec["restart"] and self._has_been_ready):
                return self._enter("failed", reason, alarm=True)
            else:
                crashes = 1 if seconds > timeouts.STEADY_RUN else crashes + 1
                if not attempt.is_ready:
                    self.failed_starts += 1
                how_often = f", {crashes} times in a row" if crashes > 1 else ""
                self._enter("restarting", reason + how_often, alarm=True)
                await asyncio.sleep(restart_pause(crashes, self.failed_starts))
            self._restarts += 1

    async def _make_attempt(self) -> tuple[Attempt, float]:
        """Run the process once. Returns the attempt, and for how long it was ready."""
        if self.attempt and self.spec["uuid"]:
            await self._wait_for_repair()
        await self.before_attempt()
        if self._findings:
            self._findings.new_attempt()
        launcher = self._supervisor.launcher
        if self.attempt:
            self._restarts += self.attempt.own_restarts
        attempt = self.attempt = Attempt(launcher, self.spec, self.log, self.handlers(), self.stdio)
        is_ready = await attempt.wait_until_ready(launcher.assignment["start_timeout"])
        since = time.monotonic()
        if is_ready:
            self._has_been_ready = True
            self.failed_starts = 0
            self.on_ready(attempt.ready.result())
            self._enter("running")
            if self.gpu_use:  # No sooner, so that it does not slow the start down.
                self._supervisor.xid_monitor.start()
            await first(attempt.ended, self.while_running(attempt))
        await first(attempt.ended)
        seconds = time.monotonic() - since
        if self.gpu_use and attempt.ended.result() and not attempt.killed_for:
            await self._supervisor.xid_monitor.wait_for_late_events()
        return attempt, seconds

    async def _wait_for_repair(self) -> None:
        """A GPU may have failed under the last attempt, and would spoil the next one's work."""
        while fault := fault_of(self.spec["uuid"], await self._supervisor.driver.read()):
            reason = f"waits for the repair of its GPU ({fault})"
            if reason != self.reason:
                self.log.event(f"{self.spec['name']} {reason}", alarm=True)
                self.show("restarting", reason)
            await asyncio.sleep(_REPAIR_INTERVAL)

    def _enter(self, state: ProcessState, reason: str | None = None, alarm: bool = False) -> None:
        if state == "restarting":
            self._last_end = reason
        because = f" {reason} and" if reason else ""
        verb = "is" if state in ("running", "restarting") else "has"
        if self.spec["ready"] == "reported" or state != "running":  # Or its start has said that.
            self.log.event(f"{self.spec['name']}{because} {verb} {state}", alarm=alarm)
        self.show(state, reason)


class _GpuUser(NamedTuple):
    process: SupervisedProcess
    attempt: Attempt
    use: GpuUse


class Supervisor:
    """All of one agent's supervised processes. Each adds itself as it is made."""

    def __init__(self, launcher: Launcher, changed: Signal) -> None:
        self.launcher = launcher
        self.changed = changed
        self.processes: list[SupervisedProcess] = []
        self.is_closed = False
        self.driver = DriverReader()
        self.xid_monitor = XidMonitor(launcher, self._has_gpu_users, self.note_xid)
        self._xids = XidHistory()
        self._restarting = asyncio.Lock()

    def add(self, process: SupervisedProcess) -> None:
        self.processes.append(process)
        self._note_longest_grace()

    def remove(self, process: SupervisedProcess) -> None:
        self.processes.remove(process)
        self._note_longest_grace()

    def _note_longest_grace(self) -> None:
        graces = (each.spec["grace"] for each in self.processes)
        self.launcher.run_directory.note_grace(max(graces, default=0))

    def managed(self, names: Iterable[str] | None = None) -> list[SupervisedProcess]:
        """The services and workers, or those with these names."""
        lasting = (each for each in self.processes if each.spec["role"] != "transient")
        found = {each.spec["name"]: each for each in lasting}
        if names is None:
            return list(found.values())
        return [found[name] for name in names]

    def gpu_claims(self) -> list[GpuClaim]:
        return [
            GpuClaim(
                **use,
                cluster=self.launcher.run.name,
                pid=attempt.pid,
                tag=attempt.tag,
                command=process.spec["command"],
            )
            for process, attempt, use in self._gpu_users()
            if attempt.pid and not attempt.ended.done()
        ]

    def note_xid(self, xid: Xid) -> None:
        """It concerns those who have that GPU and, unless it is reserved, those who may use any."""
        if self._xids.add(xid):
            self.launcher.log.event(str(xid), alarm=True)
        users = self._gpu_users()
        concerned = [each for each in users if set(xid.uuids).intersection(each.use["uuids"])]
        if not any(each.use["is_reserved"] for each in concerned):
            concerned += [each for each in users if not each.use["uuids"]]
        for process, attempt, _ in concerned:
            if attempt.xids.add(xid):
                process.log.event(str(xid), alarm=True)

    async def restart(
        self, processes: Iterable[SupervisedProcess], reason: str = ON_REQUEST
    ) -> None:
        async with self._restarting:
            await asyncio.gather(*(each.restart(reason) for each in processes))

    async def close(self, role: Role, grace: float) -> None:
        """End the services or the workers, for good."""
        self.is_closed = True
        self.xid_monitor.close()
        chosen = [each for each in self.managed() if each.spec["role"] == role]
        await asyncio.gather(*(each.close(grace) for each in chosen))

    def _gpu_users(self) -> list[_GpuUser]:
        return [
            _GpuUser(each, each.attempt, each.gpu_use)
            for each in self.processes
            if each.gpu_use and each.attempt and each.is_active
        ]

    def _has_gpu_users(self) -> bool:
        return not self.is_closed and bool(self._gpu_users())

"""One attempt of a job on one host: its preparation, its processes, and what it holds."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from ...base.rpc import RemoteError, describe_os_error
from ...base.waiting import Signal, background, first
from ..messages import (
    CANNOT_RUN,
    AttemptLaunch,
    AttemptReport,
    ProcessExit,
    ProcessReport,
    Refusal,
    unrun_exit,
)
from ..spec import JobSpec
from .process import JobSupervisedProcess
from .queue import ProcessPlace


class RefusalError(Exception):
    """A step cannot be taken on this host now. The job goes back to the queue, at no cost."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal["what"])
        self.refusal = refusal


class LocalAttempt:
    """It follows the dispatcher's latest `AttemptLaunch`, and never goes back a phase.

    `steps` fill in `workdir`, `env`, `offer` and `notes`, and leave what they hold on its stacks.
    """

    def __init__(self, launch: AttemptLaunch, host: str, workdir: str) -> None:
        self.launch = launch
        self.spec = JobSpec.from_json(launch["spec"])
        self.host = host
        self.places = [ProcessPlace(label, tuple(slots)) for label, slots in launch["places"]]
        self.ranks = [rank for rank, place in enumerate(self.places) if place.host == host]
        self.slots = [slot for rank in self.ranks for slot in self.places[rank].slots]
        self.workdir = workdir
        self.env: dict[str, str] = {}
        self.offer: dict[str, Any] = {}
        """On the first host, what the others need to know of it, as JSON."""
        self.notes: list[str] = []
        """For the user, who sees them with the job."""
        self.checks: list[Callable[[], Awaitable[str | None]]] = []
        """Each may say what the last process here has done wrong, even if it has exited with 0."""
        self.until_exit = AsyncExitStack()
        """Closed once no process of the attempt is left on this host."""
        self.until_close = AsyncExitStack()
        """Closed once the attempt is over on all hosts."""
        self.running: dict[int, JobSupervisedProcess] = {}
        self.has_exited = False
        self.is_closed = False
        self._is_ready = False
        self._has_written = False
        self._refusal: Refusal | None = None
        self._reports: dict[int, ProcessReport] = {}
        self._is_stopped = False
        self._was_orphaned = False
        self._ends_in_silence = launch["ends_in_silence"]
        self._ordered_grace: float | None = None
        self._changed = Signal()

    @property
    def is_first(self) -> bool:
        return self.places[0].host == self.host

    async def first_offer(self) -> dict[str, Any]:
        """The first host's `offer`. Another host waits here until that one has prepared."""
        if self.is_first:
            return self.offer
        await self._changed.wait_for(lambda: self.launch["offer"] is not None)
        return self.launch["offer"] or {}

    def report(self) -> AttemptReport:
        return AttemptReport(
            ticket=self.launch["ticket"],
            job=self.launch["job"],
            is_ready=self._is_ready,
            refusal=self._refusal,
            offer=self.offer,
            has_written=self._has_written,
            notes=list(self.notes),
            was_orphaned=self._was_orphaned,
            processes=list(self._reports.values()),
        )

    def note_written(self) -> None:
        self._has_written = True
        if self._is_ready:  # Or else that report is yet to come.
            self._send_report(self)

    def follow(self, launch: AttemptLaunch) -> None:
        self._ends_in_silence &= launch["ends_in_silence"]
        if launch["phase"] == "stop":
            if launch["grace"] != self._ordered_grace:
                self._ordered_grace = launch["grace"]
                background(self.terminate(launch["grace"]))
        elif self.launch["phase"] == "prepare" and launch["offer"] is not None:
            self.launch = launch
            self._changed.fire()

    async def terminate(self, grace: float | None) -> None:
        """End its processes, and start none. None is the job's own grace."""
        self._is_stopped = True
        self._changed.fire()
        await asyncio.gather(*(each.terminate(grace) for each in self.running.values()))

    def orphan(self) -> None:
        """The master has been silent for too long, and may soon start the job elsewhere."""
        if self._ends_in_silence or self.launch["phase"] == "prepare":
            self._was_orphaned = True
            background(self.terminate(None))

    def close(self) -> None:
        """The dispatcher has no more use for it, or for any process of it that still runs."""
        self.is_closed = self._is_stopped = True
        background(self.terminate(0))

    async def wait_for_start(self) -> None:
        await self._changed.wait_for(lambda: len(self._reports) == len(self.ranks))

    async def wait_for_exit(self) -> None:
        await self._changed.wait_for(lambda: self.has_exited)

    async def wait_for_close(self, timeout: float) -> bool:
        return await self._changed.wait_for(lambda: self.is_closed, timeout)

    async def run(
        self,
        steps: Sequence[Callable[[LocalAttempt], Awaitable[None]]],
        start_processes: Callable[[LocalAttempt], None],
        send_report: Callable[[LocalAttempt], None],
    ) -> None:
        """Its whole life. `start_processes` puts them into `running`."""
        self._send_report = send_report
        async with self.until_close:
            async with self.until_exit:
                preparing = background(self._prepare(steps))
                await first(preparing, self._changed.wait_for(lambda: self._is_stopped))
                preparing.cancel()
                await first(preparing)
                if self._is_ready:
                    send_report(self)
                    await self._changed.wait_for(
                        lambda: self.launch["phase"] == "run" or self._is_stopped
                    )
                if self._is_ready and not self._is_stopped:
                    await self._run_processes(start_processes, send_report)
                else:
                    self._note_unstarted("was never started", was_stopped=True)
            self.has_exited = True
            send_report(self)  # No sooner for the last exit: by then its GPUs must be free.
            self._changed.fire()
            await self._changed.wait_for(lambda: self.is_closed)

    async def _prepare(self, steps: Sequence[Callable[[LocalAttempt], Awaitable[None]]]) -> None:
        try:
            for step in steps:
                await step(self)
        except RefusalError as error:
            self._refusal = error.refusal
        except OSError as error:
            if self.spec.is_plain_exec:
                self.workdir = "/proc"  # Where not even root's `rm -r *` removes anything.
                why = describe_os_error(error)
                self.notes.append(f"on {self.host} it runs in /proc, since {why}")
                self._is_ready = True
            else:
                self._refusal = Refusal(blames="host", what=describe_os_error(error), obstacles=[])
        except RemoteError as error:
            what = "; ".join(filter(None, [error.what, error.fix]))
            self._refusal = Refusal(blames="job", what=what, obstacles=[])
        else:
            self._is_ready = True

    async def _run_processes(
        self,
        start_processes: Callable[[LocalAttempt], None],
        send_report: Callable[[LocalAttempt], None],
    ) -> None:
        async def watch(rank: int, process: JobSupervisedProcess) -> None:
            await process.wait_until_started()
            self._reports[rank] = ProcessReport(rank=rank, pid=process.pid, exit=None)
            if len(self._reports) == len(self.ranks):
                send_report(self)
                self._changed.fire()
            ended = await process.wait_until_ended()
            alive.remove(rank)
            if not alive:
                ended = await self._check(ended)
            self._reports[rank] = ProcessReport(rank=rank, pid=process.pid, exit=ended)
            del self.running[rank]
            if self.running:
                send_report(self)

        try:
            start_processes(self)
        except OSError as error:
            self._note_unstarted(f"could not be started: {error}", was_stopped=False)
        alive = set(self.running)
        await asyncio.gather(*(watch(rank, each) for rank, each in self.running.items()))

    async def _check(self, ended: ProcessExit) -> ProcessExit:
        for check in self.checks:
            fault = await check()
            if fault and ended["exit_code"] == 0:
                return {**ended, "exit_code": 1, "what": fault}
            if fault and f"on {self.host}, it {fault}" not in self.notes:
                self.notes.append(f"on {self.host}, it {fault}")
        return ended

    def _note_unstarted(self, what: str, was_stopped: bool) -> None:
        for rank in set(self.ranks) - self.running.keys():
            ended = unrun_exit(CANNOT_RUN, what, was_stopped)
            self._reports[rank] = ProcessReport(rank=rank, pid=None, exit=ended)

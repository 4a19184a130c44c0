"""Runs the jobs' attempts on this host, and reports on them to the dispatcher."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from typing import TYPE_CHECKING

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import RemoteError
from ...base.waiting import all_done, background, first
from ...cluster.host.agent.supervisor import Supervisor
from ..calls import DispatcherCalls
from ..messages import AttemptLaunch, CommandExit, CommandOutput, JobsAssignment, SlotObstacle
from .local_attempt import LocalAttempt
from .process import JobSupervisedProcess
from .ranks import Rendezvous, process_launches
from .results import SavedResults
from .steps import Steps

if TYPE_CHECKING:
    from ...stacks.messages import NcclAnswer, RankStacks

_JOB_ATTACH_TIMEOUT = 60.0
"""How long a job in the foreground waits for the command that submitted it."""
_RESULT_OFFERED_TIMEOUT = 86400.0
"""How long an agent without a master stays after its last job, to tell a new one the result."""
_RESULT_SAVED_TIMEOUT = 0.5
"""If the master has not taken a job's result by then, its host writes that to its own disk."""
_ProcessKey = tuple[int, int, int]
"""Job, attempt and rank."""
_PORT_VARIABLES = ("NCCL_RAS_ADDR", "MASTER_PORT", "JAX_COORDINATOR_ADDRESS")
_CLOSED_REMEMBERED = 1000


class JobRunner:
    """Answers `RunnerCalls` and `CommandCalls`.

    It keeps each attempt until the dispatcher closes it, so an outage loses no report.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        host: JobsAssignment,
        steps: Steps,
        results: SavedResults,
        dispatcher: Callable[[], DispatcherCalls | None],
    ) -> None:
        self._supervisor = supervisor
        self._host = host
        self._steps = steps
        self._results = results
        self._agent_id = os.urandom(8).hex()
        self._silence: asyncio.TimerHandle | None = None
        self._last_exit = 0.0
        self._dispatcher = dispatcher
        self._attempts: dict[str, LocalAttempt] = {}
        self._lives: dict[LocalAttempt, asyncio.Task[None]] = {}
        self._closed_tickets: deque[str] = deque(maxlen=_CLOSED_REMEMBERED)
        """So that a late message from an old connection starts nothing again."""
        self._unattached: dict[_ProcessKey, JobSupervisedProcess] = {}
        self._sending: set[asyncio.Task[None]] = set()

    @property
    def has_lasting_work(self) -> bool:
        """Whether a job runs here that is to go on without a master, or has just ended."""
        lasting = [each for each in self._attempts.values() if each.launch["outlives_master"]]
        if any(not each.has_exited for each in lasting if each.launch["phase"] != "prepare"):
            return True
        has_results = any(each.launch["phase"] != "prepare" for each in lasting)
        return has_results and time.monotonic() - self._last_exit < _RESULT_OFFERED_TIMEOUT

    def running_jobs(self) -> list[int]:
        return sorted({job for job, _, _ in self._running()})

    async def register(self) -> bool:
        """Tell the dispatcher of this host. False if that has removed it from the cluster."""
        dispatcher = self._dispatcher()
        if dispatcher:
            with ignoring(OSError):  # The next connection registers again.
                reports = self._results.reports | {k: v.report() for k, v in self._attempts.items()}
                if not await dispatcher.register(self._host, self._agent_id, [*reports.values()]):
                    return False
                if self._silence and self._dispatcher():
                    self._silence.cancel()
                    self._silence = None
        return True

    def lose_dispatcher(self, silence_timeout: float) -> None:
        """Keep the promise of `ends_in_silence`, unless a registration succeeds in time."""

        def orphan_all() -> None:
            for attempt in self._attempts.values():
                attempt.orphan()

        if not self._silence:
            self._silence = asyncio.get_running_loop().call_later(silence_timeout, orphan_all)

    def announce_stop(self) -> None:
        """So that no job is sent to the GPUs that the stop is about to free."""
        dispatcher = self._dispatcher()
        if dispatcher:
            dispatcher.report_stopping()

    async def close(self, grace: float | None) -> None:
        """End all processes, and report that. With None, each job has its own grace."""
        attempts = list(self._lives)
        await asyncio.gather(*(each.terminate(grace) for each in attempts))
        for process in self._running().values():
            if process.streams:  # Its reader may have paused, or never come.
                asyncio.get_running_loop().call_later(timeouts.LAST_MESSAGE, process.streams.detach)
        await all_done([each.wait_for_exit() for each in attempts], 2 * timeouts.LAST_MESSAGE)
        await all_done(self._sending, timeouts.LAST_MESSAGE)

    async def clean_up(self) -> None:
        """Release all that the attempts still hold, and leave their results for the master."""
        while self._attempts:
            _, attempt = self._attempts.popitem()
            await self._results.save(attempt.report())
            attempt.close()
        await all_done(self._lives.values(), timeouts.DISK_SLOW)

    # For the dispatcher

    async def sync_attempt(self, launch: AttemptLaunch) -> None:
        ticket = launch["ticket"]
        if ticket in self._closed_tickets:
            return
        if ticket not in self._attempts:
            attempt = LocalAttempt(launch, self._host["host"], self._host["workdir"])
            if launch["phase"] != "prepare":
                return  # It was for the agent before this one, and may have run already.
            self._attempts[ticket] = attempt
            self._lives[attempt] = background(self._run(attempt))
        attempt = self._attempts[ticket]
        attempt.follow(launch)
        if attempt.has_exited:
            self._send_report(attempt)  # This host may have ended it before its start was decided.

    async def close_attempt(self, ticket: str) -> None:
        self._closed_tickets.append(ticket)
        if ticket in self._attempts:
            self._attempts.pop(ticket).close()
        await self._results.discard(ticket)

    async def save_stacks(self, job: int, reason: str) -> None:
        from ...stacks.host.jobs import save_stacks  # Most agents can do without the memory.

        await save_stacks(self._started([job]), reason)

    async def gpu_obstacles(self) -> list[SlotObstacle]:
        return await self._steps.gpu_obstacles()

    # For a controller

    async def attach(
        self, job: int, attempt: int, rank: int
    ) -> AsyncGenerator[CommandOutput | CommandExit | None, None]:
        key = job, attempt, rank
        for each in list(self._attempts.values()):
            if (each.launch["job"], each.launch["attempt"]) == (job, attempt):
                await first(each.wait_for_start(), timeout=timeouts.CALL)
        process = self._unattached.pop(key, None)
        if not (process and process.streams):
            raise RemoteError(f"job {job} did not start there", f"gpulaunch jobs {job}")
        try:
            if not process.pid:
                raise RemoteError(f"{process.spec['name']} {process.reason}")
            yield None
            async with aclosing(process.streams.output()) as output:
                async for item in output:
                    yield item
            await first(process.task)
            leaves_daemons = bool(process.attempt and process.attempt.descendants())
            yield CommandExit(stream=None, status=process.exit_code, leaves_daemons=leaves_daemons)
        finally:
            process.hang_up()

    async def feed_job(self, job: int, attempt: int, rank: int, data: bytes) -> None:
        process = self._running().get((job, attempt, rank))
        if process and process.streams:
            await process.streams.feed(data)

    async def signal_job(self, job: int, attempt: int, rank: int, number: int) -> None:
        process = self._running().get((job, attempt, rank))
        if process:
            process.send_signal(number)

    async def resize_job(self, job: int, attempt: int, rank: int, rows: int, columns: int) -> None:
        process = self._running().get((job, attempt, rank))
        if process and process.streams:
            process.streams.resize(rows, columns)

    async def job_stacks(self, jobs: list[int]) -> list[RankStacks]:
        from ...stacks.host.jobs import rank_stacks

        return await rank_stacks(self._started(jobs))

    async def nccl_status(self, job: int) -> NcclAnswer | None:
        from ...stacks.host.jobs import nccl_status

        return await nccl_status(self._started([job]))

    # Attempts

    async def _run(self, attempt: LocalAttempt) -> None:
        steps = [self._await_earlier_attempts, *self._steps.in_order()]
        background(self._save_result(attempt))
        await attempt.run(steps, self._start_processes, self._send_report)
        del self._lives[attempt]

    async def _save_result(self, attempt: LocalAttempt) -> None:
        """Unless the master takes it at once, as is usual."""
        await attempt.wait_for_exit()
        self._last_exit = time.monotonic()
        if not await attempt.wait_for_close(_RESULT_SAVED_TIMEOUT):
            await self._results.save(attempt.report())

    async def _await_earlier_attempts(self, attempt: LocalAttempt) -> None:
        """Those that were closed may still be ending, on its GPUs or in its directory."""
        for other, life in list(self._lives.items()):
            if other.is_closed and other.launch["job"] == attempt.launch["job"]:
                await first(life)
            elif other.is_closed and set(other.slots) & set(attempt.slots):
                await other.wait_for_exit()

    def _start_processes(self, attempt: LocalAttempt) -> None:
        launch = attempt.launch
        offer = launch["offer"] or {}
        rendezvous = Rendezvous(*offer["rendezvous"]) if "rendezvous" in offer else None
        key = launch["job"], launch["attempt"]
        by_host = process_launches(*key, attempt.spec, attempt.places, rendezvous)
        defaults = self._nccl_defaults(rendezvous)
        for each in by_host.get(attempt.host, []):
            each["defaults"] |= defaults
            each["env"] |= attempt.env
            process = JobSupervisedProcess(
                self._supervisor, self._host, launch, each, attempt.workdir
            )
            attempt.running[each["rank"]] = process
            if process.streams:
                self._await_reader((*key, each["rank"]), process)

    def _await_reader(self, key: _ProcessKey, process: JobSupervisedProcess) -> None:
        def give_up() -> None:
            if self._unattached.pop(key, None):
                process.hang_up()

        self._unattached[key] = process
        asyncio.get_running_loop().call_later(_JOB_ATTACH_TIMEOUT, give_up)

    def _send_report(self, attempt: LocalAttempt) -> None:
        async def send() -> None:
            dispatcher = self._dispatcher()
            if dispatcher and not attempt.is_closed:
                with ignoring(OSError):  # It goes with the next registration.
                    await dispatcher.report_attempt(attempt.report())

        task = background(send())
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    def _running(self) -> dict[_ProcessKey, JobSupervisedProcess]:
        return {
            (attempt.launch["job"], attempt.launch["attempt"], rank): process
            for attempt in self._lives
            for rank, process in attempt.running.items()
        }

    def _started(self, jobs: list[int]) -> dict[tuple[int, int], JobSupervisedProcess]:
        found = self._running().items()
        return {(job, rank): each for (job, _, rank), each in found if job in jobs and each.pid}

    def _nccl_defaults(self, rendezvous: Rendezvous | None) -> dict[str, str]:
        """A port of the job's own for NCCL's status service. By default all jobs share one."""
        promised = [each.spec["env"] for each in self._running().values()]
        taken = {env.get(key, "").rpartition(":")[2] for env in promised for key in _PORT_VARIABLES}
        taken |= {str(each) for each in rendezvous or ()}
        with ignoring(OSError), ExitStack() as held:
            while True:
                port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                if str(port) not in taken:
                    return {"NCCL_RAS_ADDR": f"127.0.0.1:{port}"}
        return {}

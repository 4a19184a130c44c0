"""Jobs inside an agent: a runner on every host, and in the coordinator also the dispatcher."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import Handlers, RemoteError
from ...base.waiting import background
from ...cluster.host.agent.coordinator import Member, Uplink
from ...cluster.host.agent.workload import AgentServices, HostWorkload
from ...cluster.messages import AgentStatus
from ...files.calls import CODE, CODE_SOURCE, JOB_FILES
from ...mounts.host.workload import Mounts
from ..calls import COMMANDS, DISPATCHER, JOBS, RUNNER, DispatcherCalls
from ..messages import JobsAssignment
from ..spec import JobSpec
from .directory import JobDirectories
from .results import SavedResults
from .runner import JobRunner
from .steps import Steps

if TYPE_CHECKING:
    from ...files.host.code import SyncedCode
    from .service import QueueService, RunnerSession

_MOST_NAMED = 100


def create(agent: AgentServices, assignment: JobsAssignment) -> HostWorkload:
    return JobsHostWorkload(agent, assignment)


class JobsHostWorkload(HostWorkload):
    """Connects the runner and the dispatcher to the agent, and to each other."""

    def __init__(self, agent: AgentServices, assignment: JobsAssignment) -> None:
        self._link = agent.link
        self.code: SyncedCode | None = None
        self._has_results = False
        if synced := agent.supervisor.launcher.assignment.get("code"):
            from ...files.host import code

            self.code = code.SyncedCode(agent.link, assignment["host"], synced)
        self._agent = agent
        self._assignment = assignment
        self._silence_timeout = agent.supervisor.launcher.assignment["silence_timeout"]
        self._logs = Path(agent.supervisor.launcher.assignment["log_directory"])
        self._results = SavedResults(self._logs)
        mounts = cast(Mounts, agent.workloads["mounts"])
        mounts.host_of_job = self._directory_host
        if self.code:
            self.code.links = mounts.shared.links
        self._shared = mounts.shared
        steps = Steps(agent.supervisor, assignment, JobDirectories(self.code, mounts))
        self._runner = JobRunner(
            agent.supervisor, assignment, steps, self._results, self._dispatcher_client
        )
        self.queue: QueueService | None = None
        """Only the coordinator has it."""
        self._own_session: RunnerSession | None = None
        self._is_committed = False

    async def restore(self) -> None:
        await self._results.load()
        if isinstance(self._link, Uplink):
            return
        from .dispatcher import Dispatcher  # The other agents can do without the memory.
        from .history import History
        from .service import QueueService, RunnerSession

        label = self._assignment["host"]
        history = await History.open(self._logs, True, self._assignment["earlier_starts"])
        self.queue = QueueService(self._agent, Dispatcher(history, self.code), self.code)
        self.queue.open(label, self._silence_timeout)
        self._own_session = RunnerSession(self.queue, label, self._runner)

    def unfinished_spec(self, job: int) -> JobSpec | None:
        """In the coordinator: what that job was asked to be, unless it has ended."""
        assert self.queue
        found = self.queue.state.unfinished.get(job)
        return found.spec if found else None

    def controller_handlers(self) -> Handlers:
        of_dispatcher = JOBS.handlers(self.queue) if self.queue else {}
        return {**COMMANDS.handlers(self._runner), **of_dispatcher, **self._code_handlers()}

    def coordinator_handlers(self) -> Handlers:
        of_files = JOB_FILES.handlers(self.code.written) if self.code else {}
        return {**RUNNER.handlers(self._runner), **of_files}

    async def prepare(self) -> None:
        if self.code:
            await self.code.open()
            self._shared.on_change = self.code.update_workdir

    async def on_commit(self) -> None:
        self._is_committed = True
        if self.queue:
            self.queue.on_commit()
        await self._register()

    def on_coordinator_lost(self) -> None:
        self._runner.lose_dispatcher(self._silence_timeout)

    def on_coordinator_regained(self) -> None:
        if self._is_committed:
            background(self._register())

    def on_member_joined(self, member: Member) -> None:
        from .service import RunnerSession

        assert self.queue
        session = RunnerSession(self.queue, member.host, RUNNER.client(member.peer))
        member.peer.handlers |= DISPATCHER.handlers(session)
        if self.code and self.code.source:
            member.peer.handlers |= CODE_SOURCE.handlers(self.code.source)
        member.left.add_done_callback(lambda _: session.end())

    def has_lasting_work(self) -> bool:
        if self.queue:
            return bool(self.queue.state.unfinished) and not self.queue.state.is_leased
        return self._runner.has_lasting_work

    def describe(self, status: AgentStatus) -> None:
        if self.queue:
            status["parts"]["jobs"] = self.queue.summary()
        elif not self._link.is_connected:
            status["parts"]["orphaned_jobs"] = self._runner.running_jobs()
        if self.code:
            status["parts"]["unsynced"] = self.code.kept[:_MOST_NAMED]
            if self._has_results:
                status["parts"]["results"] = self.code.cluster_directory

    async def idle_seconds(self) -> float:
        assert self.queue
        if self.queue.state.unfinished:
            return 0
        return time.monotonic() - self.queue.dispatcher.idle_since

    async def wait_for_work(self) -> None:
        queue = self.queue
        if queue:
            await queue.dispatcher.changed.wait_for(lambda: not queue.state.unfinished)

    def on_stopping(self, reason: str) -> None:
        if self.queue:
            self.queue.on_stopping(reason)
        self._runner.announce_stop()

    async def close(self, grace: float | None) -> None:
        await self._runner.close(grace)

    async def on_stopped(self) -> None:
        if self.queue:
            await self.queue.close()

    async def clean_up(self) -> None:
        await self._runner.clean_up()
        if self.code:
            with ignoring(OSError, asyncio.TimeoutError):
                self._has_results = True
                self._has_results = await asyncio.wait_for(self.code.close(), timeouts.DISK_SLOW)

    def _directory_host(self, number: int) -> str:
        assert self.queue
        job = self.queue.state.placed.get(number)
        host = job.attempt.directory_host if job and job.attempt else None
        if not host:
            raise RemoteError(f"job {number} has ended, or has a directory on each of its hosts")
        return host

    def _code_handlers(self) -> Handlers:
        return CODE.handlers(self.code) if self.code else {}

    async def _register(self) -> None:
        if not await self._runner.register():
            self._agent.begin_stop("it was removed while it was cut off")

    def _dispatcher_client(self) -> DispatcherCalls | None:
        """None while the coordinator is out of reach."""
        if not isinstance(self._link, Uplink):
            return self._own_session
        if self._link.peer and self._link.is_connected:
            return DISPATCHER.client(self._link.peer)
        return None

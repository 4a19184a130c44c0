"""Dask inside an agent: a Nanny's job for all of the host's workers, without importing Dask."""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import Handlers, Peer, RemoteError
from ...base.waiting import background, first, settle
from ...cluster.host.agent.attempt import Attempt
from ...cluster.host.agent.coordinator import Coordinator, Member
from ...cluster.host.agent.supervisor import Exit, SupervisedProcess
from ...cluster.host.agent.workload import AgentServices, HostWorkload
from ...cluster.messages import ON_REQUEST, AgentStatus, ProcessStatus
from ...stacks.messages import GIL_HELD_TIMEOUT
from ..calls import (
    ADMISSION,
    CLIENT,
    DASK,
    DASK_EVENTS,
    SCHEDULER,
    SCHEDULER_PARENT,
    WORKER_PARENT,
    WORKERS_CODE,
    SchedulerCalls,
)
from ..messages import (
    DaskAssignment,
    DaskProcessSpec,
    Departure,
    Endpoints,
    SchedulerReady,
    WorkerExit,
    WorkerReady,
    dask_report,
)
from . import compat

if TYPE_CHECKING:
    from ...stacks.messages import RunningTask, WorkerStacks
    from .workers_code import WorkersCode

_DEPARTURE_REASON_TIMEOUT = 5.0
"""How long an agent waits for the scheduler to say why a worker left."""
_WORKLOAD_ANSWER_TIMEOUT = timeouts.AGENT_ANSWER - 1
"""How long an agent waits for the scheduler's part of a status."""
_MEMORY_INTERVAL = 0.2
_ASKING_PAUSE = 0.2
_HUNG = (
    "gave no heartbeat for distributed.scheduler.worker-ttl, as when a task hangs or holds the "
    "GIL, so the scheduler dropped it"
)


def create(agent: AgentServices, assignment: DaskAssignment) -> HostWorkload:
    return DaskHostWorkload(agent, assignment)


class DaskHostWorkload(HostWorkload):
    """Answers `DaskCalls`, `DaskEventCalls` and `ClientCalls`."""

    def __init__(self, agent: AgentServices, assignment: DaskAssignment) -> None:
        self.agent = agent
        self.scheduler_address: str | None = None
        self.has_scheduler = asyncio.Event()
        """Set while the scheduler is known to be up and within reach."""
        self.outages = 0
        self._scheduler_ends = 0
        self._assignment = assignment
        self._scheduler: SchedulerProcess | None = None
        self._workers: dict[str, WorkerProcess] = {}
        self.code: WorkersCode | None = None
        if "code" in agent.supervisor.launcher.assignment:
            from . import workers_code  # Most agents can do without the memory.

            self.code = workers_code.WorkersCode(agent, self._workers.values())

    def start(self) -> None:
        if self.code:
            self.code.is_prepared.set()
        if spec := self._assignment["scheduler"]:
            self._scheduler = SchedulerProcess(self, spec)
        self._workers |= {s["name"]: WorkerProcess(self, s) for s in self._assignment["workers"]}
        if self._workers:
            background(self._watch_memory())

    def process_names(self) -> list[str]:
        return [spec["name"] for spec in self._assignment["workers"]]

    def controller_handlers(self) -> Handlers:
        return {**DASK.handlers(self), **CLIENT.handlers(self)}

    def coordinator_handlers(self) -> Handlers:
        of_code = WORKERS_CODE.handlers(self.code) if self.code else {}
        return {**DASK_EVENTS.handlers(self), **of_code}

    def on_member_joined(self, member: Member) -> None:
        if self._scheduler:
            member.peer.handlers |= CLIENT.handlers(self)
            self._scheduler.inform(member)

    def on_coordinator_lost(self) -> None:
        self.outages += 1
        self.has_scheduler.clear()

    def on_run_dir_moved(self, old: str, new: str) -> None:
        with suppress(RemoteError):
            self._scheduler_client().update_run_dir(old, new)

    async def on_code_changed(self) -> None:
        if self._scheduler and self._scheduler.state == "running":
            await self._scheduler_client().forget_user_code()

    def describe(self, status: AgentStatus) -> None:
        if self._scheduler:
            dask_report(status)["scheduler"] = self._scheduler.status()
            dask_report(status)["endpoints"] = self._scheduler.endpoints

    async def describe_activity(self, status: AgentStatus) -> None:
        oldest = dask_report(status)["oldest_tasks"] = {}
        for name, worker in self._workers.items():
            if tasks := worker.running_tasks():
                oldest[name] = tasks[0]["key"], tasks[0]["seconds"]
        with suppress(RemoteError, ConnectionError, asyncio.TimeoutError):
            asking = self._scheduler_client().activity()
            activity = await asyncio.wait_for(asking, _WORKLOAD_ANSWER_TIMEOUT)
            dask_report(status)["activity"] = activity

    async def idle_seconds(self) -> float:
        with suppress(RemoteError, ConnectionError):
            return await self._scheduler_client().idle_seconds()
        return math.inf  # Its tasks went with it.

    async def clean_up(self) -> None:
        if self.code:
            await asyncio.to_thread(self.code.remove_links)

    async def drain_tasks(self) -> None:
        await self._scheduler_client().drain()

    async def retire_workers(self, names: list[str]) -> None:
        await self._scheduler_client().retire(names)

    async def prepare_restart(self, snapshot: str | None) -> list[int]:
        if self._scheduler and self._scheduler.state == "running":
            return await self._scheduler_client().change_code(snapshot)
        if self.code and snapshot:
            await self.code.change_workers_code(snapshot, restart=False)
        return []

    async def finish_restart(self) -> None:
        if self.code:
            self.code.mark_as_running()

    async def worker_stacks(self, names: list[str]) -> list[WorkerStacks]:
        from ...stacks.host.ask import ask_families, families

        chosen = [each for name, each in self._workers.items() if name in names and each.pid]
        attempts = [each.attempt for each in chosen if each.attempt]
        found = await families(attempts)
        pids = [  # A Nanny and a sanitizer are older than their worker, and of no interest.
            family[family.index(attempt.pid) :] if attempt.pid in family else []
            for attempt, family in zip(attempts, found, strict=True)
        ]
        stacks = await ask_families(pids, GIL_HELD_TIMEOUT)
        return [
            {"name": worker.spec["name"], "processes": each, "tasks": worker.running_tasks()}
            for worker, each in zip(chosen, stacks, strict=True)
            if each
        ]

    async def ask_client(self, client: str, question: str, path: str) -> Any:
        """It waits out an outage. One that lasts ends the worker that asks."""
        link = self.agent.link
        while True:
            await self.has_scheduler.wait()
            peer = self._scheduler_peer() if isinstance(link, Coordinator) else link.peer
            assert peer
            with ignoring(ConnectionError):
                return await CLIENT.client(peer).ask_client(client, question, path)
            await asyncio.sleep(_ASKING_PAUSE)

    def scheduler_started(self, address: str, snapshot: str | None) -> None:
        if self.code and snapshot:
            self.code.catch_up(snapshot)
        self.scheduler_address = address
        self.has_scheduler.set()

    def scheduler_ended(self, count: int) -> None:
        if count != self._scheduler_ends:  # A resumed master counts from 0 again.
            self._scheduler_ends = count
            self.on_coordinator_lost()
            for worker in self._workers.values():
                worker.lose_scheduler()

    def worker_removed(self, name: str, pid: int, why: Departure) -> None:
        if worker := self._workers.get(name):
            worker.removed(pid, why)

    def _scheduler_client(self) -> SchedulerCalls:
        return SCHEDULER.client(self._scheduler_peer())

    def _scheduler_peer(self) -> Peer:
        attempt = self._scheduler.attempt if self._scheduler else None
        if not (attempt and attempt.peer and attempt.is_ready and not attempt.ended.done()):
            raise RemoteError("the scheduler is not running")
        return attempt.peer

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_INTERVAL)
            for worker in self._workers.values():
                worker.check_memory()


class SchedulerProcess(SupervisedProcess):
    """The scheduler, whose news goes to every agent. It answers `SchedulerParentCalls`."""

    spec: DaskProcessSpec

    def __init__(self, workload: DaskHostWorkload, spec: DaskProcessSpec) -> None:
        super().__init__(workload.agent.supervisor, spec)
        self._ends = 0
        self._is_up = False
        self._was_shut_down = False
        assert isinstance(workload.agent.link, Coordinator)
        self.endpoints: Endpoints | None = None
        self._workload = workload
        self._agent = workload.agent
        self._members = workload.agent.link.members
        self._departures: dict[str, tuple[int, Departure]] = {}
        """By worker, for a host that is cut off just now."""

    def handlers(self) -> Handlers:
        code = self._workload.code
        return {**SCHEDULER_PARENT.handlers(self), **(ADMISSION.handlers(code) if code else {})}

    def on_ready(self, details: SchedulerReady) -> None:
        self.endpoints = details["endpoints"]
        self._agent.idle_timeout = details["idle_timeout"]
        # Clients and the record know these ports, so a later attempt must have the same.
        self.spec["flexible_ports"] = []
        self._is_up = True
        self.spec["keywords"] |= {
            "port": int(self.endpoints["scheduler"].rpartition(":")[2]),
            "dashboard_address": (
                self.endpoints["dashboard_host"],
                self.endpoints["dashboard_port"],
            ),
        }
        self._workload.scheduler_started(self.endpoints["scheduler"], None)
        for member in self._members:
            self.inform(member)

    async def while_running(self, attempt: Attempt) -> None:
        assert attempt.peer
        seconds = self._agent.supervisor.launcher.assignment["silence_timeout"]
        await attempt.peer.silence(seconds)
        attempt.kill(f"was frozen for {seconds:g} s")

    async def classify_exit(self, attempt: Attempt) -> Exit:
        """It comes back empty, so that no job dies of it. Its workers begin afresh too."""
        self._ends += 1
        self._is_up = False
        self._departures.clear()
        self._workload.scheduler_ended(self._ends)
        for member in self._members:
            self.inform(member)
        if self._was_shut_down:
            return Exit("stopped", "was shut down")
        return Exit("crashed", attempt.describe_end())

    def inform(self, member: Member) -> None:
        events = DASK_EVENTS.client(member.peer)
        events.scheduler_ended(self._ends)
        for name in self._departures.keys() & member.processes:
            events.worker_removed(name, *self._departures[name])
        if self.endpoints and self._is_up:
            code = self._workload.code
            events.scheduler_started(self.endpoints["scheduler"], code.snapshot if code else None)

    def worker_added(self, name: str) -> None:
        self._departures.pop(name, None)

    def worker_removed(self, name: str, pid: int, why: Departure) -> None:
        self._departures[name] = pid, why
        self._workload.worker_removed(name, pid, why)
        for member in self._members:
            if name in member.processes:
                DASK_EVENTS.client(member.peer).worker_removed(name, pid, why)

    async def report_shutdown(self) -> None:
        self._was_shut_down = True
        self._agent.stop_after_work("the scheduler was shut down")


class WorkerProcess(SupervisedProcess):
    """A worker. A clean exit looks the same whatever its cause, so the scheduler's word decides."""

    spec: DaskProcessSpec

    def __init__(self, workload: DaskHostWorkload, spec: DaskProcessSpec) -> None:
        super().__init__(workload.agent.supervisor, spec)
        self._workload = workload
        self._terminate_at: int | None = None

    @property
    def pid(self) -> int | None:
        return self.attempt.pid if self.attempt and not self.attempt.ended.done() else None

    def running_tasks(self) -> list[RunningTask]:
        from ...stacks.host.tasks import read_tasks, tasks_path

        path = tasks_path(str(self._supervisor.launcher.directory), self.spec["log"])
        return read_tasks(path, self.pid) if self.pid else []

    async def before_attempt(self) -> None:
        await self._workload.has_scheduler.wait()
        if self._workload.code:
            await self._workload.code.is_in_place.wait()
        self.spec["scheduler_address"] = self._workload.scheduler_address
        self._outages_before = self._workload.outages
        self._departure: asyncio.Future[Departure] = asyncio.Future()
        self._closed: WorkerExit | None = None

    def handlers(self) -> Handlers:
        return WORKER_PARENT.handlers(self)

    def on_ready(self, details: WorkerReady) -> None:
        self._terminate_at = details["terminate_at"]

    async def classify_exit(self, attempt: Attempt) -> Exit:
        closed = self._closed
        end = attempt.describe_end()
        if closed and closed["reason"] and attempt.ended.result() == 0 and not attempt.killed_for:
            end = f"closed itself ({closed['reason']})"
        if closed and not self._departure.done():
            self.show("restarting", end)
            await self._workload.has_scheduler.wait()
            await first(self._departure, timeout=_DEPARTURE_REASON_TIMEOUT)
        why = self._departure.result() if self._departure.done() else "gone"
        if why == "expired":
            why = "restart" if closed and closed["lifetime_restart"] else "retired"
        elif closed and closed["reason"] in compat.ASKED_TO_CLOSE:
            why = "retired"
        if why == "retired":
            return Exit("stopped", "was retired")
        if why == "restart":
            return Exit("requested", ON_REQUEST)
        if self._may_be_due_to_outage(attempt):
            return Exit("interrupted", f"{end} after losing the scheduler")
        return Exit("crashed", end)

    def status(self) -> ProcessStatus:
        return {
            **super().status(),
            "memory_limit": self.spec["keywords"].get("memory_limit") or None,
        }

    def removed(self, pid: int, why: Departure) -> None:
        """The scheduler has let the worker with this pid go, so that process must end."""
        if self.attempt and self.attempt.pid == pid:
            settle(self._departure, why)
            if why == "silent":
                self.attempt.kill(_HUNG)
            elif not self._supervisor.is_closed:
                background(self.attempt.expect_end(timeouts.PROCESS_CLOSE))

    def lose_scheduler(self) -> None:
        if self.attempt:
            settle(self._departure, "gone")
            self.attempt.kill("was ended")

    def check_memory(self) -> None:
        attempt = self.attempt
        limit = self._terminate_at
        if not (attempt and attempt.is_ready and limit):
            return
        used = attempt.memory() or 0
        if used > limit:
            sizes = f"{used / 2**20:,.0f} MiB of {limit / 2**20:,.0f} MiB"
            attempt.kill(f"went past memory.terminate ({sizes})")

    async def report_close(self, details: WorkerExit) -> None:
        self._closed = details

    def _may_be_due_to_outage(self, attempt: Attempt) -> bool:
        """Whether losing the scheduler may have caused this exit, which is then no crash."""
        if self._outages_before == self._workload.outages:
            return False
        has_crashed = attempt.is_ready and not (self._closed or attempt.killed_for)
        return not (has_crashed and self._workload.has_scheduler.is_set())

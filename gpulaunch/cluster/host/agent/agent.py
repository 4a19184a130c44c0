"""An agent's life: warm-up, assignment, commit, and at last the stop."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import traceback
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from ....base import timeouts
from ....base.debug import send_debug_lines
from ....base.rpc import Peer, RemoteError, describe_os_error
from ....base.run_id import RunId
from ....base.waiting import Signal, background, first, own_tasks, settle
from ...calls import CHANGES, LIFECYCLE
from ...facts import GpuClaim, WorkloadPython
from ...messages import AgentStatus, Assignment, ClusterConfig, ClusterState, StoredConfig, Warmup
from .. import rundir, saved, sweep
from ..logs.writer import Log, close_logs, open_logs
from .coordinator import Coordinator, CoordinatorLink, Member, Stop, Uplink
from .launcher import Launcher
from .lease import Lease
from .run_directory import RunDirectory
from .shared_record import SharedRecord
from .supervisor import SupervisedProcess, Supervisor
from .workload import HostWorkload, load_workload


class Agent:
    """Answers `LifecycleCalls`, and ties the supervisor, the workloads and the link together."""

    supervisor: Supervisor
    link: CoordinatorLink

    def __init__(self, run: RunId, directory: Path, code: dict[str, bytes]) -> None:
        self.changed = Signal()
        self.idle_timeout: float | None = None
        self.is_leased = self.ends_alone = False
        self._directory = RunDirectory(run, directory, code)
        self._log = Log("agent")
        self._debug_log = Log("agent")
        self._state: ClusterState = "starting"
        self._reason: str | None = None
        self._handlers = dict(LIFECYCLE.handlers(self))
        self._lease = Lease(self.begin_stop)
        self._launcher: Launcher | None = None
        self._is_assigned = False
        """Until it is, there is no `supervisor` and no `link`."""
        self.workloads: dict[str, HostWorkload] = {}
        self._config: ClusterConfig | None = None
        self._shared: SharedRecord | None = None
        self._resting: list[SupervisedProcess] | None = None
        """The workers that were closed because the master is gone, while other work goes on."""
        self._tasks: list[asyncio.Task[None]] = []
        self._stopping: asyncio.Future[Stop] = asyncio.Future()
        self._stopped: asyncio.Future[None] = asyncio.Future()

    async def serve(self, starter: socket.socket) -> None:
        """Answer until the cluster is over and nothing of it is left here."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._log_bug)
        own_tasks(self._on_task_failed)
        send_debug_lines(lambda line: loop.call_soon_threadsafe(self._debug_log.event, line))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number)
        await self._directory.listen(self._handlers)
        self._starter = await Peer.over_socket(starter, self._handlers)
        self._starter.closed.add_done_callback(lambda _: self._lease.connection_closed())
        try:
            await self._shut_down(await self._stopping)
        finally:
            await asyncio.to_thread(sweep.end_run, self._directory.run, timeouts.TERM)
            self._directory.remove()

    # Starting

    async def warm_up(self, python: WorkloadPython, warmup: Warmup, lease: float) -> None:
        self._lease.set(lease, "the start timed out")
        self._launcher = Launcher(self._directory, self._log, python, warmup)

    async def claim_name(self) -> None:
        await self._directory.claim()

    async def assign(self, assignment: Assignment, files: dict[str, bytes]) -> int:
        assert self._launcher
        await self._directory.claim()
        await self._launcher.require_pre_imports()
        logs = Path(assignment["log_directory"])
        await open_logs(logs)
        self._refuse_if_stopping()
        self._launcher.assign(assignment)
        self._directory.store(files)
        self._directory.make_scratch(assignment["local_directory"], assignment["host"])
        self._log.file_in(logs)
        self._debug_log.file_in(logs / "debug")
        self._log.event(f"the agent started, pid {os.getpid()}")
        if not sweep.tag_of(os.getpid()):
            what = "`ulimit -x` is limited here, so a task's daemons are found only by `stop`"
            self._log.event(what, alarm=True)

        self.idle_timeout = assignment["idle_timeout"]
        self.supervisor = Supervisor(self._launcher, self.changed)
        self.link = (Coordinator if assignment["is_coordinator"] else Uplink)(self, assignment)
        self._is_assigned = True
        for name, part in assignment["workloads"].items():
            self.workloads[name] = load_workload(name, self, part)
        from_coordinator: dict[str, Any] = {}
        names = []
        for workload in self.workloads.values():
            await workload.restore()
            self._handlers |= workload.controller_handlers()
            from_coordinator.update(workload.coordinator_handlers())
            names += workload.process_names()
        repairing = self._directory.watch_and_repair(self._handlers, self._on_run_dir_moved)
        self._tasks.append(background(repairing))
        port = await self.link.open(self._directory.path, from_coordinator, names)
        for workload in self.workloads.values():
            await workload.prepare()
        self._refuse_if_stopping()
        for workload in self.workloads.values():
            workload.start()
        return port

    async def commit(
        self, lease: float | None, can_detach: bool, files: dict[str, bytes], env: dict[str, str]
    ) -> None:
        self._refuse_if_stopping()
        self.supervisor.launcher.cluster_env = env
        self._directory.store(files)
        self._directory.drop_bytecode()
        if rundir.RECORD in files and isinstance(self.link, Coordinator):
            self._shared = SharedRecord(self._directory, files[rundir.RECORD], self._save)
            self._handlers |= CHANGES.handlers(self._shared)
        self._state = "running"
        self.is_leased = lease is not None
        self._lease.set(lease, "its lease ran out")
        self._lease.ends_with_connection = not can_detach
        if self.idle_timeout and isinstance(self.link, Coordinator):
            self._tasks.append(background(self._stop_when_idle(self.idle_timeout)))
        await self._save(with_config=True)
        for workload in self.workloads.values():
            await workload.on_commit()

    async def _save(self, with_config: bool = False) -> None:
        """For a later `resume`. A cluster that ends with its controller has none."""
        if self._shared and self._log.directory and not self.is_leased:
            stored = await self.get_config() if with_config else None
            try:
                await saved.save(self._log.directory, self._shared.record, stored)
            except OSError as error:
                what = f"the cluster could not be saved for `resume`: {describe_os_error(error)}"
                self._log.event(what, alarm=True)

    async def renew_lease(self) -> None:
        self._lease.renew()

    def _refuse_if_stopping(self) -> None:
        if self._stopping.done():
            raise RemoteError(f"stopped, because {self._reason}")

    # Running

    async def snapshot(self) -> AgentStatus:
        processes = self.supervisor.processes if self._is_assigned else []
        status = AgentStatus(
            state=self._state,
            reason=self._reason,
            pid=os.getpid(),
            directory=str(self._directory.path),
            linked=self._is_assigned and self.link.is_connected,
            members=self.link.hosts if self._is_assigned else {},
            lost_lines=self._log.lost + sum(each.log.lost for each in processes),
            revision=self._shared.record["revision"] if self._shared else 0,
            record=None,
            services=[each.status() for each in processes if each.spec["role"] == "service"],
            workers=[each.status() for each in processes if each.spec["role"] == "worker"],
            parts={},
        )
        for workload in self.workloads.values():
            workload.describe(status)
        return status

    async def status(self) -> AgentStatus:
        status = await self.snapshot()
        for workload in self.workloads.values():
            await workload.describe_activity(status)
        return status

    async def gpu_claims(self) -> list[GpuClaim]:
        return self.supervisor.gpu_claims() if self._is_assigned else []

    async def progress(self, only: list[str] | None) -> AsyncGenerator[AgentStatus, None]:
        processes = self.supervisor.managed(only)
        seen = None
        while True:
            now = self._state, [(each.state, each.failed_starts) for each in processes]
            is_coming_up = any(each.state in ("starting", "restarting") for each in processes)
            if now != seen:
                seen = now
                yield await self.snapshot()
            elif self._stopping.done() or not is_coming_up:
                return
            else:
                await self.changed.wait()

    async def restart(self, names: list[str], uploads: dict[str, bytes] | None) -> None:
        if uploads is not None:
            self._directory.store(uploads)
            await self._save(with_config=True)
        for workload in self.workloads.values():
            await workload.on_code_changed()
        await asyncio.shield(background(self.supervisor.restart(self.supervisor.managed(names))))

    async def use_python(self, python: WorkloadPython) -> None:
        self.supervisor.launcher.use_python(python)

    async def get_config(self) -> StoredConfig:
        if not self._config:
            raise RemoteError("the cluster is still starting", "again once it runs")
        return StoredConfig(config=self._config, files=self._directory.user_files())

    async def set_config(self, config: ClusterConfig) -> None:
        self._config = config

    def on_member_joined(self, member: Member) -> None:
        for workload in self.workloads.values():
            workload.on_member_joined(member)

    def on_link_changed(self) -> None:
        if self.link.is_connected:
            self._log.event("the master is within reach again")
            resting = self._resting
            self._resting = None
            if resting:
                background(self.supervisor.restart(resting, "had lost the master"))
            for workload in self.workloads.values():
                workload.on_coordinator_regained()
        else:
            self._log.event("the master is out of reach", alarm=True)
            for workload in self.workloads.values():
                workload.on_coordinator_lost()

    def goes_on_without_master(self, reason: str) -> bool:
        if not self._has_lasting_work():
            return False
        if self._resting is None:
            self._log.event(f"{reason}; the work here goes on, and waits for it", alarm=True)
            self._resting = [each for each in self.supervisor.managed() if each.state != "stopped"]
            for process in self._resting:
                background(process.close(0))
        return True

    def _has_lasting_work(self) -> bool:
        return any(workload.has_lasting_work() for workload in self.workloads.values())

    def _on_run_dir_moved(self, old: Path) -> None:
        """Nothing may go on importing from a path that is now someone else's."""
        new = self._directory.path
        self._log.event(f"{old} was replaced by someone; now using {new}", alarm=True)
        launcher = self.supervisor.launcher
        launcher.discard_fork_server("lost its directory")
        launcher.cluster_env = {
            k: v.replace(str(old), str(new)) for k, v in launcher.cluster_env.items()
        }
        running = [
            p
            for p in self.supervisor.managed()
            if p.spec["role"] == "worker" and p.state == "running"
        ]
        background(self.supervisor.restart(running, "lost its directory"))
        for workload in self.workloads.values():
            workload.on_run_dir_moved(str(old), str(new))

    async def _stop_when_idle(self, timeout: float) -> None:
        idle = 0.0
        while idle < timeout:
            await asyncio.sleep(timeout - idle)
            idle = min([await workload.idle_seconds() for workload in self.workloads.values()])
        self.begin_stop(f"it was idle for {timeout:g} s")

    # Stopping

    async def stop(
        self, reason: str, grace: float, whole: bool, overrides_grace: bool = False
    ) -> AgentStatus:
        stop = Stop(reason, grace, False, overrides_grace)
        if self._is_assigned and whole and isinstance(self.link, Uplink):
            self.link.spread_stop(stop)
        if self._is_assigned and self._stopping.done():
            self._hurry(stop)
        self.begin_stop(*stop)
        await first(self._stopped)
        return await self.snapshot()

    def _hurry(self, stop: Stop) -> None:
        """A second stop can shorten the graces of the first."""
        if stop.grace < self._stopping.result().grace:
            background(self.supervisor.close("worker", stop.grace))
        if stop.overrides_grace:
            for workload in self.workloads.values():
                background(workload.close(stop.grace))

    def stop_after_work(self, reason: str) -> None:
        async def stop() -> None:
            for workload in self.workloads.values():
                await workload.wait_for_work()
            self.begin_stop(reason)

        self._tasks.append(background(stop()))

    def _on_signal(self, number: signal.Signals) -> None:
        """A master that is shut down or rebooted has not been asked to end the cluster's work."""
        self.begin_stop(f"the agent got {number.name}", failed=self._has_lasting_work())

    def begin_stop(
        self, reason: str, grace: float = 0, failed: bool = False, overrides_grace: bool = False
    ) -> None:
        if self._stopping.done():
            return
        is_master = self._is_assigned and isinstance(self.link, Coordinator)
        is_unasked = failed or self._state == "starting"
        self.ends_alone = is_master and is_unasked and self._has_lasting_work()
        stop = Stop(reason, grace, failed or self.ends_alone, overrides_grace)
        self._stopping.set_result(stop)
        self._state = "stopping"
        self._reason = reason
        self._log.event(f"stopping: {reason}", alarm=failed)
        if is_master and not self.ends_alone:
            self.link.spread_stop(stop)
        for workload in self.workloads.values():
            workload.on_stopping(reason)
        self.changed.fire()

    async def _shut_down(self, stop: Stop) -> None:
        """Workers end first, then transient processes, which may need the services."""
        for task in self._tasks:
            task.cancel()
        if self._launcher:
            self._launcher.close()
        if self._is_assigned:
            workers = background(self.supervisor.close("worker", stop.grace))
            await first(workers, timeout=stop.grace)
            grace = stop.grace if stop.overrides_grace else None
            await asyncio.gather(workers, *(each.close(grace) for each in self.workloads.values()))
            if not self.ends_alone:
                await self.link.close()
            await asyncio.gather(*(workload.on_stopped() for workload in self.workloads.values()))
            await self.supervisor.close("service", 0)
            await asyncio.gather(*(workload.clean_up() for workload in self.workloads.values()))
        self._state = "failed" if stop.failed else "stopped"
        self._log.event(f"the agent has {self._state}", alarm=stop.failed)
        if self._log.directory:
            status = await self.snapshot()
            if self._shared:  # For a controller that has missed the last changes.
                status["record"] = self._shared.record
            await self._debug_log.sync()
            await close_logs(self._log.directory, json.dumps(status).encode())
        settle(self._stopped, None)

    def _on_task_failed(self, error: BaseException) -> None:
        """Without that task the agent would only seem to work, so it stops."""
        self._log.event("".join(traceback.format_exception(error)).strip(), alarm=True)
        self.begin_stop(f"its agent had an internal error: {error!r}", failed=True)

    def _log_bug(self, _: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if not isinstance(error, OSError):  # Strangers connect to the coordinator's port.
            details = "".join(traceback.format_exception(error)) if error else ""
            self._log.event(f"{context['message']}\n{details}".strip(), alarm=True)

"""The scheduler plugin through which the agents watch and steer the scheduler."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections import Counter
from importlib import invalidate_caches
from typing import Any

from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import Peer, RemoteError
from ...base.waiting import background, first
from ...cluster.calls import CHILD
from ...cluster.host import rundir
from ...cluster.messages import ChildContext
from ..calls import ADMISSION, CLIENT, SCHEDULER, SCHEDULER_PARENT
from ..messages import Activity, FailedTask
from . import compat
from .admission import Admission

_RETIRING_WORKER_SILENCE_TIMEOUT = 10.0
_UNRUNNABLE_TASKS_TIMEOUT = 10.0
"""How long a drain waits for a worker that could run the remaining tasks."""
_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
_FAILURES_NAMED = 5
_LONGEST_TEXT = 200
_PAUSE_BETWEEN_STEPS = 1  # A client needs a moment to fetch a result, or to submit more.


class _Closer:
    """Answers `ChildCalls`. A scheduler plugin's own `close` means something else."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def close(self, grace: float) -> None:
        background(self._scheduler.close(reason="gpulaunch-close"))


class AgentSchedulerPlugin(SchedulerPlugin):
    """Tells why workers leave, and answers for task counts, draining and retiring."""

    def __init__(self, scheduler: Scheduler, agent: Peer, context: ChildContext) -> None:
        self._scheduler = scheduler
        self._context = context
        self._agent = SCHEDULER_PARENT.client(agent)
        self._workers: dict[str, WorkerState] = {}
        self._lacks_nannies = False
        # A stale worker's end is not reported: after a reboot, the new one may have its pid.
        compat.replace_stale_workers(scheduler, lambda address: self._workers.pop(address, None))
        compat.before_nanny_calls(scheduler, self._require_nannies)
        self._admission: Admission | None = None
        if context["code"]:
            self._admission = Admission(
                scheduler,
                ADMISSION.client(agent),
                self._activity,
                context["code"],
                self._forget_user_code,
            )
            scheduler.add_plugin(self._admission, name="gpulaunch-admission")
            agent.handlers |= CLIENT.handlers(self._admission)
        agent.handlers |= {**SCHEDULER.handlers(self), **CHILD.handlers(_Closer(scheduler))}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = self._workers[worker] = scheduler.workers[worker]
        self._lacks_nannies = not state.nanny
        self._agent.worker_added(str(state.name))

    async def _close_nanny(self, address: str) -> None:
        with ignoring(OSError):
            await self._scheduler.rpc(address).terminate(reason="gpulaunch-retired")

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **kwargs: Any
    ) -> None:
        state = self._workers.pop(worker, None)
        why = compat.departure(stimulus_id)
        # A Nanny replaces its worker by itself, which is right unless that was retired.
        if state and (why == "retired" or not state.nanny):
            self._agent.worker_removed(str(state.name), state.pid, why)
            if state.nanny:
                background(self._close_nanny(state.nanny))

    def _require_nannies(self) -> None:
        if self._lacks_nannies and not any(state.nanny for state in self._workers.values()):
            raise RuntimeError(
                "this needs Nannies, and gpulaunch's workers run without them by default: start "
                "the cluster with --nanny, or with gpulaunch.Cluster(..., nanny=True)"
            )

    async def before_close(self) -> None:
        await first(self._agent.report_shutdown(), timeout=timeouts.LAST_MESSAGE)

    async def idle_seconds(self) -> float:
        return compat.idle_seconds(self._scheduler)

    async def activity(self) -> Activity:
        return {**self._activity(), "failures": self._failures()}

    def _failures(self) -> list[FailedTask]:
        found: dict[object, FailedTask] = {}
        for erred in self._scheduler.erred_tasks:  # The latest first, also those since released.
            task = self._scheduler.tasks.get(erred.key)
            if task and task.state == "erred" and erred.key not in found:
                workers = (self._workers.get(address) for address in erred.erred_on)
                found[erred.key] = FailedTask(
                    key=str(erred.key)[:_LONGEST_TEXT],
                    worker=next((str(each.name) for each in workers if each), None),
                    error=erred.exception_text[:_LONGEST_TEXT],
                )
                if len(found) == _FAILURES_NAMED:
                    break
        return list(found.values())

    def _activity(self) -> Activity:
        states: Counter[str] = Counter()
        for group in self._scheduler.task_groups.values():
            states.update(group.states)
        workers = {str(w.name): len(w.executing) for w in self._scheduler.workers.values()}
        running = min(sum(workers.values()), states["processing"])
        return Activity(
            clients=compat.count_user_clients(self._scheduler),
            running=running,
            waiting=sum(states[state] for state in _UNFINISHED) - running,
            failed=states["erred"],
            held=states["memory"],
            workers=workers,
            failures=[],
        )

    async def drain(self) -> None:
        """Return once all submitted work is done."""
        while self._is_busy():
            await self._finish_tasks()
            await asyncio.sleep(_PAUSE_BETWEEN_STEPS)

    def _is_busy(self) -> bool:
        activity = self._activity()
        arriving = compat.is_receiving_graph(self._scheduler)
        return bool(activity["running"] or activity["waiting"] or arriving)

    async def _finish_tasks(self) -> None:
        while self._is_busy():
            activity = self._activity()
            if self._scheduler.unrunnable and not any(
                worker.processing for worker in self._scheduler.workers.values()
            ):
                await asyncio.sleep(_UNRUNNABLE_TASKS_TIMEOUT)  # A worker may be on its way back.
                if self._scheduler.unrunnable and self._activity() == activity:
                    raise RemoteError(
                        f"{activity['waiting']} tasks wait for a worker that does not exist",
                        "add one that can run them, or stop without --drain",
                    )
            await asyncio.sleep(0.1)

    async def retire(self, names: list[str]) -> None:
        """Move these workers' results elsewhere and let them go: all of them, or none."""
        scheduler = self._scheduler
        leaving = {worker for worker in scheduler.workers.values() if worker.name in names}
        staying = scheduler.running - leaving
        only_here = {
            task for w in leaving for task in w.has_what if leaving >= (task.who_has or set())
        }
        size = sum(task.get_nbytes() for task in only_here)
        room = sum(w.memory_limit - w.nbytes if w.memory_limit else size for w in staying)
        fix = "add a host first, or release those results"
        if any(worker.actors for worker in leaving):
            raise RemoteError("it runs actors, which cannot be moved", "release them first")
        if only_here and (not staying or size > room):
            raise RemoteError(f"no other worker can take its {len(only_here)} results", fix)
        try:
            await self._move_results(leaving, fix)
        except BaseException:  # Also when the command is interrupted.
            compat.cancel_retiring(scheduler, [worker.address for worker in leaving])
            raise
        for worker in leaving:
            await compat.remove_retired(scheduler, worker.address)

    async def _move_results(self, leaving: set[WorkerState], fix: str) -> None:
        scheduler = self._scheduler
        addresses = [worker.address for worker in leaving]
        moving = asyncio.create_task(
            scheduler.retire_workers(addresses, close_workers=False, remove=False)
        )
        try:
            while not await first(moving, timeout=0.5):
                if any(
                    time.time() - worker.last_seen > _RETIRING_WORKER_SILENCE_TIMEOUT
                    for worker in leaving
                ):
                    what = "its workers do not answer, so their results cannot be moved"
                    raise RemoteError(
                        what, "try again once it is back, or the scheduler has given it up"
                    )
        finally:
            moving.cancel()
        if len(moving.result()) < len(addresses):
            raise RemoteError("the other workers could not take all of its results", fix)

    def update_run_dir(self, old: str, new: str) -> None:
        self._context["directory"] = new
        sys.path[:] = [entry.replace(old, new, 1) for entry in sys.path]

    async def change_code(self, snapshot: str | None) -> list[int]:
        return await self._admission.change_code(snapshot) if self._admission else []

    async def forget_user_code(self) -> None:
        self._forget_user_code()

    def _forget_user_code(self) -> None:
        """Have the user's modules imported afresh, since graphs are unpickled here too."""
        uploads = os.path.join(self._context["directory"], rundir.UPLOADS)
        roots = {uploads, self._context["workdir"], *self._context["python_path"]}
        code = self._context["code"]
        roots |= {entry for entry in sys.path if code and entry.startswith(code)}
        for name, module in list(sys.modules.items()):
            path = getattr(getattr(module, "__spec__", None), "origin", None) or ""
            top = name.partition(".")[0]
            prefixes = tuple(os.path.join(root, top) + end for root in roots for end in "/.")
            if path.endswith(".py") and path.startswith(prefixes):
                del sys.modules[name]
        invalidate_caches()

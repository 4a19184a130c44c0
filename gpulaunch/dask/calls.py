"""The calls about Dask. `base.interface` says how to read them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from ..base.interface import Interface
from .messages import Activity, Departure, Likeness, WorkerExit

if TYPE_CHECKING:
    from ..stacks.messages import WorkerStacks


class DaskCalls(Protocol):
    """What a controller asks of an agent about Dask."""

    async def drain_tasks(self) -> None: ...
    async def retire_workers(self, names: list[str]) -> None: ...
    async def prepare_restart(self, snapshot: str | None) -> list[int]:
        """Put this code in place on all hosts, unless jobs are connected. Returns those jobs."""

    async def finish_restart(self) -> None:
        """All workers have been started with that code."""

    async def worker_stacks(self, names: list[str]) -> list[WorkerStacks]:
        """Of those that have a process."""


class DaskEventCalls(Protocol):
    """What the coordinator tells the agents about the scheduler."""

    def scheduler_started(self, address: str, snapshot: str | None) -> None:
        """`snapshot` is the synced code that its workers must have."""

    def scheduler_ended(self, count: int) -> None:
        """It has ended this many times. The workers of an earlier one are of no more use."""

    def worker_removed(self, name: str, pid: int, why: Departure) -> None: ...


class WorkersCodeCalls(Protocol):
    """What the coordinator asks of each agent, where there is a synced directory."""

    async def use_code(self, snapshot: str, restart: bool) -> None:
        """Change the workers' directory. With `restart`, return once fresh workers run in it."""

    async def see_job(self, job: int, path: str) -> None:
        """Have that job's directory on this host too, if possible at the path that the job has."""


class ClientCalls(Protocol):
    """A task's question to its client. It goes to the agent, the coordinator and the scheduler."""

    async def ask_client(self, client: str, question: str, path: str) -> Any:
        """The client's answer about a file of its machine, or None if it gives none."""


class WorkerParentCalls(Protocol):
    """What a Dask worker tells its agent."""

    async def report_close(self, details: WorkerExit) -> None: ...


class SchedulerParentCalls(Protocol):
    """What the scheduler tells its agent."""

    def worker_added(self, name: str) -> None: ...
    def worker_removed(self, name: str, pid: int, why: Departure) -> None: ...
    async def report_shutdown(self) -> None: ...


class AdmissionCalls(Protocol):
    """What the scheduler asks of its agent, where there is a synced directory."""

    async def workers_snapshot(self) -> str: ...
    async def compare_code(self, snapshot: str) -> Likeness: ...
    async def change_workers_code(self, snapshot: str, restart: bool) -> None:
        """`use_code` on all hosts that are in touch. The others catch up when they are back."""

    async def describe_job(self, job: int) -> tuple[str, bool]:
        """Its snapshot, and whether it may wait for the workers, since nobody is attached to it."""

    async def show_job(self, worker: str, job: int, path: str) -> None:
        """`see_job` on that worker's host."""


class SchedulerCalls(Protocol):
    """What an agent asks of the scheduler."""

    async def activity(self) -> Activity: ...
    async def idle_seconds(self) -> float: ...
    async def drain(self) -> None:
        """Return once all submitted work is done."""

    async def retire(self, names: list[str]) -> None:
        """Move these workers' results elsewhere and let them go: all of them, or none."""

    async def change_code(self, snapshot: str | None) -> list[int]:
        """As `prepare_restart`."""

    async def forget_user_code(self) -> None: ...
    def update_run_dir(self, old: str, new: str) -> None: ...


DASK: Interface[DaskCalls] = Interface(DaskCalls)
DASK_EVENTS: Interface[DaskEventCalls] = Interface(DaskEventCalls)
WORKERS_CODE: Interface[WorkersCodeCalls] = Interface(WorkersCodeCalls)
ADMISSION: Interface[AdmissionCalls] = Interface(AdmissionCalls)
CLIENT: Interface[ClientCalls] = Interface(ClientCalls)
WORKER_PARENT: Interface[WorkerParentCalls] = Interface(WorkerParentCalls)
SCHEDULER_PARENT: Interface[SchedulerParentCalls] = Interface(SchedulerParentCalls)
SCHEDULER: Interface[SchedulerCalls] = Interface(SchedulerCalls)

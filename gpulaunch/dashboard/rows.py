"""An overview as the rows of the table: the whole cluster, then each host with its processes.

Without Dask, a host has its GPUs in their place.
Trouble comes first, among the hosts and within each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from gpulaunch.base.text import plural
from gpulaunch.cluster.facts import Driver, Gpu
from gpulaunch.cluster.messages import ON_REQUEST
from gpulaunch.cluster.status import HostView, Status, WorkerView
from gpulaunch.dask.status import DaskStatus, SchedulerView
from gpulaunch.gpus.cli.figures import HOT
from gpulaunch.gpus.occupancy import OccupiedGpu
from gpulaunch.jobs.hooks import JobsSection
from gpulaunch.jobs.messages import JobStatus, job_log_name
from gpulaunch.logs.selection import LogSelector

from .watch import Overview

NEARLY_FULL = 0.8
"""Of a worker's memory limit: where Dask pauses it."""

GpuHolders = Mapping[tuple[str, str | None], JobStatus]
"""Running jobs, by the host and index of each GPU that they hold."""


class RowSeverity(IntEnum):
    """How much trouble a row is in."""

    NONE = 0
    WARNING = 1
    ERROR = 2


@dataclass
class Row:
    """A row of the table. `notes` are shown under it, and say why it has its severity."""

    kind: Literal["cluster", "host", "scheduler", "worker", "gpu", "job"]
    name: str
    state: str
    workers: Sequence[WorkerView] = ()
    """The workers whose figures it adds up."""
    gpus: Sequence[Gpu] = ()
    history: Sequence[int | None] = ()
    severity: RowSeverity = RowSeverity.NONE
    notes: list[str] = field(default_factory=list)
    job: JobStatus | None = None
    """The job that it is about, or that holds its GPU."""
    host: str = ""
    """For a host's row and a GPU's."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name

    @property
    def is_sum(self) -> bool:
        return self.kind in ("cluster", "host")

    @property
    def log_title(self) -> str:
        if self.kind == "gpu":
            return f"job {self.job['id']}" if self.job else self.host
        return self.name

    @property
    def selector(self) -> LogSelector:
        """The logs that are shown when this row is selected."""
        if self.kind == "worker":
            return LogSelector(workers=(str(self.workers[0].id),))
        if self.job:
            return LogSelector(logs=_logs_of(self.job))
        if self.kind in ("host", "gpu"):
            return LogSelector(hosts=(self.host,))
        return LogSelector(scheduler=self.kind == "scheduler")

    def flag(self, severity: RowSeverity, note: str | None) -> None:
        self.severity = max(self.severity, severity)
        if note:
            self.notes.append(note)


def rows_of(overview: Overview) -> list[Row]:
    status = overview.status
    is_alive = status.state not in ("stopping", "stopped", "failed")
    workers: dict[str, list[WorkerView]] = {}
    for worker in status.workers:
        workers.setdefault(worker.host, []).append(worker)
    groups = []
    dask = DaskStatus.of(status)
    holders = _gpu_holders(status)
    for host in status.hosts:
        found = overview.gpus.get(host.host)
        driver = found.survey["driver"] if found and found.survey else None
        members = [_worker_row(each, driver, overview) for each in workers.get(host.host, ())]
        for row in members:
            row.job = holders.get((host.host, row.workers[0].device))
        if not dask.has_dask:
            gpus = _gpus_for_jobs(host.host, overview)
            members = [_gpu_row(each, host.host, holders, overview) for each in gpus]
        elif host.host == dask.scheduler.host:
            members.insert(0, _scheduler_row(dask.scheduler))
        members.sort(key=lambda row: -row.severity)
        groups.append([_host_row(host, driver, members, is_alive), *members])
    groups.sort(key=lambda rows: -max(row.severity for row in rows))
    all_gpus = [gpu for host_row, *_ in groups for gpu in host_row.gpus]
    everything = Row("cluster", "all", "", status.workers, all_gpus)
    return [everything, *(row for group in groups for row in group)]


def _gpu_holders(status: Status) -> GpuHolders:
    jobs = JobsSection.of(status).jobs
    if not jobs:
        return {}
    return {
        (process["host"], device): job
        for job in jobs["shown"]
        if job["state"] == "running"
        for process in job["processes"]
        for device in process["devices"]
    }


def _logs_of(job: JobStatus) -> dict[str, list[str]]:
    """The logs of all its ranks and attempts, by host."""
    logs: dict[str, list[str]] = {}
    for attempt in (*job["earlier_attempts"], job):
        for process in attempt["processes"]:
            name = job_log_name(job["id"], process["rank"], attempt["attempt"])
            logs.setdefault(process["host"], []).append(name)
    return logs


def _gpus_for_jobs(host: str, overview: Overview) -> list[OccupiedGpu]:
    """Those that `visible_devices` names. It omits MIG slices, so all of them are taken."""
    if host not in overview.gpus or host not in overview.visible_devices:
        return []
    names = overview.visible_devices[host].split(",")
    return [
        each
        for each in overview.gpus[host].gpus
        if each.gpu["index"] in names or each.gpu["uuid"] in names or "." in each.gpu["index"]
    ]


def _gpu_row(occupied: OccupiedGpu, host: str, holders: GpuHolders, overview: Overview) -> Row:
    gpu = occupied.gpu
    job = holders.get((host, gpu["index"]))
    if gpu["error"] or not JobsSection.of(overview.status).jobs:
        state = "unknown"
    elif job or gpu["reserved_by"]:
        state = "reserved"
    elif occupied.occupants:
        state = "in use"
    else:
        state = "free" if occupied.is_free else "idle"
    row = Row("gpu", f"{host}-gpu{gpu['index']}", state, gpus=[gpu], job=job, host=host)
    row.history = overview.history.get((host, gpu["index"]), ())
    _flag_faults(row, gpu, "it")
    return row


def _flag_faults(row: Row, gpu: Gpu, subject: str) -> None:
    if gpu["error"]:
        row.flag(RowSeverity.ERROR, gpu["error"])
    elif gpu["problems"]:
        severity = RowSeverity.ERROR if gpu["health"] == "failed" else RowSeverity.WARNING
        row.flag(severity, f"GPU {gpu['index']}: {gpu['problems'][0]}")
    elif (gpu["temperature"] or 0) >= HOT:
        row.flag(RowSeverity.WARNING, f"{subject} is at {gpu['temperature']}°C")


def _host_row(host: HostView, driver: Driver | None, members: list[Row], is_alive: bool) -> Row:
    workers = [worker for row in members for worker in row.workers]
    gpus = [gpu for row in members for gpu in row.gpus]
    row = Row("host", host.host, host.state, workers, gpus, host=host.host)
    if host.state == "down" and not is_alive:
        row.state = "stopped"
    elif host.state == "down":
        row.flag(RowSeverity.ERROR, f"{host.reason or 'stopped'}; `gpulaunch add` brings it back")
    elif host.state == "unreachable":
        row.flag(RowSeverity.ERROR, f"{host.reason}; trying again")
    if driver and driver["state"] != "ok":
        detail = f" ({driver['detail']})" if driver["detail"] else ""
        row.flag(RowSeverity.ERROR, f"NVIDIA driver: {driver['state']}{detail}")
    if host.lost_lines:
        what = f"{plural(host.lost_lines, 'log line')} lost: the disk was full, failing or hung"
        row.flag(RowSeverity.WARNING, what)
    return row


def _scheduler_row(scheduler: SchedulerView) -> Row:
    row = Row("scheduler", "scheduler", scheduler.state)
    if scheduler.state == "failed":
        row.flag(RowSeverity.ERROR, scheduler.reason)
    elif scheduler.state == "restarting":
        row.flag(RowSeverity.WARNING, scheduler.reason)
    elif scheduler.state == "running" and scheduler.last_end:
        row.flag(RowSeverity.WARNING, f"restarted, and lost its tasks: it {scheduler.last_end}")
    return row


def _worker_row(worker: WorkerView, driver: Driver | None, overview: Overview) -> Row:
    row = Row("worker", worker.name, worker.state, (worker,))
    if worker.state == "failed":
        row.flag(RowSeverity.ERROR, worker.reason)
    elif worker.state == "restarting":
        row.flag(RowSeverity.WARNING, worker.reason)
    elif worker.state == "running" and worker.last_end not in (None, ON_REQUEST):
        row.flag(RowSeverity.WARNING, f"{worker.last_end}, and was restarted")
    if worker.findings:
        row.flag(RowSeverity.ERROR, f"memcheck has {plural(worker.findings, 'finding')}")
    if worker.memory and worker.memory_limit and worker.memory >= NEARLY_FULL * worker.memory_limit:
        row.flag(
            RowSeverity.WARNING, f"at {worker.memory / worker.memory_limit:.0%} of its RAM limit"
        )
    if worker.uuid:
        row.history = overview.history.get((worker.host, worker.device or ""), ())
        if driver and driver["state"] == "ok":
            _read_gpu(row, worker, driver["gpus"])
    return row


def _read_gpu(row: Row, worker: WorkerView, gpus: list[Gpu]) -> None:
    row.gpus = [gpu for gpu in gpus if gpu["uuid"] == worker.uuid]
    if not row.gpus:
        error = next((gpu["error"] for gpu in gpus if gpu["index"] == worker.device), None)
        row.flag(RowSeverity.ERROR, error or "the driver no longer lists its GPU")
    else:
        _flag_faults(row, row.gpus[0], "its GPU")

"""Asking the hosts for the stacks of jobs and workers, or reading those that a job has left."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeVar

from gpulaunch.base import timeouts
from gpulaunch.base.interface import Interface
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.cluster.host.logs import EVENT
from gpulaunch.cluster.plan.model import Worker
from gpulaunch.cluster.state.record import name_flag, not_running
from gpulaunch.cluster.state.selection import select_workers
from gpulaunch.dask.calls import DASK
from gpulaunch.dask.record import require_dask
from gpulaunch.errors import HostError, Problem, host_problem
from gpulaunch.jobs.calls import COMMANDS
from gpulaunch.jobs.client import JobClient
from gpulaunch.jobs.ending import word_for
from gpulaunch.jobs.logs import JobLogs
from gpulaunch.jobs.messages import JobProcess, JobStatus
from gpulaunch.logs.messages import Query

from .frames import Place
from .groups import Member, Sighting, fold_stacks, rank_sightings, summarize, worker_sightings
from .host.saved import PREFIX, parse_saved
from .messages import (
    NCCL_STATUS_TIMEOUT,
    STACK_ANSWER_TIMEOUT,
    NcclAnswer,
    ProcessStack,
    WorkerStacks,
)
from .nccl import describe_status

C = TypeVar("C")
T = TypeVar("T")

_NO_ANSWER = Place("is", "are", "out of reach")
_HOSTS_ASKED_FOR_NCCL = 2  # Each answers for the whole job, but one may be the host in trouble.


@dataclass(frozen=True)
class TaskView:
    """A task that is running, with the number of its worker."""

    key: str
    worker: int
    seconds: float


@dataclass
class StackSection:
    """The stacks of one job, or of the Dask workers."""

    job: JobStatus | None
    sightings: list[Sighting]
    tasks: list[TaskView] = field(default_factory=list)
    """The oldest first."""
    nccl: list[str] = field(default_factory=list)
    nccl_report: str | None = None
    """NCCL's own text."""

    @property
    def noun(self) -> Literal["rank", "worker"]:
        return "rank" if self.job else "worker"

    def as_json(self) -> dict[str, object]:
        groups = fold_stacks(self.sightings)
        return {
            "job": self.job["id"] if self.job else None,
            "is_saved": bool(self.job and self.job["state"] != "running"),
            "summary": summarize(self.noun, groups),
            "nccl": self.nccl,
            "tasks": list(map(asdict, self.tasks)),
            "groups": [
                {
                    "role": group.role,
                    "heading": group.heading(self.noun),
                    "members": [asdict(each) | {"pid": each.pid or None} for each in group.members],
                    "frames": list(map(asdict, group.frames)),
                }
                for group in groups
            ],
        }


@dataclass
class Stacks:
    """All that was found, and why the rest was not."""

    sections: list[StackSection]
    problems: list[Problem]


async def select(
    cluster: ClusterConnection, job_words: Sequence[str], worker_words: Sequence[str]
) -> tuple[list[JobStatus], list[Worker]]:
    """What the words name. Without any, all running jobs and all workers."""
    record = cluster.record
    if record.is_over and (worker_words or not job_words):
        raise not_running(record, record.state)
    client = JobClient(cluster)
    if not (job_words or worker_words):
        running = await client.find(states=["running", "unknown"])
        return running, record.current_workers
    if worker_words:
        require_dask(record)
    workers = select_workers(record.current_workers, worker_words)
    return await client.find(job_words) if job_words else [], workers


async def collect(
    cluster: ClusterConnection, jobs: Sequence[JobStatus], workers: Sequence[Worker]
) -> Stacks:
    """Of a job that has ended, the stacks that were saved. A silent host costs only its own."""
    collector = _Collector(cluster)
    running = [job for job in jobs if job["state"] == "running"]
    live, of_workers = await asyncio.gather(
        collector.running_jobs(running), collector.workers(workers)
    )
    saved = [await collector.saved(job) for job in jobs if job["state"] != "running"]
    sections = [*live, *filter(None, saved)]
    if workers:
        sections.append(of_workers)
    return Stacks(sections, list(dict.fromkeys(collector.problems)))


class _Collector:
    """Asks the hosts, and gathers the problems of those that do not answer."""

    def __init__(self, cluster: ClusterConnection) -> None:
        self.problems: list[Problem] = []
        self._cluster = cluster

    async def running_jobs(self, jobs: Sequence[JobStatus]) -> list[StackSection]:
        numbers = [job["id"] for job in jobs]
        hosts = (p["host"] for job in jobs for p in job["processes"] if p["exit_code"] is None)
        answers = await self._ask(hosts, COMMANDS, lambda agent: agent.job_stacks(numbers))
        found = {(r["job"], r["rank"]): r["processes"] for each in answers.values() for r in each}

        async def section(job: JobStatus) -> StackSection:
            stacks = {
                each["rank"]: found.get((job["id"], each["rank"])) for each in job["processes"]
            }
            sightings = _job_sightings(job, stacks, lambda each: _why_absent(each, answers))
            hosts = dict.fromkeys(p["host"] for p in job["processes"] if stacks[p["rank"]])
            nccl = await self._nccl_status(job, list(hosts))
            if not nccl:
                return StackSection(job, sightings)
            findings = describe_status(nccl["text"], {each.member for each in sightings})
            return StackSection(job, sightings, nccl=findings, nccl_report=nccl["text"])

        return await asyncio.gather(*map(section, jobs))

    async def workers(self, workers: Sequence[Worker]) -> StackSection:
        names = [worker.name for worker in workers]
        answers = await self._ask((w.host for w in workers), DASK, lambda a: a.worker_stacks(names))
        found: dict[str, WorkerStacks] = {w["name"]: w for each in answers.values() for w in each}
        section = StackSection(None, [])
        for worker in workers:
            if stacks := found.get(worker.name):
                tasks = [TaskView(t["key"], worker.id, t["seconds"]) for t in stacks["tasks"]]
                section.tasks += tasks
                section.sightings += worker_sightings(
                    worker.id, worker.host, stacks["processes"], bool(tasks)
                )
            else:
                place = Place("is", "are", "not running") if worker.host in answers else _NO_ANSWER
                section.sightings.append(Sighting(Member(worker.id, worker.host), "main", place))
        section.tasks.sort(key=lambda task: -task.seconds)
        return section

    async def saved(self, job: JobStatus) -> StackSection | None:
        lines = await self._saved_lines(job) if job["processes"] else {}
        stacks = {rank: parse_saved(each) for rank, each in lines.items()}
        if any(stacks.values()):
            return StackSection(job, _job_sightings(job, stacks, _ended_earlier))
        word = word_for(job, self._cluster.record)
        what = f"job {word} is not running ({job['state']})"
        if job["state"] != "queued":
            what += "; stacks are saved only when --max-time or a failed rank ends a job"
        fix = f"gpulaunch jobs {word}{name_flag(self._cluster.record.name)}"
        self.problems.append(Problem("", what, fix))
        return None

    async def _saved_lines(self, job: JobStatus) -> dict[int, list[str]]:
        last_attempt: JobStatus = {**job, "earlier_attempts": []}
        stream = JobLogs(JobClient(self._cluster), [last_attempt], Query(grep=f"^{PREFIX}"))
        ranks = {f"rank {each['rank']}": each["rank"] for each in job["processes"]}
        lines: dict[int, list[str]] = {}
        async with aclosing(stream.batches()) as batches:
            async for batch in batches:
                for line in (each for each in batch if each.kind == EVENT):
                    lines.setdefault(ranks[line.source], []).append(line.text)
        self.problems += stream.problems
        return lines

    async def _nccl_status(self, job: JobStatus, hosts: Sequence[str]) -> NcclAnswer | None:
        chosen = hosts[:_HOSTS_ASKED_FOR_NCCL]
        answers = await self._ask(chosen, COMMANDS, lambda agent: agent.nccl_status(job["id"]))
        return max(filter(None, answers.values()), key=lambda a: len(a["text"]), default=None)

    async def _ask(
        self, labels: Iterable[str], calls: Interface[C], call: Callable[[C], Awaitable[T]]
    ) -> dict[str, T]:
        hosts = {host.label: host for host in self._cluster.record.hosts}
        limit = max(STACK_ANSWER_TIMEOUT, NCCL_STATUS_TIMEOUT) + timeouts.AGENT_ANSWER

        async def ask(label: str) -> T:
            if label not in hosts:
                raise HostError(host_problem(label, "was added from another machine"))
            return await call(await self._cluster.agent(calls, hosts[label], limit))

        answers, failures = await gather_by_host(
            {each: ask(each) for each in dict.fromkeys(labels)}
        )
        self.problems += problems_of(failures)
        return answers


def _job_sightings(
    job: JobStatus,
    stacks: Mapping[int, Sequence[ProcessStack] | None],
    why_absent: Callable[[JobProcess], Place],
) -> list[Sighting]:
    sightings = []
    for process in job["processes"]:
        rank = process["rank"]
        host = process["host"]
        absent = Sighting(Member(rank, host, process["pid"] or 0), "main", why_absent(process))
        sightings += rank_sightings(rank, host, stacks.get(rank) or []) or [absent]
    return sightings


def _why_absent(process: JobProcess, answers: Mapping[str, object]) -> Place:
    if process["exit_code"] is not None:
        return Place("has", "have", f"exited with status {process['exit_code']}")
    if process["host"] not in answers:
        return _NO_ANSWER
    return Place("has", "have", "just ended" if process["pid"] else "not started yet")


def _ended_earlier(process: JobProcess) -> Place:
    status = "" if process["exit_code"] is None else f", and ended with {process['exit_code']}"
    return Place("left", "left", f"no stack{status}")

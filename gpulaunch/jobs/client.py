"""Submitting, finding, watching and cancelling the jobs of one cluster."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal

from gpulaunch.base import timeouts
from gpulaunch.base.debug import ignoring
from gpulaunch.base.text import plural
from gpulaunch.base.timeouts import Deadline
from gpulaunch.base.waiting import background
from gpulaunch.cluster.connection.cluster import ClusterConnection, connect_to
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.record import Record, name_flag
from gpulaunch.dask.record import DaskRecord
from gpulaunch.errors import HostError, LoginError, Problem, StateError
from gpulaunch.options import Options

from .calls import JOBS, JobCalls
from .folder import require_same_files
from .gateways import read_jobs, settle_unknown
from .messages import UNFINISHED, JobQuery, JobState, JobStatus
from .requests import with_host_labels, with_python_path
from .spec import JobSpec
from .sweep import expand

Scope = Literal["current", "previous", "all"]
"""Which starts of the cluster's name are meant."""
_RETRY_INTERVAL = 2
_REFUSALS_SHOWN = 3


class JobClient:
    """Talks to the coordinator. Reading also works after the cluster has stopped."""

    def __init__(self, cluster: ClusterConnection) -> None:
        self.cluster = cluster
        self.reporter = cluster.reporter
        self._refusing_agent: int | None = None
        """The pid of the master's agent, if a watch has failed although that runs."""

    @property
    def record(self) -> Record:
        return self.cluster.record

    async def submit(self, spec: JobSpec) -> list[int]:
        """Queue the job, or each job of a sweep, with the synced code as it is now."""
        if not spec.in_job:
            require_same_files(spec.command, self.record.sync, self.record.master.workdir)
        spec = with_host_labels(spec, self.record)
        await self._update_environment()
        if self.record.sync.directory and not spec.in_job:
            from gpulaunch.files import code  # Other clusters' commands need not wait.

            spec = replace(spec, git_commit=self.record.sync.git_commit)
            spec = with_python_path(spec, self.record.sync.directory)
            snapshot = await code.update_master(self.cluster)
            if snapshot:
                spec = replace(spec, code=snapshot.manifest.digest, git_commit=snapshot.commit)
        for name in sorted(spec.env.keys() & _own_variables(spec)):
            what = "is set by gpulaunch for each of this job's processes, so its value is not used"
            self.reporter.warn(Problem(f"--env {name}", what))
        specs = [each.as_json() for each in expand(spec)]
        numbers = await (await self._coordinator()).submit_jobs(specs)
        if DaskRecord.of(self.record).has_memory_pools and (spec.gpus or spec.per_gpu):
            what = "Dask's workers hold an RMM pool on each GPU, and a job cannot use that memory"
            fix = "if it runs out, start with a smaller --rmm-pool-size, or with --no-dask"
            self.reporter.warn(Problem("", what, fix))
        if len(numbers) > 1 and spec.placement == "hosts":
            what = "these jobs reserve no GPU, so they run side by side"
            self.reporter.warn(Problem("", what, "--gpus 1 gives each a GPU of its own"))
        return numbers

    async def find(
        self,
        words: Sequence[str] = (),
        scope: Scope = "current",
        states: Sequence[JobState] | None = None,
        recent: int | None = None,
    ) -> list[JobStatus]:
        """The jobs that the words name, or without any, all. See `JobQuery`."""
        return (await self.listing(words, scope, states, recent))[0]

    async def listing(
        self,
        words: Sequence[str] = (),
        scope: Scope = "current",
        states: Sequence[JobState] | None = None,
        recent: int | None = None,
    ) -> tuple[list[JobStatus], dict[JobState, int]]:
        """As `find`, with the counts of all jobs of the starts in question."""
        record = self.record.previous if scope == "previous" else self.record
        if not record:
            what = f"this machine knows of no earlier start of cluster {self.record.name!r}"
            raise StateError(Problem("--previous", what, "gpulaunch jobs --all"))
        query = JobQuery(
            run=None if scope == "all" else record.run,
            words=list(words),
            states=None if states is None else list(states),
            recent=recent,
        )
        if record.master.label != self.record.master.label:
            async with connect_to(record, Options(), self.reporter) as earlier:
                return await read_jobs(earlier, query, is_over=True)
        jobs, counts = await read_jobs(self.cluster, query, self.record.is_over)
        with ignoring(HostError):  # Without a master, they stay unknown.
            if await settle_unknown(self.cluster, jobs):
                jobs, counts = await read_jobs(self.cluster, query, self.record.is_over)
        await self._learn_hosts([job for job in jobs if job["run"] == self.record.run])
        return jobs, counts

    async def cancel(self, numbers: list[int], grace: float | None = None) -> None:
        """By default, each job gets its own grace."""
        await (await self._coordinator()).cancel_jobs(numbers, grace)

    async def cancel_and_wait(
        self, jobs: Sequence[JobStatus], grace: float | None
    ) -> list[JobStatus]:
        """Cancel the unfinished ones, and return those. A host that is cut off leaves some so."""
        jobs = [job for job in jobs if job["state"] in UNFINISHED]
        if not jobs:
            return []
        await self.cancel([job["id"] for job in jobs], grace)
        longest = max(job["grace"] for job in jobs) if grace is None else grace
        try:
            return await asyncio.wait_for(self.wait(jobs), 2 * longest + timeouts.KILL)
        except TimeoutError:
            return jobs

    async def retry(self, jobs: Sequence[JobStatus], new_code: bool = False) -> list[int]:
        """Queue them again, and the jobs that were cancelled because of them. Returns the numbers.

        Raises StateError if some could not be queued, though the others are.
        """
        await self._update_environment()
        changes: dict[str, Any] = {}
        if new_code:
            if not self.record.sync.directory:
                what = "this cluster has no synced directory, so jobs always run the hosts' files"
                raise StateError(Problem("--new-code", what, "leave it out"))
            self.record.sync.require_here("retry --new-code", self.record.name)
            from gpulaunch.files import code  # Other clusters' commands need not wait.

            snapshot = await code.update_master(self.cluster)
            assert snapshot
            changes = {"code": snapshot.manifest.digest, "git_commit": snapshot.commit}
        coordinator = await self._coordinator()
        queued = []
        refusals = []
        for start in sorted({job["start"] for job in jobs}):
            numbers = [job["id"] for job in jobs if job["start"] == start]
            answer = await coordinator.retry_jobs(start, numbers, changes)
            queued += answer[0]
            refusals += answer[1]
        if refusals:
            what = f"{len(refusals):,} of {plural(len(jobs), 'job')} could not be queued again"
            fix = f"gpulaunch jobs{name_flag(self.record.name)}"
            raise StateError(Problem("", what, fix, tuple(refusals[:_REFUSALS_SHOWN])))
        return queued

    async def watch(
        self, numbers: list[int] | None, is_reader: bool = False
    ) -> AsyncGenerator[JobStatus, None]:
        """These jobs, or all unfinished ones, at every change until they have ended.

        The jobs go on without the master, so that is waited for until --silence-timeout is over.
        """
        unknown: dict[int, JobStatus] = {}
        settling = background(self._keep_settling(unknown))
        patience: Deadline | None = None
        try:
            while True:
                try:
                    changes = (await self._coordinator()).watch_jobs(numbers, is_reader)
                    async with aclosing(changes):
                        async for jobs in changes:
                            patience = None
                            await self._learn_hosts(jobs)
                            for job in jobs:
                                unknown[job["id"]] = job
                                if job["state"] != "unknown":
                                    del unknown[job["id"]]
                                yield job
                    return
                except HostError as error:
                    ended = await self._last_word(error, numbers)
                    if ended is not None:
                        for job in ended:
                            yield job
                        return
                    patience = await self._wait_for_master(error, patience)
        finally:
            settling.cancel()

    async def _last_word(
        self, error: HostError, numbers: list[int] | None
    ) -> list[JobStatus] | None:
        """After a watch has broken off: the jobs if they have ended, or None if they may go on."""
        stored = records.reload(self.record)
        if isinstance(error, LoginError):
            if not stored or stored.is_over or await self.record.login.has_ended():
                raise error
            return None
        answer = await self.cluster.ask()
        if answer.agent == "up" and answer.status and answer.status["state"] == "running":
            # A `resume` may have finished since the error. Only the same agent's second one counts.
            if self._refusing_agent == answer.status["pid"]:
                raise error
            self._refusing_agent = answer.status["pid"]
        if answer.agent != "gone":
            return None
        is_over = not stored or stored.is_over
        query = JobQuery(run=self.record.run, words=[], states=None, recent=0)
        if numbers:
            query |= {"words": [str(number) for number in numbers], "recent": None}
        jobs, counts = await read_jobs(self.cluster, query, is_over)
        states = [job["state"] for job in jobs] if numbers else list(counts)
        return None if set(states).intersection(UNFINISHED) else jobs

    async def _wait_for_master(self, error: HostError, patience: Deadline | None) -> Deadline:
        master = self.record.master.label
        flag = name_flag(self.record.name)
        if not patience:
            patience = Deadline(self.record.silence_timeout)
            self.reporter.warn(Problem(master, f"{error.problems[0].what}; trying again"))
        if not patience.remaining:
            what = (
                f"has been out of reach for {patience.seconds:g} s, so the jobs' ends are unknown"
            )
            fix = f"`gpulaunch status{flag}`; if the cluster has failed, `gpulaunch resume{flag}`"
            raise StateError(Problem(master, what, fix))
        await asyncio.sleep(_RETRY_INTERVAL)
        return patience

    async def _keep_settling(self, unknown: dict[int, JobStatus]) -> None:
        while True:
            await asyncio.sleep(_RETRY_INTERVAL)
            with ignoring(HostError):
                await settle_unknown(self.cluster, list(unknown.values()))

    async def wait(self, jobs: Sequence[JobStatus]) -> list[JobStatus]:
        """Their final statuses, in order. The jobs of an earlier start have all ended."""
        latest = {(job["run"], job["id"]): job for job in jobs}
        numbers = [job["id"] for job in jobs if job["state"] in UNFINISHED]
        if numbers:
            async with aclosing(self.watch(numbers)) as changes:
                latest |= {(job["run"], job["id"]): job async for job in changes}
        return list(latest.values())

    async def wait_for_all(self) -> list[JobStatus]:
        """Wait until no job is unfinished, and return those that did not succeed."""
        async with aclosing(self.watch(None)) as changes:
            async for _ in changes:
                pass
        return await self.find(states=["failed", "cancelled", "lost"])

    async def _learn_hosts(self, jobs: Sequence[JobStatus]) -> None:
        """A job may have run on a host that another command has added since we read the record."""
        attempts = (each for job in jobs for each in (*job["earlier_attempts"], job))
        labels = {process["host"] for each in attempts for process in each["processes"]}
        if labels - {host.label for host in self.record.hosts if host.log_directory}:
            await self.cluster.refresh()

    async def _update_environment(self) -> None:
        if self.record.sync.python:
            from gpulaunch.environments import update  # Other clusters' commands need not wait.

            await update.update_if_changed(self.cluster)

    async def _coordinator(self) -> JobCalls:
        return await self.cluster.agent(JOBS)


def _own_variables(spec: JobSpec) -> set[str]:
    names = {"GPULAUNCH_JOB_ID", "GPULAUNCH_JOB_ATTEMPT"}
    if spec.gpus or spec.per_gpu:
        names.add("CUDA_VISIBLE_DEVICES")
    if spec.has_ranks:
        names |= {"RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
    return names


def is_held_up(job: JobStatus) -> bool:
    """Whether it waits for more than its own start."""
    return not (job["waiting_for"] or "its start").startswith("its start")


def exit_status(job: JobStatus) -> int:
    """What a command that has waited for this job exits with."""
    return 0 if job["state"] == "succeeded" else job["exit_code"] or 1

"""The calls that the coordinator answers about jobs, from controllers and from runners."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...base.rpc import RemoteError
from ...base.text import fold_numbers
from ...cluster.host.agent.workload import AgentServices
from ..calls import RunnerCalls
from ..messages import AttemptReport, JobPage, JobQuery, JobsAssignment, JobsSummary, JobStatus
from ..spec import JobSpec, SpecJson
from . import events as e
from .dispatcher import Dispatcher
from .journal import RECENT
from .submitting import retrial, submission

if TYPE_CHECKING:
    from ...files.host.code import SyncedCode


class QueueService:
    """Answers `JobCalls`."""

    def __init__(
        self, agent: AgentServices, dispatcher: Dispatcher, code: SyncedCode | None
    ) -> None:
        self.dispatcher = dispatcher
        self.state = dispatcher.state
        self.being_removed: list[str] = []
        self.stopping_hosts: set[str] = set()
        self._agent = agent
        self._history = dispatcher.history
        self._code = code

    def open(self, master: str, silence_timeout: float) -> None:
        self.dispatcher.apply(e.Opened(master, silence_timeout))

    def on_commit(self) -> None:
        self.dispatcher.apply(e.Committed(self._agent.is_leased))
        self._stop_if_asked(job.spec for job in self.state.unfinished.values())

    def on_stopping(self, reason: str) -> None:
        self.dispatcher.apply(e.Suspended() if self._agent.ends_alone else e.Stopping(reason))

    async def close(self) -> None:
        if not self._agent.ends_alone:
            self.dispatcher.apply(e.Stopped())
        await self.dispatcher.close()

    async def submit_jobs(self, specs: list[SpecJson]) -> list[int]:
        requests = [self._completed(JobSpec.from_json(each)) for each in specs]
        if self._code:
            snapshots = (each.code for each in requests if each.code)
            is_durable = not all(each.is_attached for each in requests)  # No reader outlasts a cut.
            await self._code.keep_snapshots(snapshots, is_durable)
        event = await submission(self._history, requests)
        numbers = list(range(self.state.last_number + 1, self.state.last_number + 1 + len(specs)))
        await self.dispatcher.commit(event)
        if self.dispatcher.fault and not requests[0].is_attached:
            what = f"the master cannot store the queue: {self.dispatcher.fault}"
            self.dispatcher.apply(e.Cancelled(numbers, what, None))
            raise RemoteError(what, "free some space there; a plain `gpulaunch exec` still runs")
        self._stop_if_asked(requests)
        return numbers

    def _stop_if_asked(self, specs: Iterable[JobSpec]) -> None:
        """The job of a `run --detach` stops its cluster, once that has no more work."""
        if any(spec.stops_cluster for spec in specs):
            self._agent.stop_after_work("its job has ended")

    async def list_jobs(self, query: JobQuery) -> AsyncGenerator[JobPage, None]:
        async with aclosing(self._history.list_jobs(query)) as pages:
            async for page in pages:
                self._blame_the_disk(page["jobs"])
                yield page

    async def watch_jobs(
        self, ids: list[int] | None, is_reader: bool = False
    ) -> AsyncGenerator[list[JobStatus], None]:
        state = self.state
        watchers = self.dispatcher.watchers
        news = set(state.unfinished if ids is None else ids)
        unfinished = set(news)
        watchers.append(news)
        try:
            while unfinished or news:
                await self.dispatcher.changed.wait_for(
                    lambda: news or unfinished <= state.stalled()
                )
                if not news:
                    raise self._stalled_error(unfinished)
                changed = sorted(news if ids is None else news & unfinished)
                news.clear()
                statuses = await self._history.current.statuses(changed)
                unfinished.difference_update(changed)
                unfinished.update(number for number in changed if number in state.unfinished)
                if statuses:
                    yield self._blame_the_disk(statuses)
        finally:
            watchers[:] = [each for each in watchers if each is not news]
            if is_reader and unfinished:
                self.dispatcher.apply(e.ReaderLeft(sorted(unfinished)))

    async def cancel_jobs(self, ids: list[int], grace: float | None) -> None:
        await self.dispatcher.commit(e.Cancelled(ids, "it was cancelled", grace))

    async def retry_jobs(
        self, start: int, ids: list[int], changes: dict[str, Any]
    ) -> tuple[list[int], list[str]]:
        if self._code and changes:
            await self._code.keep_snapshots([changes["code"]])
        event, refusals = await retrial(
            self._history, await self._history.start(start), ids, changes
        )
        await self.dispatcher.commit(event)
        numbers = [job["status"]["id"] for job in event.jobs]
        return [number for number in numbers if number not in self.state.blocked], refusals

    async def lose_host(
        self, host: str, results: list[AttemptReport] | None, is_removed: bool
    ) -> None:
        if is_removed:
            self.dispatcher.runners.pop(host, None)
        if host in self.state.queue.hosts and host not in self.dispatcher.runners:
            await self.dispatcher.commit(e.HostGone(host, results, is_removed))

    async def hosts_that_take_jobs(self) -> list[str]:
        return [label for label, host in self.state.queue.hosts.items() if host.is_open]

    async def close_hosts(self, labels: list[str]) -> AsyncGenerator[list[JobStatus], None]:
        self.being_removed += labels
        self.dispatcher.apply(e.Leaving(labels, True))
        try:
            yield await self._history.current.statuses(self.state.jobs_that_need(labels))
            await asyncio.Future()
        finally:
            for label in labels:
                self.being_removed.remove(label)
            staying = [label for label in labels if label not in self.stopping_hosts]
            self.dispatcher.apply(e.Leaving(staying, False))

    def summary(self) -> JobsSummary:
        state = self.state
        queued = (job for job in state.unfinished.values() if not job.attempt)
        shown = [*state.placed.values(), *itertools.islice(queued, RECENT)]
        shown += itertools.islice(reversed(state.ended.values()), RECENT)
        statuses = self._history.current.statuses_of(sorted(shown, key=lambda job: job.id))
        faults = {label: host.fault for label, host in state.queue.hosts.items() if host.fault}
        if self.dispatcher.fault:
            faults[state.master] = self.dispatcher.fault
        return JobsSummary(
            start=self._history.current.number,
            counts=state.counts(),
            shown=self._blame_the_disk(statuses),
            faults=faults,
            interrupted=state.interrupted or [],
        )

    def _blame_the_disk(self, statuses: list[JobStatus]) -> list[JobStatus]:
        for status in statuses:
            if self.dispatcher.fault and status["waiting_for"] == "its start":
                status["waiting_for"] = f"the master's disk ({self.dispatcher.fault})"
        return statuses

    def _stalled_error(self, numbers: set[int]) -> RemoteError:
        hosts = " ".join(
            label
            for label, host in self.state.queue.hosts.items()
            if host.is_down and not host.is_removed
        )
        what = f"job {fold_numbers(numbers)} cannot end while {hosts} is out of reach"
        fix = f"wait again once it is back, or give it up with `gpulaunch remove {hosts}`"
        return RemoteError(what, fix)

    def _completed(self, spec: JobSpec) -> JobSpec:
        """With the GPUs and the code that it gets by default."""
        if spec.from_jobs and not self._code:
            what = "--from needs a directory for each job, which only a synced cluster has"
            raise RemoteError(what, "use --after, or start the cluster with --sync-dir .")
        if spec.per_gpu and spec.gpus is None:
            spec = replace(spec, gpus=self.state.queue.count_slots(spec.hosts))
        if self._code and not spec.code:
            spec = replace(spec, code=self._code.snapshot)
        return spec


class RunnerSession:
    """Answers the `DispatcherCalls` that come over one connection."""

    def __init__(self, service: QueueService, host: str, runner: RunnerCalls) -> None:
        self._service = service
        self._dispatcher = service.dispatcher
        self._host = host
        self._runner = runner

    async def register(
        self, host: JobsAssignment, agent_id: str, reports: list[AttemptReport]
    ) -> bool:
        known = self._service.state.queue.hosts.get(self._host)
        if known and known.is_removed and known.agent_id == agent_id:
            return False
        self._dispatcher.runners[self._host] = self._runner
        self._service.stopping_hosts.discard(self._host)
        is_leaving = self._host in self._service.being_removed
        self._dispatcher.apply(e.Registered(host, agent_id, reports, is_leaving))
        return True

    async def report_attempt(self, report: AttemptReport) -> None:
        if self._is_current:
            self._dispatcher.apply(e.Reported(self._host, report))

    def report_stopping(self) -> None:
        self._service.stopping_hosts.add(self._host)
        self._dispatcher.apply(e.Leaving([self._host], True))

    def end(self) -> None:
        """The connection was closed, or has fallen silent."""
        if self._is_current:
            del self._dispatcher.runners[self._host]
            self._dispatcher.apply(e.Disconnected(self._host))

    @property
    def _is_current(self) -> bool:
        return self._dispatcher.runners.get(self._host) is self._runner

"""`run`: a cluster that is started for one command, and stopped after it."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import ConnectionPool, run_shielded
from gpulaunch.cluster.lifecycle.leased_cluster import LeasedCluster, leased_cluster
from gpulaunch.cluster.lifecycle.preflight import choose_sync
from gpulaunch.cluster.lifecycle.request import Request, make_request
from gpulaunch.cluster.lifecycle.start import StartResult, require_detaching, start
from gpulaunch.cluster.lifecycle.stop import StopResult, stop_run
from gpulaunch.cluster.state.locks import generate_name
from gpulaunch.cluster.state.record import Record
from gpulaunch.dask.access import watched_access
from gpulaunch.dask.options import DaskOptions
from gpulaunch.errors import InputError, Problem
from gpulaunch.files.get import GetRequest, GetResult, get
from gpulaunch.files.put import PutRequest, put
from gpulaunch.options import OptionSource, flag, is_stated, resolve
from gpulaunch.reporter import Reporter

from .client import JobClient
from .folder import require_same_files
from .foreground import ForegroundJob, Outcome
from .local_command import run_here
from .requests import read_spec
from .streams import Streams


@dataclass(frozen=True)
class RunResult:
    """What became of a `run`."""

    record: Record
    outcome: Outcome
    fetched: GetResult | None = None
    stopped: StopResult = field(default_factory=StopResult)

    @property
    def findings(self) -> int:
        """Memcheck's, in the workers and in the job."""
        of_job = self.outcome.job["findings"] if self.outcome.job else None
        return sum(self.stopped.findings.values()) + (of_job or 0)

    @property
    def problems(self) -> list[Problem]:
        """What could not be fetched, and last why the command did not succeed."""
        unfetched = self.fetched.problems if self.fetched else []
        return [*unfetched, *self.outcome.problems]

    @property
    def exit_status(self) -> int:
        """The command's, or else 1 if a result is missing or memcheck has found something."""
        has_problems = self.findings or (self.fetched and self.fetched.problems)
        return self.outcome.exit_status or int(bool(has_problems))

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.record.name,
            "exit_status": self.exit_status,
            "jobs": [self.outcome.job] if self.outcome.job else [],
            "fetched": self.fetched.as_json() if self.fetched else None,
        }


@dataclass
class Run:
    """One command with a cluster of its own. Making it checks all that needs no host."""

    command: Sequence[object]
    flags: Mapping[str, Any]
    """Those of the job."""
    layers: Sequence[OptionSource]
    reporter: Reporter
    put: Sequence[str] = ()
    get: Sequence[str] = ()
    on_master: bool = False
    detach: bool = False
    replace: bool = False
    on_start: Callable[[StartResult], object] = lambda started: None
    _request: Request = field(init=False)

    def __post_init__(self) -> None:
        options = resolve(self.layers)
        spec = read_spec(self.command, self.flags, options)
        # The cluster has the variables, for all that runs on it.
        spec = replace(spec, env={})
        self._spec = replace(spec, stops_cluster=self.detach, max_wait=options.start_timeout)
        self._is_job = self.detach or self.on_master or spec.placement != "hosts"
        if self.on_master and spec.placement != "hosts":
            what = "is for a Dask client, and cannot go with --gpus, --per-gpu or --per-host"
            raise InputError(Problem("--on-master", what, "leave it out: these run on the hosts"))
        for path in self.put:
            if not os.path.exists(path):
                raise InputError(Problem("--put", f"there is no {path!r} here"))
        if self.detach:
            self._check_detached()
        if self._is_job:
            require_same_files(spec.command, choose_sync(options), None)
        else:
            self._check_local(options.of(DaskOptions).dask)
        layers = [*self.layers, OptionSource({"dask": spec.placement == "hosts"})]
        self._request = make_request(layers, self.reporter, is_held=not self.detach)

    async def run(self, streams: Streams) -> RunResult:
        """Start the cluster, run the command, fetch its results, and always stop."""
        if self.detach:
            return await self._run_detached()
        fetched = None
        async with leased_cluster(self._request, self.reporter, self.replace) as leased:
            self.on_start(leased.started)
            cluster = leased.connection
            await self._put(cluster)
            if self._is_job:
                outcome = await ForegroundJob(JobClient(cluster), self._spec, streams).run()
            else:
                outcome = Outcome(await self._run_client(leased, streams))
            if self.get:
                record = await cluster.try_refresh()
                jobs = [outcome.job["id"]] if outcome.job and record.sync.directory else []
                fetched = await get(cluster, GetRequest(self.get, jobs=jobs))
        return RunResult(cluster.record, outcome, fetched, leased.stopped)

    async def _run_detached(self) -> RunResult:
        """Return once the job is queued, with which the cluster will stop."""
        options = self._request.options
        options = replace(options, name=options.name or generate_name())
        request = replace(self._request, options=options)
        async with ConnectionPool(options, self.reporter.prompter) as pool:
            require_detaching(pool, "run --detach")
            started = await start(pool, request, self.reporter, self.replace)
            cluster = ClusterConnection(pool, started.record, self.reporter)
            try:
                await self._put(cluster)
                client = JobClient(cluster)
                (job,) = await client.find([str(each) for each in await client.submit(self._spec)])
            except BaseException:
                stopping = replace(options, drain=False)
                reason = "its job was refused"
                await run_shielded(stop_run(cluster, stopping, reason))
                raise
        self.on_start(started)
        return RunResult(cluster.record, Outcome(0, job))

    async def _put(self, cluster: ClusterConnection) -> None:
        if self.put:
            await put(cluster, PutRequest(self.put))

    async def _run_client(self, leased: LeasedCluster, streams: Streams) -> int:
        begun = time.monotonic()
        self.reporter.say(f"Client started at {_now()}")
        async with watched_access(leased.connection) as access:
            environment = os.environ | access.environment()
            status = await run_here(self._spec, environment, streams, self.reporter)
        seconds = time.monotonic() - begun
        self.reporter.say(f"Client ended at {_now()}, after {seconds:.1f} s, status {status}")
        return status

    def _check_detached(self) -> None:
        for name in ("drain", "lease"):
            if is_stated(name, self.layers[:1]):
                what = "has no effect with --detach, since the cluster stops when its jobs end"
                raise InputError(Problem(flag(name), what, "let CMD wait for its own tasks"))
        if self.get:
            what = "has no effect with --detach, since this command does not wait"
            raise InputError(Problem("--get", what, "`gpulaunch get` works afterwards"))

    def _check_local(self, has_dask: bool) -> None:
        for_jobs = [flag(name) for name, value in self.flags.items() if value]
        if not has_dask:
            for_jobs.append("--no-dask")
        if for_jobs:
            what = "is for a job, but CMD would run on this machine"
            fix = "add --on-master, --per-gpu, --per-host, --gpus N or --detach"
            raise InputError(Problem(for_jobs[0], what, fix))
        program = self._spec.command[0]
        if not shutil.which(program):
            fix = f"-- python {program}" if program.endswith(".py") else "give its path"
            raise InputError(Problem(program, "is not a program that can be run here", fix))


def _now() -> str:
    return datetime.now().astimezone().isoformat(" ", "seconds")

"""The jobs' part in the life of a cluster."""

from __future__ import annotations

import shlex
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from gpulaunch.base.debug import ignoring
from gpulaunch.base.text import fold_numbers, plural
from gpulaunch.cluster import hooks
from gpulaunch.cluster.connection.cluster import Answer, ClusterConnection
from gpulaunch.cluster.messages import AgentStatus
from gpulaunch.cluster.plan.model import HostPlan
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.record import DamagedRecordError, HostRecord, Record, name_flag
from gpulaunch.cluster.status import Section, Status
from gpulaunch.errors import HostError, Problem, StateError, fold_names, host_problem
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter

from .calls import HISTORY, JOBS
from .gateways import bring_history, collect_results, read_jobs
from .messages import UNFINISHED, JobQuery, JobsSummary, JobState, JobStatus

_STRANDED: dict[JobState, str] = {
    "unknown": "unknown",
    "queued": "waiting",
    "lost": "lost",
}
_JOBS_NAMED = 3
_LONGEST_COMMAND = 60


@dataclass(frozen=True)
class JobsSection(Section):
    """The jobs in a cluster's status."""

    jobs: JobsSummary | None
    """None if the coordinator has not answered."""

    def print(self, status: Status) -> None:
        from .cli.report import print_jobs

        if not (self.jobs and self.jobs["counts"]):
            return
        counts = ", ".join(f"{count:,} {state}" for state, count in self.jobs["counts"].items())
        print(f"\nJobs: {counts}")
        if unfinished := [job for job in self.jobs["shown"] if job["state"] in UNFINISHED]:
            print_jobs(unfinished)

    def problems(self) -> list[Problem]:
        faults = self.jobs["faults"] if self.jobs else {}
        fix = "it is tried again every few seconds; a plain `gpulaunch exec --host` still runs"
        return [host_problem(k, f"cannot start jobs: {why}", fix) for k, why in faults.items()]


class Hooks(hooks.Hooks):
    def tabulate_plan(self, plans: Sequence[HostPlan]) -> list[dict[str, object]]:
        return [
            {
                "Host": plan.label,
                "Address": "{ip} ({interface})".format(**plan.address),
                "GPUs": ",".join(gpu["index"] for gpu in plan.placement.gpus) or None,
                "Ranks": plan.placement.count,
                "Python": plan.probed.facts["python"],
            }
            for plan in plans
        ]

    def fill_record(self, record: Record, options: Options) -> None:
        record.parts["jobs"] = {"start": earlier_starts(record.name)}

    def on_launched(
        self, record: Record, statuses: Mapping[str, AgentStatus], reporter: Reporter
    ) -> None:
        summary = _summary(statuses.get(record.master.label))
        if summary:
            record.parts["jobs"] = {"start": summary["start"]}

    async def equip(self, cluster: ClusterConnection, statuses: Mapping[str, AgentStatus]) -> None:
        record = cluster.record
        previous = cluster.record.previous
        if not previous or record.state != "starting":
            return
        old = previous.master
        new = record.master
        if (old.hostname, _logs_of_name(old)) != (new.hostname, _logs_of_name(new)):
            try:
                await bring_history(cluster, previous)
            except HostError as error:
                what = f"its history of jobs could not be copied: {error.problems[0].what}"
                fix = "once it answers, `gpulaunch jobs --previous` shows those of the last"
                cluster.reporter.warn(host_problem(old.label, what, fix))

    def describe_next_steps(self, record: Record, client_env: str) -> dict[str, str]:
        flag = name_flag(record.name)
        return {"To run a job": f"gpulaunch submit{flag} --per-gpu -- python ddp.py"}

    def add_to_status(self, status: Status, record: Record, answers: Mapping[str, Answer]) -> None:
        master = answers[record.master.label]
        summary = _summary(master.status)
        if summary and master.agent != "up" and status.state == "failed":
            summary = None  # It may be out of date; `describe_stranded` reads the journal.
        status.sections.append(JobsSection(summary))
        if summary and summary["faults"]:
            status.degrade(f"{fold_names(summary['faults'])} cannot start jobs")

    async def describe_stranded(self, cluster: ClusterConnection) -> list[str]:
        query = JobQuery(run=cluster.record.run, words=[], states=list(_STRANDED), recent=None)
        jobs, _ = await read_jobs(cluster, query, is_over=False)
        phrases = []
        for state, words in _STRANDED.items():
            numbers = [job["id"] for job in jobs if job["state"] == state]
            if numbers:
                phrases.append(f"{plural(len(numbers), 'job')} {words} ({fold_numbers(numbers)})")
        return phrases

    async def close_stranded(self, cluster: ClusterConnection, labels: Collection[str]) -> None:
        record = cluster.record
        results = await collect_results(cluster, (h for h in record.members if h.label in labels))
        gateway = await cluster.gateway(HISTORY)
        lost = await gateway.abandon_queue(
            record.run_id, record.master.log_directory or "", results
        )
        if lost:
            what = f"the master's agent was lost, and with it job {fold_numbers(lost)}"
            fix = f"after a start, `gpulaunch retry --previous --failed{name_flag(record.name)}`"
            cluster.reporter.notice(Problem("", what, fix))

    def describe_use(self, status: AgentStatus) -> list[str]:
        summary = _summary(status)
        if not summary:
            orphans = status["parts"].get("orphaned_jobs")
            return [f"still runs job {fold_numbers(orphans)} without its master"] if orphans else []
        phrases = []
        if running := [job for job in summary["shown"] if job["state"] in ("running", "unknown")]:
            phrases.append(f"is running {describe_jobs(running)}")
        if queued := summary["counts"].get("queued"):
            phrases.append(f"has {plural(queued, 'queued job')}")
        return phrases

    @asynccontextmanager
    async def vacating(self, cluster: ClusterConnection, labels: set[str]) -> AsyncIterator[None]:
        queue = await cluster.agent(JOBS)
        async with aclosing(queue.close_hosts(sorted(labels))) as closing:
            if jobs := await anext(closing):
                what = f"nothing was removed, since that would end {describe_jobs(jobs)}"
                words = fold_numbers(job["id"] for job in jobs).replace(",", " ")
                words += name_flag(cluster.record.name)
                fix = f"gpulaunch wait {words}, or gpulaunch cancel {words}"
                raise StateError(Problem("", what, fix))
            yield
            removed = [host for host in cluster.record.hosts if host.label in labels]
            results = await collect_results(cluster, (host for host in removed if host.is_clean))
            for label in labels:
                await queue.lose_host(label, results.get(label), is_removed=True)

    async def drain(self, cluster: ClusterConnection) -> bool:
        """A job may have submitted tasks before it ended."""
        has_waited = False
        async with aclosing((await cluster.agent(JOBS)).watch_jobs(None)) as changes:
            async for jobs in changes:
                if not has_waited:
                    cluster.reporter.notice(Problem("", f"waiting for {describe_jobs(jobs)}"))
                has_waited = True
        return has_waited

    def describe_interrupted(self, status: AgentStatus) -> list[str]:
        summary = _summary(status)
        if not (summary and summary["interrupted"]):
            return []
        numbers = summary["interrupted"]
        jobs = [job for job in summary["shown"] if job["id"] in numbers]
        named = f"jobs {fold_numbers(numbers)}"
        if len(jobs) == len(numbers):
            named = describe_jobs(jobs)
        killed = fold_numbers(job["id"] for job in jobs if job.get("killed"))
        if killed:
            named += f"; it had to kill processes of job {killed}, which outlived the --grace"
        return [named]


def earlier_starts(name: str) -> int:
    """The number of the last start of that name, as far as this machine knows."""
    with ignoring(DamagedRecordError):
        record = records.load(name)
        if record:
            return int(record.parts.get("jobs", {}).get("start", 0))
    return 0


def describe_jobs(jobs: Sequence[JobStatus]) -> str:
    """The first few jobs in words, as in "job 3 (`python train.py` on gpu[1-2])"."""
    named = []
    for job in jobs[:_JOBS_NAMED]:
        line = " ".join(shlex.join(job["command"]).split())
        if len(line) > _LONGEST_COMMAND:
            line = f"{line[:_LONGEST_COMMAND]}..."
        hosts = fold_names(process["host"] for process in job["processes"])
        where = f" on {hosts}" if hosts else ""
        named.append(f"job {job['id']} (`{line}`{where})")
    more = f" and {len(jobs) - len(named):,} more" if len(jobs) > len(named) else ""
    return ", ".join(named) + more


def _logs_of_name(host: HostRecord) -> list[str]:
    return (host.log_directory or "").split("/")[:-2]


def _summary(status: AgentStatus | None) -> JobsSummary | None:
    """Only the coordinator's status has one."""
    summary: JobsSummary | None = status["parts"].get("jobs") if status else None
    return summary

"""`sync`: bringing a running cluster's environment and working directory up to date."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpulaunch.base.text import name_some
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.cluster.connection.record_lock import exclusive_change
from gpulaunch.cluster.state.record import HostRecord
from gpulaunch.environments.update import update_environment
from gpulaunch.errors import HostError, Problem, StateError, fold, host_problem
from gpulaunch.reporter import Reporter

from .code import Snapshot, update_master
from .transfer import code_on


@dataclass(frozen=True)
class SyncResult:
    has_new_environment: bool
    has_new_code: bool

    def describe(self) -> str:
        if self.has_new_environment and self.has_new_code:
            return "The hosts have the new environment and code."
        if self.has_new_environment or self.has_new_code:
            return f"The hosts have the new {'code' if self.has_new_code else 'environment'}."
        return "Nothing has changed."


async def sync(cluster: ClusterConnection) -> SyncResult:
    """Send what has changed. Raises HostError if any host was left behind.

    Running processes keep their environment.
    """
    async with exclusive_change(cluster, "sync") as locked:
        record = locked.record
        code = record.sync.code
        if not (record.sync.python or record.sync.directory):
            what = f"cluster {record.name!r} was started without --sync, --sync-env or --sync-dir"
            fix = "start it afresh with one of them; `restart` sends --upload and --preload again"
            raise StateError(Problem("", what, fix))
        record.sync.require_here("sync", record.name)
        try:
            has_new_environment = bool(record.sync.python) and await update_environment(cluster)
            snapshot = await sync_code(cluster)
            if snapshot:
                snapshot.report(cluster.reporter)
        except BaseException:
            await locked.save_after_failure()
            raise
        await locked.save()
    return SyncResult(has_new_environment, record.sync.code != code)


async def sync_code(cluster: ClusterConnection) -> Snapshot | None:
    """Update the working directory on every host. Changes the record, but does not save it."""
    record = cluster.record
    snapshot = await update_master(cluster) if record.sync.directory else None
    if not snapshot:
        return None
    digest = snapshot.manifest.digest

    async def update(host: HostRecord) -> list[str]:
        return await code_on(await cluster.connect(host), record.run_id).update_code(digest)

    kept, failures = await gather_by_host({host.label: update(host) for host in record.members})
    record.sync = replace(record.sync, code=digest, git_commit=snapshot.commit)
    warn_of_kept_files(kept, cluster.reporter)
    if failures:
        raise HostError(*problems_of(failures))
    return snapshot


def warn_of_kept_files(kept: Mapping[str, list[str]], reporter: Reporter) -> None:
    what = "keeps what your code has written there, in place of the copy from here: {}"
    fix = "`gpulaunch get` fetches it; once it is deleted there, `gpulaunch sync` sends yours"
    problems = (host_problem(k, what.format(name_some(v)), fix) for k, v in kept.items() if v)
    for problem in fold(problems):
        reporter.warn(problem)

"""`--sync-dir`: snapshots of the user's directory. They go to the master, which passes them on."""

from __future__ import annotations

import asyncio
import hashlib
import heapq
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from gpulaunch.base.run_id import RunId
from gpulaunch.base.text import name_some, plural
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.messages import CodeAssignment
from gpulaunch.cluster.plan.model import HostPlan
from gpulaunch.cluster.state.record import Record, SyncSettings
from gpulaunch.environments.project import with_stand_ins
from gpulaunch.errors import HostError, InputError, Problem, StartError
from gpulaunch.options.values import format_size
from gpulaunch.reporter import Reporter

from .calls import FILES
from .host import project
from .transfer import Destination, Transfer, files_on, reading_files
from .tree.ignore import GitIgnore, is_generated
from .tree.manifest import Manifest, make_manifest
from .tree.scan import Scanner, Source, is_within

MOST_BYTES = 2**30
MOST_FILES = 100_000
_LARGEST_NAMED = 5
_MOST_COUNTED = 100_000
_WHEN_FULL = "`gpulaunch clean` frees space there, or choose another --workdir"


@dataclass(frozen=True)
class Snapshot:
    """The synced directory as it is now."""

    directory: str
    manifest: Manifest
    ignored: list[str] = field(default_factory=list)
    """The files and whole directories that Git ignores."""
    commit: str | None = None
    """As `GitIgnore` gives it."""
    scanner: Scanner = field(default_factory=Scanner)

    def report(self, reporter: Reporter) -> None:
        """Say what it holds, and what it does not."""
        what = f"{plural(self.manifest.files, 'file')}, {format_size(self.manifest.size)}"
        count = sum(1 for _ in islice(self._ignored_files(), _MOST_COUNTED))
        if count:
            names = name_some([os.path.relpath(each, self.directory) for each in self.ignored])
            at_least = "at least " if count == _MOST_COUNTED else ""
            what += f"; Git ignores {at_least}{plural(count, 'file')} ({names})"
        reporter.notice(Problem(self.directory, what))
        report_unsent(self.scanner, reporter)

    def _ignored_files(self) -> Iterator[str]:
        for path in self.ignored:
            if os.path.isdir(path) and not os.path.islink(path):
                for _, _, files in os.walk(path):
                    yield from files
            else:
                yield path


def report_unsent(scanner: Scanner, reporter: Reporter) -> None:
    if scanner.kept_links:
        what = "is a link that leads outside, so it works only where the hosts have its target"
        reporter.notice(Problem(name_some(scanner.kept_links), what))
    if scanner.special_files:
        what = "is left out, as it is a socket, a pipe or a device"
        reporter.notice(Problem(name_some(scanner.special_files), what))


async def take_snapshot(settings: SyncSettings) -> Snapshot:
    """Raises InputError, also if the directory is beyond the limits."""
    ignored: list[str] = []
    directory = settings.directory
    assert directory
    real = os.path.realpath(directory)
    packages = [directory + each.removeprefix(real) for each in settings.editable_packages]

    def is_left_out(origin: str, is_directory: bool) -> bool:
        if is_generated(origin, is_directory) or project.is_projects_path(origin):
            return True
        # Building an editable install has put these there, and it does not work without them.
        is_built = origin.endswith((".so", "version.py"))
        if is_built and any(is_within(origin, package) for package in packages):
            return False
        is_ignored = rules.matches(origin, is_directory)
        if is_ignored:
            ignored.append(origin)
        return is_ignored

    with reading_files():
        rules = await asyncio.to_thread(GitIgnore, directory)
        scanner = Scanner(is_left_out, keeps_absolute_links=True)
        sources = scanner.scan(directory)
        if settings.python and not settings.requirements:
            sources = with_stand_ins(sources, directory, settings.python)
        manifest = await make_manifest(_within_limits(sources, directory), directory)
    return Snapshot(directory, manifest, ignored, rules.commit, scanner)


def project_name(directory: str) -> str:
    """What the hosts call the project of a synced directory."""
    name = re.sub(r"[^\w-]+", "_", os.path.basename(directory))[:40]
    return f"{name}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]}"


async def locate_code(
    host: HostConnection, settings: SyncSettings, run: RunId, has_workers: bool
) -> CodeAssignment:
    """Where a host will keep the code. A new cluster has yet to fill in its snapshot."""
    assert settings.directory
    projects = await host.client(FILES).projects_directory(settings.workdir)
    path = Path(projects, project_name(settings.directory))
    return CodeAssignment(
        project=str(path),
        workdir=str(project.work_path(path, run)),
        jobs_directory=str(project.jobs_path(path, run)),
        snapshot=settings.code or "",
        is_used_by_workers=has_workers,
    )


async def send_snapshot(
    master: HostConnection, record: Record, snapshot: Snapshot, reporter: Reporter
) -> None:
    """The master keeps it from then on if its agent runs, and else until `end_transfer`."""
    assert record.master.code
    store = str(project.objects_path(Path(record.master.code["project"])))
    destinations = {master.label: Destination(master, store, _WHEN_FULL)}
    transfer = Transfer(snapshot.manifest, destinations, record.sync, reporter, "Sending the code")
    for error in (await transfer.run()).values():
        raise error


async def send_first_snapshot(cluster: ClusterConnection, plans: Sequence[HostPlan]) -> None:
    """Send a new cluster's master the code. The record and the assignments then name it."""
    record = cluster.record
    assert record.master.code
    master = await cluster.connect()
    snapshot = await take_snapshot(record.sync)
    snapshot.report(cluster.reporter)
    try:
        await master.client(FILES).create_project(record.master.code["project"])
        await send_snapshot(master, record, snapshot, cluster.reporter)
    except HostError as error:
        raise StartError(*error.problems) from None
    digest = snapshot.manifest.digest
    record.sync = replace(record.sync, code=digest, git_commit=snapshot.commit)
    for plan in plans:
        plan.assignment["code"]["snapshot"] = digest


async def update_master(cluster: ClusterConnection) -> Snapshot | None:
    """Send a running cluster's master the code as it is now. The login overlaps the reading."""
    login = asyncio.ensure_future(cluster.connect())
    try:
        snapshot = await current_snapshot(cluster.record.sync, cluster.reporter)
        master = await login
    finally:
        login.cancel()
    if snapshot:
        await send_snapshot(master, cluster.record, snapshot, cluster.reporter)
        await files_on(master).end_transfer()
    return snapshot


async def current_snapshot(settings: SyncSettings, reporter: Reporter) -> Snapshot | None:
    """For a running cluster. None without a synced directory, as on another controller."""
    if settings.directory and (settings.elsewhere or not os.path.isdir(settings.directory)):
        where = f"on {settings.elsewhere}" if settings.elsewhere else "not on this machine"
        what = f"is {where}, so the code is that of the last `sync` or `restart`"
        reporter.warn(Problem(settings.directory, what))
    elif settings.directory:
        return await take_snapshot(settings)
    return None


def _within_limits(sources: Iterator[Source], directory: str) -> Iterator[Source]:
    """Nothing is read before all is known to fit."""
    found = list(islice(sources, MOST_FILES + 1))
    size = sum(source.size for source in found)
    if len(found) > MOST_FILES or size > MOST_BYTES:
        largest = heapq.nlargest(_LARGEST_NAMED, found, key=lambda source: source.size)
        evidence = tuple(f"{format_size(each.size):>9}  {each.path}" for each in largest)
        has = f"over {MOST_FILES:,} files" if len(found) > MOST_FILES else format_size(size)
        limits = f"{format_size(MOST_BYTES)} and {MOST_FILES:,} files"
        what = f"has {has}, but synced code is limited to {limits}; the largest files are:"
        fix = "list the data in .gitignore, and send it with `gpulaunch put`"
        raise InputError(Problem(directory, what, fix, evidence))
    yield from found

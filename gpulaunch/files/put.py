"""`put`: making the hosts' copy of some files equal to this machine's."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from gpulaunch.base.text import format_size, name_some, plural
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.cluster.connection.record_lock import lock_record
from gpulaunch.cluster.state.record import HostRecord, name_flag
from gpulaunch.cluster.state.selection import select_hosts
from gpulaunch.errors import Error, HostError, InputError, Problem, fold, fold_names, host_problem
from gpulaunch.mounts.calls import SHARING
from gpulaunch.mounts.sharing import share

from .code import report_unsent
from .host import project
from .messages import INCOMING, MOST_FILES, OWN_FOLDER, PutLayer, PutReport, PutTarget
from .transfer import Destination, Transfer, code_on, reading_files
from .tree.manifest import Manifest, make_manifest
from .tree.scan import Scanner, Source, is_within

_PUTS = "puts"
"""The part of the record that has the plain copies."""
_MOST_REMEMBERED = 100
_WHEN_FULL = "free some space there, and `put` again, which goes on where this one ended"


@dataclass(frozen=True)
class PutRequest:
    paths: Sequence[str]
    to: str | None = None
    """A directory of the hosts for a plain copy, in place of the project."""
    hosts: Sequence[str] = ()
    """None named means all."""
    overwrite: bool = False


@dataclass
class PutResult:
    """These are the keys of `put --json`."""

    paths: list[str]
    """As the hosts have them, relative to the project or to `directory`."""
    directory: str | None = None
    hosts: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    """Those of the paths that are in a shared directory, and so on the master alone."""
    files: int = 0
    size: int = 0
    sent: int = 0
    """The bytes that have left this machine."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> str:
        content = f"{plural(self.files, 'file')}, {format_size(self.size)}"
        where = f" into {self.directory}" if self.directory else ""
        text = f"Put {name_some(self.paths)} ({content}){where} on {fold_names(self.hosts)}"
        text += f"; sent {format_size(self.sent)}."
        if self.shared:
            text += f" All jobs share {name_some(self.shared)}, and may write there."
        return text


async def put(cluster: ClusterConnection, request: PutRequest) -> PutResult:
    """Raises HostError if any host has failed. The others have the files then."""
    if not (request.paths and all(request.paths)) or request.to == "":
        raise InputError(Problem("", "a path is empty", "see whether a variable is unset"))
    hosts = cluster.record.members
    if request.hosts:
        hosts = select_hosts(hosts, request.hosts, "--host")
    work = _Put(cluster, hosts, request)
    await work.run()
    if work.failures:
        raise HostError(*problems_of(work.failures))
    return work.result


async def provide_put_data(cluster: ClusterConnection, hosts: Sequence[HostRecord]) -> None:
    """Give hosts that have joined the cluster what was put. This only warns if it cannot."""
    record = cluster.record
    if record.sync.directory:
        for problem in fold(problems_of(await _update_put_data(cluster, hosts))):
            cluster.reporter.warn(problem)
    for earlier in record.parts.get(_PUTS, []):
        request = PutRequest(list(earlier["origins"].values()), earlier["to"])
        work = _Put(cluster, hosts, request)
        try:
            await work.repeat(earlier["origins"], earlier["manifest"])
            problems = problems_of(work.failures)
        except InputError as error:
            problems = list(error.problems)
        for problem in fold(problems):
            cluster.reporter.warn(problem)
        if problems:
            what = f"lacks {name_some(list(earlier['origins']))}, which the other hosts were put"
            labels = fold_names(work.failures or [host.label for host in hosts])
            fix = f"gpulaunch put PATH{name_flag(record.name)}"
            cluster.reporter.warn(Problem(labels, what, fix))


class _Put:
    """One `put`. A host that fails is left out from then on."""

    def __init__(
        self, cluster: ClusterConnection, hosts: Sequence[HostRecord], request: PutRequest
    ) -> None:
        self.result = PutResult([], request.to)
        self.failures: dict[str, Error] = {}
        self._cluster = cluster
        self._hosts = hosts
        self._request = request

    async def run(self) -> None:
        record = self._cluster.record
        request = self._request
        if request.to:
            origins = names_on_hosts(request.paths, tops=[])
        else:
            origins = names_on_hosts(request.paths, [record.sync.directory, os.getcwd()])
        self.result.paths = list(origins)
        if not request.to:
            origins = await self._put_shared(origins)
        if not origins:
            return
        manifest = await self._read(origins)
        if record.master.code and not request.to:
            await self._put_in_project(origins, manifest)
        else:
            await self._put_plain(origins, manifest)
            await self._remember(origins, manifest)

    async def repeat(self, origins: dict[str, str], digest: str) -> None:
        """Do an earlier `put` again. Raises InputError unless this machine has the same files."""
        manifest = await self._read(origins)
        if manifest.digest != digest:
            raise InputError(Problem(name_some(self._request.paths), "has changed since its `put`"))
        await self._put_plain(origins, manifest)

    async def _read(self, origins: dict[str, str]) -> Manifest:
        def is_left_out(origin: str, is_directory: bool) -> bool:
            name = os.path.basename(origin)
            return name == OWN_FOLDER or name.startswith(INCOMING)

        scanner = Scanner(is_left_out, keeps_absolute_links=True)
        with reading_files():
            manifest = await make_manifest(_sources(origins, scanner), origins, keeps_times=True)
        report_unsent(scanner, self._cluster.reporter)
        self.result.files += manifest.files
        self.result.size += manifest.size
        return manifest

    async def _put_shared(self, origins: dict[str, str]) -> dict[str, str]:
        """Add to shared directories, and share empty ones. Returns the other origins."""
        cluster = self._cluster
        master = self._cluster.record.master
        names = await (await cluster.agent(SHARING)).list_shared()
        empty = [
            name
            for name, path in origins.items()
            if _is_empty_directory(path) and not any(is_within(name, each) for each in names)
        ]
        if empty and not self._request.hosts:
            await share(cluster, empty)
            names += empty
            if master.code:
                await code_on(await cluster.connect(), cluster.record.run_id).change_put_data(
                    [], empty
                )
        for name, path in origins.items():
            inner = [each for each in names if is_within(each, name) and each != name]
            if inner:
                what = f"holds the shared directory {inner[0]}"
                raise InputError(Problem(path, what, "put its other parts one by one"))
        shared = {k: v for k, v in origins.items() if any(is_within(k, each) for each in names)}
        if shared:
            directory = master.workdir or "~"
            if master.code:
                directory = str(project.shared_path(Path(master.code["project"])))
            target = self._target(directory, shared, removes=False)
            await self._install([master], await self._read(shared), {master.label: target})
            self.result.shared = list(shared)
        return {name: path for name, path in origins.items() if name not in shared}

    async def _put_in_project(self, origins: dict[str, str], manifest: Manifest) -> None:
        """As a new version, which the jobs get that start from now on."""
        cluster = self._cluster
        connections = await self._connect(self._hosts)
        stores = {
            host.label: Destination(
                connections[host.label],
                str(project.put_path(Path(host.code["project"])) / "objects"),
                _WHEN_FULL,
            )
            for host in self._hosts
            if host.code and host.label in connections
        }
        await self._send(manifest, stores)
        only = [host.label for host in self._hosts] if self._request.hosts else None
        # Any other host that has failed fetches it from the master, once a job needs it there.
        if self.failures and (only or cluster.record.master.label in self.failures):
            what = f"jobs see {name_some(list(origins))} as it was before this `put`"
            raise HostError(*problems_of(self.failures), Problem("", what))
        now = time.time()
        layers = [PutLayer(name=k, manifest=manifest.digest, hosts=only, time=now) for k in origins]
        await code_on(await cluster.connect(), cluster.record.run_id).change_put_data(layers, [])
        stores = {k: each for k, each in stores.items() if k not in self.failures}
        await gather_by_host({k: each.calls.end_transfer() for k, each in stores.items()})
        others = [host for host in cluster.record.members if host.label not in self.failures]
        self.failures |= await _update_put_data(cluster, others)
        self.result.hosts = list(stores)

    async def _put_plain(self, origins: dict[str, str], manifest: Manifest) -> None:
        to = self._request.to
        if to and is_within(to, str(Path.home())):  # The user's shell has expanded a `~`.
            to = os.path.join("~", os.path.relpath(to, Path.home()))
        users = None if to else await self._running_jobs()
        targets = {
            host.label: self._target(to or host.workdir or "~", origins, not to, users)
            for host in self._hosts
        }
        await self._install(self._hosts, manifest, targets)

    def _target(
        self, directory: str, origins: dict[str, str], removes: bool, users: str | None = None
    ) -> PutTarget:
        return PutTarget(
            directory=directory,
            names=list(origins),
            removes=removes,
            overwrite=self._request.overwrite,
            users=users,
        )

    async def _running_jobs(self) -> str | None:
        """In words, those on our hosts. Without a project they all read the one copy."""
        status = (await self._cluster.ask()).status
        if not status:
            return None
        labels = {host.label for host in self._hosts}
        numbers = [
            str(job["id"])
            for job in status["parts"]["jobs"]["shown"]
            if job["state"] == "running" and any(p["host"] in labels for p in job["processes"])
        ]
        return f"job {name_some(numbers)}" if numbers else None

    async def _install(
        self, hosts: Sequence[HostRecord], manifest: Manifest, targets: dict[str, PutTarget]
    ) -> None:
        connections = await self._connect(hosts)
        stores = {k: Destination(each, targets[k], _WHEN_FULL) for k, each in connections.items()}
        await self._send(manifest, stores)
        arrived = {k: each for k, each in stores.items() if k not in self.failures}
        reports, late = await gather_by_host({k: v.calls.install_put() for k, v in arrived.items()})
        self.failures |= late
        self.result.hosts = list(reports)
        for problem in fold(_changes(reports)):
            self._cluster.reporter.notice(problem)
        directories = {report["directory"] for report in reports.values()}
        if self._request.to and len(directories) == 1:
            (self.result.directory,) = directories

    async def _connect(self, hosts: Sequence[HostRecord]) -> dict[str, HostConnection]:
        logins = {host.label: self._cluster.connect(host) for host in hosts}
        connections, failures = await gather_by_host(logins)
        self.failures |= failures
        return connections

    async def _send(self, manifest: Manifest, stores: dict[str, Destination]) -> None:
        settings = self._cluster.record.sync
        reporter = self._cluster.reporter
        transfer = Transfer(manifest, stores, settings, reporter, "Sending files")
        self.failures |= await transfer.run()
        self.result.sent += transfer.sent

    async def _remember(self, origins: dict[str, str], manifest: Manifest) -> None:
        """For hosts that are added later. A project's data needs no note: its master has it."""
        note = {"origins": origins, "to": self._request.to, "manifest": manifest.digest}
        if (
            self._request.hosts
            or self.failures
            or note in self._cluster.record.parts.get(_PUTS, [])
        ):
            return
        async with lock_record(self._cluster, "put") as locked:
            others = [
                each
                for each in locked.record.parts.get(_PUTS, [])
                if each["to"] != note["to"] or not each["origins"].keys() <= origins.keys()
            ]
            locked.record.parts[_PUTS] = [*others, note][-_MOST_REMEMBERED:]
            await locked.save()


def names_on_hosts(paths: Sequence[str], tops: Sequence[str | None]) -> dict[str, str]:
    """The absolute paths by their names on the hosts.

    One that is below one of `tops` keeps its path from the first such. Any other keeps its last
    part.
    """
    origins: dict[str, str] = {}
    for path in sorted(os.path.abspath(os.path.expanduser(each)) for each in paths):
        above = (top for top in tops if top and is_within(path, top))
        name = os.path.relpath(path, next(above, os.path.dirname(path)))
        if name == ".":
            fix = "name what is in it, or start with --sync-dir"
            raise InputError(Problem(path, "would be the working directory itself", fix))
        other = next((k for k in origins if is_within(name, k) or is_within(k, name)), None)
        if other is None:
            origins[name] = path
        elif origins[other] + name.removeprefix(other) != path:
            what = f"would take the place of {origins[other]}"
            raise InputError(Problem(path, what, "put them from a directory that holds both"))
    return origins


async def _update_put_data(
    cluster: ClusterConnection, hosts: Sequence[HostRecord]
) -> dict[str, Error]:
    """Have these hosts follow the master's listing. Returns those that have failed."""
    run = cluster.record.run_id

    async def update(host: HostRecord) -> list[str]:
        return await code_on(await cluster.connect(host), run).update_put_data()

    newer, failures = await gather_by_host({host.label: update(host) for host in hosts})
    outdated = sorted({name for names in newer.values() for name in names})
    if outdated:
        await code_on(await cluster.connect(), run).change_put_data([], outdated)
        what = f"was put a later {name_some(outdated)} than the master, so jobs get neither"
        labels = fold_names(label for label, names in newer.items() if names)
        cluster.reporter.warn(Problem(labels, what, "`gpulaunch put` it again"))
        _, failures = await gather_by_host({h.label: update(h) for h in cluster.record.members})
    return failures


def _is_empty_directory(path: str) -> bool:
    with reading_files():
        return os.path.isdir(path) and not os.listdir(path)


def _changes(reports: dict[str, PutReport]) -> Iterator[Problem]:
    for label, report in reports.items():
        if report["replaced"] or report["removed"]:
            what = f"{plural(report['replaced'], 'path')} replaced, {report['removed']:,} removed"
            yield host_problem(label, what)
        if report["kept"]:
            what = f"also has {name_some(report['kept'])}, which `put` did not send, so it stays"
            yield host_problem(label, what, "--overwrite removes it")


def _parents(origins: dict[str, str]) -> list[Source]:
    """The directories above the names. A private one may be all that protects what is in it."""
    modes: dict[str, int] = {}
    for name, path in origins.items():
        for above, origin in zip(Path(name).parents[:-1], Path(path).parents, strict=False):
            modes[str(above)] = origin.stat().st_mode & 0o777
    return [Source(name, "directory", mode=mode) for name, mode in sorted(modes.items())]


def _sources(origins: dict[str, str], scanner: Scanner) -> Iterator[Source]:
    sources = (source for name, path in origins.items() for source in scanner.scan(path, name))
    for count, source in enumerate(chain(_parents(origins), sources)):
        if count == MOST_FILES:
            what = f"one `put` is limited to {MOST_FILES:,} files"
            raise InputError(Problem("", what, "put them in parts, or pack them with tar first"))
        yield source

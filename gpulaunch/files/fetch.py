"""Downloading the files that `get` has found, but for those that are here already."""

from __future__ import annotations

import asyncio
import shutil
import stat
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, closing
from itertools import count

from gpulaunch.base.debug import ignoring
from gpulaunch.base.rpc import describe_os_error
from gpulaunch.base.text import format_size, name_some
from gpulaunch.base.waiting import together
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.errors import Error, Problem, host_problem

from . import merge
from .host.batches import unpack
from .host.disk import parents_of
from .host.manifest import digest_of_file
from .host.outputs import read_each
from .local_target import Arrival, LocalTarget
from .merge import Candidate
from .transfer import connect_directly, files_on

_HOSTS_AT_ONCE = 6
_WORTH_A_BAR = 2**20


class Fetch:
    """One `get`'s downloads. A file that fails adds a problem, and the others go on."""

    def __init__(self, cluster: ClusterConnection, target: LocalTarget) -> None:
        self.problems: list[Problem] = []
        self._connections = cluster.pool.connections
        self._reporter = cluster.reporter
        self._settings = cluster.record.sync
        self._target = target
        self._done = 0
        self._total = 0

    async def run(self, names: dict[str, list[Candidate]]) -> list[Arrival]:
        """Returns what is ready to be given its name."""
        names = {name: list(filter(self._accepts, group)) for name, group in names.items()}
        await self._hash(each for group in names.values() for each in merge.needs_digests(group))
        arrivals = self._named({name: group for name, group in names.items() if group})
        files = [each for each in arrivals if each.candidate.is_plain]
        await self._mark_present(files)
        hosts: dict[str, list[Arrival]] = {}
        for each in files:
            if not each.is_present:
                hosts.setdefault(each.candidate.host, []).append(each)
                self._total += each.candidate.file["size"]
        self._require_room()
        turn = asyncio.Semaphore(_HOSTS_AT_ONCE)

        async def download(host: str) -> None:
            async with turn:
                await self._connections[host].call_with_heartbeat(self._read(host, hosts[host]))
                await self._report_changes(host, hosts[host])

        _, failures = await gather_by_host({host: download(host) for host in hosts})
        self.problems += problems_of(failures)
        return [a for a in arrivals if a.staged or a.is_present or not a.candidate.is_plain]

    def _accepts(self, candidate: Candidate) -> bool:
        file = candidate.file
        if not merge.is_safe_name(file["name"]):
            why = "its name would lead elsewhere"
        elif not (candidate.is_plain or candidate.is_directory or stat.S_ISLNK(file["mode"])):
            what = f"{file['source']} is left out, as it is a socket, a pipe or a device"
            self._reporter.notice(host_problem(candidate.host, what))
            return False
        elif not file["is_readable"]:
            why = "you may not read it"
        else:
            return True
        self.problems.append(host_problem(candidate.host, f"{file['source']} is left out: {why}"))
        return False

    def _named(self, names: dict[str, list[Candidate]]) -> list[Arrival]:
        """Where hosts differ on a file, none of them gets its plain name."""
        folders = {folder for name in names for folder in parents_of(name)}
        taken = names.keys() | folders
        arrivals: list[Arrival] = []
        contested: list[str] = []
        for name, group in names.items():
            versions = merge.distinct_versions(group)
            for each in versions:
                if each.is_directory or (len(versions) == 1 and name not in folders):
                    arrivals.append(Arrival(name, each))
                    continue
                others = (merge.name_with_host(name, each.host, number) for number in count(1))
                other = next(other for other in others if other not in taken)
                taken.add(other)
                contested.append(other)
                arrivals.append(Arrival(other, each))
        if contested:
            what = f"the hosts differ, so their names are in those of {name_some(contested, 6)}"
            self.problems.append(Problem("", what, "--by-host keeps them apart; --host takes one"))
        return arrivals

    async def _hash(self, candidates: Iterable[Candidate]) -> None:
        """Where a host fails, its files count as different, and fetching them tells the user."""
        hosts: dict[str, list[Candidate]] = {}
        for each in candidates:
            if not each.digest:
                hosts.setdefault(each.host, []).append(each)

        async def hash_on(host: str) -> None:
            paths = [each.file["source"] for each in hosts[host]]
            digests = await files_on(self._connections[host]).hash_files(paths)
            for each, digest in zip(hosts[host], digests, strict=True):
                each.digest = digest

        await gather_by_host({host: hash_on(host) for host in hosts})

    async def _mark_present(self, files: list[Arrival]) -> None:
        """By their content. Times prove nothing, and a wrong guess would lose a result."""
        alike = [each for each in files if self._target.has_one_like(each)]
        paths = [self._target.path(each.name) for each in alike]
        _, digests = await asyncio.gather(
            self._hash(each.candidate for each in alike),
            asyncio.to_thread(read_each, digest_of_file, paths),
        )
        for each, digest in zip(alike, digests, strict=True):
            each.is_present = bool(digest) and digest == each.candidate.digest

    def _require_room(self) -> None:
        free = shutil.disk_usage(self._target.directory).free
        if free < self._total:
            what = f"has {format_size(free)} free, but {format_size(self._total)} are needed"
            raise Error(Problem(self._target.directory, what, "choose another with --to"))

    async def _read(self, host: str, files: list[Arrival]) -> None:
        """Over a direct connection if there is one. What that has not brought comes through SSH."""
        calls = files_on(self._connections[host])
        size = sum(each.candidate.file["size"] for each in files)
        connection = await connect_directly(calls, self._settings, size)
        if connection:

            async def receive() -> None:
                with closing(connection), ignoring(ConnectionError):
                    await self._store(connection.batches(), files)

            await together(calls.send_directly(_sources(files)), receive())
        rest = [each for each in files if not each.staged]
        if rest:
            await self._store(calls.read_files(_sources(rest)), rest)

    async def _store(self, batches: AsyncGenerator[bytes, None], files: list[Arrival]) -> None:
        drafts: dict[str, str] = {}
        async with aclosing(batches):
            async for batch in batches:
                try:
                    self._done += await asyncio.to_thread(self._write, batch, files, drafts)
                except OSError as error:
                    what = f"nothing was fetched: {describe_os_error(error)}"
                    raise Error(Problem(self._target.directory, what)) from None
                if self._total > _WORTH_A_BAR:
                    done = min(self._done, self._total)
                    self._reporter.transfer("Fetching files", done, self._total)

    def _write(self, batch: bytes, files: list[Arrival], drafts: dict[str, str]) -> int:
        """Returns the bytes of its files."""
        size = 0
        for piece in unpack(batch):
            if not piece.offset:
                drafts[piece.key] = self._target.new_draft()
            with open(drafts[piece.key], "ab") as draft:
                size += draft.write(piece.data)
            if piece.is_last:
                arrival = files[int(piece.key)]
                arrival.staged = drafts.pop(piece.key)
        return size

    async def _report_changes(self, host: str, arrivals: list[Arrival]) -> None:
        """A job that still runs may have removed or rewritten files since they were listed."""
        files = [each.candidate.file for each in arrivals]
        times = await files_on(self._connections[host]).modification_times(_sources(arrivals))
        gone = [each.candidate.file["source"] for each in arrivals if not each.staged]
        if gone:
            what = f"{name_some(gone)} is left out: it was removed meanwhile"
            self.problems.append(host_problem(host, what))
        changed = [
            file["source"]
            for file, time in zip(files, times, strict=True)
            if time not in (None, file["modified"])
        ]
        if changed:
            what = f"{name_some(changed)} changed while it was fetched, so it may be incomplete"
            self.problems.append(host_problem(host, what, "get it again once it has been written"))


def _sources(arrivals: list[Arrival]) -> list[str]:
    return [each.candidate.file["source"] for each in arrivals]

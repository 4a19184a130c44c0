"""A project inside an agent: the workers' directory, and a directory for each job.

A controller sends a *snapshot*, one version of the code, to the master alone. The other agents
fetch it from there when they need it, and likewise any data that was put and that they lack. So a
queued job needs no controller.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...base import locks
from ...base.debug import ignoring
from ...base.rpc import RemoteError
from ...base.waiting import background
from ...cluster.host.agent.coordinator import Coordinator, CoordinatorLink
from ...cluster.host.rundir import sync_to_disk
from ...cluster.messages import CodeAssignment
from ..calls import CODE_SOURCE, CodeSourceCalls
from ..messages import Place, PutLayer, PutListing, StoreName
from . import disk, project
from .checkout import Checkout
from .job_files import JobFileCopy, origin_of
from .manifest import Entry
from .put_data import PutData
from .source import CodeSource, WrittenFiles
from .store import ObjectStore, ObjectWriter

T = TypeVar("T")

_SPARES_LINGER = 10.0
"""Seconds after the last job's end, after which a single spare copy of the code is enough."""


class SyncedCode:
    """Answers `CodeCalls`. Its methods raise RemoteError or OSError."""

    def __init__(self, link: CoordinatorLink, host: str, assignment: CodeAssignment) -> None:
        self.snapshot = assignment["snapshot"]
        """The cluster's, which a job gets unless it names its own."""
        self.workdir_snapshot = self.snapshot
        self.kept: list[str] = []
        """Where the user's code has written over the code in the workers' directory."""
        self.links: dict[str, Path] = {}
        """By name, what all directories lead to besides the data that was put."""
        self.project = Path(assignment["project"])
        self._link = link
        self._assignment = assignment
        self._jobs_directory = Path(assignment["jobs_directory"])
        self._work = Checkout(Path(assignment["workdir"]))
        self._store = ObjectStore(project.objects_path(self.project))
        self._put = PutData(self.project, host)
        self.written = WrittenFiles()
        """Answers `JobFileCalls` about this host."""
        self.source: CodeSource | None = None
        """On the master, it answers `CodeSourceCalls`."""
        if isinstance(link, Coordinator):
            self.source = CodeSource(link, host, self._store, self._put)
        self._jobs: dict[int, Checkout] = {}
        self._data: dict[int | None, PutListing] = {}
        """What each open job sees of what was put. None stands for the workers."""
        self._whole_snapshots: set[str] = set()
        self._spares: list[Checkout] = []
        self._trimming: asyncio.Task[None] | None = None
        self._in_use = ExitStack()
        self._one_at_a_time = asyncio.Lock()

    @property
    def cluster_directory(self) -> str:
        """It holds the workers' directory and those of the jobs."""
        return str(self._work.directory.parent)

    @property
    def is_used_by_workers(self) -> bool:
        return self._assignment["is_used_by_workers"]

    def job_directory(self, job: int) -> Path:
        return self._jobs_directory / str(job)

    async def open(self) -> None:
        await asyncio.to_thread(self._open)
        await self.update_workdir(self.snapshot)

    async def close(self) -> bool:
        """Remove our copies. Returns whether the cluster's name has results here, of any start."""
        if self._trimming:
            self._trimming.cancel()
        return await self._in_turn(self._close)

    # For a controller

    async def update_code(self, snapshot: str) -> list[str]:
        await self._fetch_code(snapshot)
        self.snapshot = snapshot
        if not self.is_used_by_workers:
            await self.update_workdir(snapshot)
        return self.kept

    async def change_put_data(self, add: list[PutLayer], forget: list[str]) -> None:
        await asyncio.to_thread(self._put.change_listing, add, forget)

    async def update_put_data(self) -> list[str]:
        listing = await self._master().put_listing(None)
        if not (listing or self._data.get(None)):
            return []
        newer = await asyncio.to_thread(self._put.adopt_listing, listing)
        await self._provide_data(None, {k: v for k, v in listing.items() if k not in newer})
        await self.update_workdir()
        await self._release_data()
        return newer

    # For the workers

    async def update_workdir(self, snapshot: str | None = None) -> None:
        """Make their directory this version of the code, or only bring its links up to date."""

        def update() -> None:
            self.workdir_snapshot = snapshot or self.workdir_snapshot
            self.kept = self._check_out(self._work, self.workdir_snapshot, None)
            self._work.set_writable(not self.is_used_by_workers)

        await self._fetch_code(snapshot or self.workdir_snapshot)
        await self._in_turn(update)

    async def entries(self, snapshot: str) -> list[Entry]:
        return await asyncio.to_thread(list, self._store.entries(snapshot))

    # For jobs

    async def open_job(self, job: int, snapshot: str, directory: str | None = None) -> str:
        """Make the job's directory, or bring its code back. Returns its path.

        `directory` is another job's. While that one is open, it is shared just as it is.
        """
        path = Path(directory) if directory else self.job_directory(job)
        users = [other for other, each in self._jobs.items() if each.directory == path]
        checkout = self._jobs[job] = self._jobs[users[0]] if users else Checkout(path)
        if directory and users:
            self._data[job] = self._data.get(users[0], {})
            return directory
        await self.open_data(job)
        await self._fetch_code(snapshot)
        await self._in_turn(partial(self._check_out, checkout, snapshot, job))
        return str(checkout.directory)

    async def open_data(self, job: int) -> None:
        """Have what was put at hand for a job. That is all, where it sees another's directory."""
        await self._provide_data(job, await self._master().put_listing(job))

    async def changed_data(self, job: int) -> list[str]:
        """The paths that were put, and that a job has written to although they are read-only."""
        listing = self._data.get(job, {})
        return [k for k in listing if not await asyncio.to_thread(self._put.is_intact, listing[k])]

    async def close_job(self, job: int) -> None:
        """Leave only what the job wrote. Its copy of the code serves the next job."""
        checkout = self._jobs.pop(job, None)
        if checkout and all(each is not checkout for each in self._jobs.values()):
            with ignoring(OSError):
                await self._in_turn(partial(self._hand_on, checkout))
            if self._trimming:
                self._trimming.cancel()
            self._trimming = background(self._trim_spares())
        if self._data.pop(job, None):
            await self._release_data()

    async def copy_job_files(
        self, job: int, host: str, directory: str, is_move: bool = False
    ) -> None:
        """Copy what was written in a host's job directory into an open job's."""
        place = Place(directory=directory, path="", is_checkout=True)
        await JobFileCopy(self._master(), host, place, self._jobs[job], is_move).run("")

    async def copy_input(
        self, job: int, host: str, directories: Mapping[str, str], path: str, into: str
    ) -> int:
        """Copy one host's part of a result that is in these directories, by host.

        A later attempt keeps what an earlier one has got whole.
        """
        checkout = self._jobs[job]
        origins = {label: origin_of(label, each, path) for label, each in directories.items()}
        copied = await asyncio.to_thread(checkout.read_note, "inputs")
        if origins[host] not in copied:
            place = Place(directory=directories[host], path=path, is_checkout=True)
            copy = JobFileCopy(self._master(), host, place, checkout, is_move=False)
            copied[origins[host]] = await copy.run(into, origins.values())
            await asyncio.to_thread(checkout.write_note, "inputs", copied)
        return int(copied[origins[host]])

    # On the master

    async def keep_snapshots(self, snapshots: Iterable[str], is_durable: bool = True) -> None:
        """Make these outlast a stop and, if they are to be durable, a power cut."""
        notes = self._jobs_directory / project.SNAPSHOTS
        names = set(snapshots)

        def keep() -> None:
            notes.mkdir(exist_ok=True)
            for name in names:
                (notes / name).touch()
            if is_durable:
                self._store.make_durable()
                sync_to_disk(notes)

        with ignoring(OSError):  # On a full disk, an `exec` must still run.
            await asyncio.to_thread(keep)

    def forget_ended_jobs(self, unfinished: Container[int]) -> None:
        """A job that is retried after its end gets the data of that day."""
        if self.source and self.source.forget_ended_jobs(unfinished):
            background(self._release_data())

    # Helpers

    def _master(self) -> CodeSourceCalls:
        if isinstance(self._link, Coordinator):
            assert self.source
            return self.source
        if not self._link.peer:
            raise ConnectionError("the master is out of reach")
        return CODE_SOURCE.client(self._link.peer)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        """Run it in a thread. That cannot be cancelled, so it keeps its turn until it has ended."""

        async def run() -> T:
            async with self._one_at_a_time:
                return await asyncio.to_thread(work)

        return await asyncio.shield(run())

    async def _fetch_code(self, snapshot: str) -> None:
        if snapshot not in self._whole_snapshots:
            absent = RemoteError("the master no longer has this code", "submit it anew")
            await self._fetch("code", partial(self._store.missing, snapshot), absent)
            self._whole_snapshots.add(snapshot)

    async def _provide_data(self, user: int | None, listing: PutListing) -> None:
        self._data[user] = listing
        for name, layers in listing.items():
            while not await self._in_turn(partial(self._put.hold, layers)):
                what = f"{name}, which was put, is no longer whole here or on the master"
                absent = RemoteError(what, "`gpulaunch put` it again")
                await asyncio.to_thread(self._put.store.create)
                with await asyncio.to_thread(locks.mark_in_use, self._put.store.directory):
                    await self._fetch("put", partial(self._put.missing, layers), absent)
                    await asyncio.to_thread(self._put.build, layers)

    async def _fetch(
        self, name: StoreName, find_missing: Callable[[], dict[str, int]], absent: RemoteError
    ) -> None:
        store = self._store if name == "code" else self._put.store
        while missing := await asyncio.to_thread(find_missing):
            if self.source:
                raise absent
            store.require_room(sum(missing.values()), "`gpulaunch clean` frees space")
            writer = ObjectWriter(store, missing)
            try:
                async with aclosing(self._master().read_objects(name, list(missing))) as arriving:
                    async for batch in arriving:
                        await asyncio.to_thread(writer.write, batch)
            except RemoteError as error:
                raise RemoteError(f"{absent.what} ({error.what})", absent.fix) from None
            finally:
                writer.close()

    async def _release_data(self) -> None:
        def release() -> None:
            pinned = list(self.source.pinned.values()) if self.source else []
            self._put.release([*self._data.values(), *pinned])

        with ignoring(OSError):
            await self._in_turn(release)

    async def _trim_spares(self) -> None:
        await asyncio.sleep(_SPARES_LINGER)
        with ignoring(OSError):
            await self._in_turn(partial(self._remove_spares, keep=1))

    # These block

    def _open(self) -> None:
        project.create_project(self.project)
        cluster = self._work.directory.parent
        self._jobs_directory.mkdir(parents=True, exist_ok=True)
        for directory in (self._store.directory, cluster, self._jobs_directory):
            self._in_use.enter_context(locks.mark_in_use(directory))
        # An earlier release put data into the workers' directory, and its jobs wrote there.
        with locks.lock(cluster / ".put.lock"):
            if (cluster / ".put.json").exists():
                self._work.close()
                if self._work.directory.exists():
                    self._work.directory.rename(cluster / project.EARLIER_WORK)
                (cluster / ".put.json").unlink()

    def _check_out(self, checkout: Checkout, snapshot: str, user: int | None) -> list[str]:
        links: Mapping[str, Path] = self._put.links(self._data.get(user, {})) | self.links
        entries = project.with_links(self._store.entries(snapshot), links, checkout.directory)
        version = snapshot, links
        if checkout is self._work or checkout.directory.exists() or not self._spares:
            return checkout.update(entries, self._store, None, version)
        spare = self._spares.pop()
        try:
            return checkout.update(entries, self._store, spare, version)
        finally:
            disk.remove_tree(spare.directory.parent)

    def _hand_on(self, checkout: Checkout) -> None:
        spare = Checkout.spare(Path(self.cluster_directory, project.SPARES, os.urandom(4).hex()))
        self._spares.append(spare)
        checkout.close(spare)

    def _remove_spares(self, keep: int) -> None:
        while len(self._spares) > keep:
            disk.remove_tree(self._spares.pop(0).directory.parent)

    def _close(self) -> bool:
        for checkout in (self._work, *self._jobs.values()):
            with ignoring(OSError):
                checkout.close()
        self._remove_spares(keep=0)
        self._put.release([])
        self._in_use.close()
        with ignoring(OSError), locks.if_unused(self._store.directory) as is_unused:
            if is_unused:  # The next start will most likely want the latest version.
                needed = {self.snapshot, *project.kept_snapshots(self.project)}
                self._store.keep_only(self._store.objects_of(needed))
        cluster = Path(self.cluster_directory)
        places = [*cluster.glob("*work"), *cluster.glob("jobs/*/[0-9]*")]
        return any(not disk.is_fuse_mount(each) and each.is_dir() for each in places)

"""The step that gives an attempt its directory: one on its first host, or else one on each."""

from __future__ import annotations

import asyncio
import errno
import time
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING

from ...base.debug import ignoring, logger
from ...base.rpc import RemoteError, describe_os_error
from ...base.text import name_some
from ...base.waiting import background
from ...cluster.host import rundir
from ...mounts.host.processes import MountProcess
from ...mounts.host.workload import Mounts
from ...mounts.messages import PROJECT
from ..messages import JobAttempt, directories_of
from .hook._gpulaunch_hook import SHARED_VARIABLE
from .local_attempt import LocalAttempt

if TYPE_CHECKING:
    from ...files.host.code import SyncedCode

_SHORTEST_LOOK_INTERVAL = 0.2
_SHARE_OF_TIME_FOR_LOOKS = 0.02
_LOST_WRITE = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


class JobDirectories:
    """Those of one host. Without synced code, a job has none but the shared ones."""

    def __init__(self, code: SyncedCode | None, mounts: Mounts) -> None:
        self._code = code
        self._mounts = mounts

    async def open(self, attempt: LocalAttempt) -> None:
        for mount in self._mounts.shared.mounts.values():
            if mount.has_ended:
                raise OSError(f"it has lost the shared directories: {mount.last_words}")
            attempt.checks.append(partial(_check_mount, mount, "a shared directory"))
        code = self._code
        if not code:
            return
        attempt.until_close.push_async_callback(code.close_job, attempt.launch["job"])
        spec = attempt.spec
        if spec.directory:
            snapshot = spec.code or code.snapshot
            attempt.workdir = await code.open_job(attempt.launch["job"], snapshot, spec.directory)
        elif self._is_separate(attempt):
            await self._open_here(attempt, code)
        elif attempt.is_first:
            attempt.offer["directory_host"] = attempt.host
            await self._open_here(attempt, code)
        else:
            await self._visit(attempt, code)
        attempt.checks.append(partial(_check_data, code, attempt.launch["job"]))
        if code.links:
            attempt.checks.append(partial(self._check_links, attempt))
            links = (f"{attempt.workdir}/{name}" for name in code.links)
            attempt.env[SHARED_VARIABLE] = "\n".join(links)

    def _is_separate(self, attempt: LocalAttempt) -> bool:
        if len({place.host for place in attempt.places}) == 1:
            return False
        is_asked_for = attempt.spec.separate_directories
        if is_asked_for is None:
            is_asked_for = self._mounts.separates_directories
        return is_asked_for or not attempt.spec.has_ranks

    async def _open_here(self, attempt: LocalAttempt, code: SyncedCode) -> None:
        job = attempt.launch["job"]
        earlier = attempt.launch["earlier"]
        await self._mounts.jobs.free_path(job)
        if earlier and earlier["directory_host"] and not self._is_separate(attempt):
            await self._set_aside_older_files(attempt, earlier["directory_host"])
        attempt.workdir = await code.open_job(job, attempt.spec.code or code.snapshot)
        if earlier:
            await self._bring_earlier_files(attempt, code, earlier)
        await _bring_inputs(attempt, code)
        offering = self._mounts.jobs.offering(job, attempt.spec.grace, list(code.links))
        await attempt.until_close.enter_async_context(offering)
        if not attempt.spec.is_attached:
            attempt.checks.append(partial(_make_durable, attempt))
        if attempt.spec.has_ranks:
            attempt.until_close.callback(background(_watch_for_files(attempt)).cancel)
            attempt.checks.append(partial(_look_for_files, attempt))

    async def _visit(self, attempt: LocalAttempt, code: SyncedCode) -> None:
        job = attempt.launch["job"]
        await code.open_data(job)
        host = (await attempt.first_offer())["directory_host"]
        try:
            mount = await attempt.until_exit.enter_async_context(
                self._mounts.jobs.visiting(job, host)
            )
        except RemoteError as error:
            fix = f"{error.fix or 'try again'}, or go on without, with --separate-directories"
            raise RemoteError(error.what, fix) from None
        attempt.workdir = self._mounts.jobs.path_of(job)
        if mount:
            attempt.checks.append(partial(_check_mount, mount, "the job's directory"))

    async def _set_aside_older_files(self, attempt: LocalAttempt, last_host: str) -> None:
        """The job may have been here before it moved there, and have deleted files since."""
        path = Path(self._mounts.jobs.path_of(attempt.launch["job"]))
        with ignoring(RemoteError, FileNotFoundError):
            if not await self._mounts.visitor.shares_disk(last_host, PROJECT):
                aside = path.with_name(f".{path.name}.before-{attempt.launch['ticket']}")
                await asyncio.to_thread(path.rename, aside)

    async def _bring_earlier_files(
        self, attempt: LocalAttempt, code: SyncedCode, earlier: JobAttempt
    ) -> None:
        """A directory moves with its job. Separate ones get what the other ranks have written."""
        hosts = {place.host for place in attempt.places}
        for host, directory in directories_of(earlier).items():
            if (host, directory) == (attempt.host, attempt.workdir):
                continue
            is_move = host == attempt.host or not self._is_separate(attempt)
            is_move |= attempt.is_first and host not in hosts
            if not (is_move or attempt.spec.has_ranks):
                continue
            try:
                await code.copy_job_files(attempt.launch["job"], host, directory, is_move=is_move)
            except (RemoteError, OSError) as error:
                why = describe_os_error(error) if isinstance(error, OSError) else error.what
                what = f"what attempt {earlier['attempt']} wrote on {host} cannot be had ({why})"
                if host in earlier["written_on"]:
                    fix = f"retry it once {host} is back, or submit it anew to start afresh"
                    raise RemoteError(what, fix) from None
                if not attempt.spec.has_ranks:
                    attempt.notes.append(f"it begins afresh, since {what}")

    async def _check_links(self, attempt: LocalAttempt) -> str | None:
        host = attempt.host if self._is_separate(attempt) else attempt.places[0].host
        names = await self._mounts.replaced_links(host, attempt.launch["job"])
        if names:
            return (
                f"removed the link to the shared {name_some(names)}, so others do not see what it "
                "did there; remove what is in a shared directory, and not the directory"
            )
        return None


async def _bring_inputs(attempt: LocalAttempt, code: SyncedCode) -> None:
    """Copy what the jobs of `--from` wrote. Several jobs get a folder each, as with `get`."""
    inputs = attempt.launch["inputs"]
    starts = {each["start"] for each in inputs}
    has_several = len({(each["start"], each["job"]) for each in inputs}) > 1
    for each in inputs:
        name = f"{each['job']}@{each['start']}" if len(starts) > 1 else str(each["job"])
        into = f"job-{name}" if has_several else ""
        found = 0
        directories = directories_of(each["attempt"])
        for host in directories:
            try:
                found += await code.copy_input(
                    attempt.launch["job"], host, directories, each["path"], into
                )
            except RemoteError as error:
                what = f"what job {name} wrote on {host} cannot be had: {error.what}"
                raise RemoteError(what, error.fix or f"retry it once {host} is back") from None
        if each["path"] and not found:
            raise RemoteError(f"job {name} has not written {each['path']!r}, which --from names")


async def _check_mount(mount: MountProcess, what: str) -> str | None:
    """A program may have taken its errors for a missing file, as `os.path.exists` does."""
    return f"lost {what} on {mount.export['host']}: {mount.last_words}" if mount.has_ended else None


async def _check_data(code: SyncedCode, job: int) -> str | None:
    names = await code.changed_data(job)
    if names:
        return f"wrote to {name_some(names)}, which is read-only as it was put; use --shared"
    return None


async def _make_durable(attempt: LocalAttempt) -> str | None:
    """Its success will outlast a power cut, so the files that others are to read must too."""
    from ...files.host.checkout import Checkout  # An agent without synced code does without.

    def flush() -> None:
        root = Path(attempt.workdir)
        files = [root / name for name, found in Checkout(root).written() if S_ISREG(found.st_mode)]
        for path in {*files, *(each.parent for each in files)}:
            with ignoring(FileNotFoundError, PermissionError):
                rundir.sync_to_disk(path)

    try:
        await asyncio.to_thread(flush)
    except OSError as error:
        if error.errno in _LOST_WRITE:
            return f"wrote files that its disk has not kept: {error.strerror}"
        logger.debug("the files of %s could not be flushed: %s", attempt.workdir, error)
    return None


async def _watch_for_files(attempt: LocalAttempt) -> None:
    """Tell the master once there is something to lose, since a lost host cannot be asked."""
    while not attempt.report()["has_written"]:
        begun = time.monotonic()
        await _look_for_files(attempt)
        pause = (time.monotonic() - begun) / _SHARE_OF_TIME_FOR_LOOKS
        await asyncio.sleep(max(pause, _SHORTEST_LOOK_INTERVAL))


async def _look_for_files(attempt: LocalAttempt) -> None:
    from ...files.host.checkout import Checkout  # An agent without synced code does without.

    with ignoring(OSError):
        if await asyncio.to_thread(any, Checkout(Path(attempt.workdir)).written()):
            attempt.note_written()

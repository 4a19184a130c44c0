"""What the user's code has written on a host: for `get`, and for a job on another host."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from ...base.debug import ignoring
from ...base.rpc import RemoteError
from ..messages import MOST_FILES, HostFile, Outputs, Place, Writers
from . import batches, disk, project
from .checkout import Checkout, signature

T = TypeVar("T")


def find_writers(workdir: str, jobs_directory: str, paths: list[str]) -> list[Writers]:
    """For each path in a project, who has written something there."""
    work = Path(workdir)
    mounts = disk.mount_points()
    real = os.path.realpath(jobs_directory)
    names = os.listdir(real) if os.path.isdir(real) else []
    numbers = [int(name) for name in names if name.isdigit() and f"{real}/{name}" not in mounts]
    found = []
    for path in paths:
        jobs = ((number, _last_write(Path(real, str(number)), path)) for number in numbers)
        folders = (work, work.with_name(project.EARLIER_WORK))
        others = ((str(folder), _last_write(folder, path)) for folder in folders)
        writers = Writers(
            jobs=[(number, last) for number, last in jobs if last is not None],
            directories=[(folder, last) for folder, last in others if last is not None],
        )
        found.append(writers)
    return found


def find_outputs(place: Place, with_received: bool = False) -> Outputs:
    """Raises RemoteError if there are too many."""
    outputs = Outputs(files=[], folder_modes={}, time=time.time_ns())
    directory = Path(place["directory"])
    top = directory / os.path.expanduser(place["path"])
    if not place["is_checkout"]:
        below = top.name
        found: Iterable[tuple[str, os.stat_result]] = (
            (name, status) for name, status, is_leaf in disk.walk(top.parent, below) if is_leaf
        )
    elif disk.is_fuse_mount(directory):
        return outputs  # The job's first host has these files.
    else:
        below = place["path"]
        found = Checkout(directory).written(below, with_received)
    received = Checkout(directory).read_note("received") if with_received else {}
    for name, status in found:
        if len(outputs["files"]) == MOST_FILES:
            what = f"has more than {MOST_FILES:,} files there, which is the limit of one copy"
            raise RemoteError(what, "fetch them in parts, or pack them with tar first")
        with ignoring(FileNotFoundError):
            file = _describe(top, name[len(below) :].lstrip("/"), status)
            _add_folder_modes(file["source"], outputs["folder_modes"])
            if name in received and received[name][0] == signature(status):
                file["origin"] = received[name][1]
            outputs["files"].append(file)
    return outputs


def note_fetched(place: Place, listed_at: int) -> None:
    """So that `clean` can say which results exist nowhere else."""
    checkout = Checkout(Path(place["directory"]))
    checkout.write_note("fetched", checkout.read_note("fetched") | {place["path"]: listed_at})


def unfetched(directory: Path) -> Iterator[str]:
    """The files that no `get` has fetched since they were written."""
    checkout = Checkout(directory)
    fetched = checkout.read_note("fetched")
    for name, found in checkout.written():
        last = max(fetched.get(each, 0) for each in ("", name, *disk.parents_of(name)))
        if found.st_ctime_ns > last and not stat.S_ISDIR(found.st_mode):
            yield name


def read_each(read: Callable[[str], T], paths: list[str]) -> list[T | None]:
    """None for a file that has gone, as a running job's old checkpoints do."""

    def read_one(path: str) -> T | None:
        try:
            return read(path)
        except FileNotFoundError:
            return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return list(threads.map(read_one, paths))


def modification_times(paths: list[str]) -> list[int | None]:
    times: list[int | None] = [None] * len(paths)
    for number, path in enumerate(paths):
        with ignoring(FileNotFoundError):
            times[number] = os.stat(path).st_mtime_ns
    return times


async def read_files(paths: list[str]) -> AsyncGenerator[bytes, None]:
    """Batches, whose keys are the paths' positions. A file that has gone is skipped."""
    files = (batches.Outgoing(str(n), path) for n, path in enumerate(paths) if os.path.exists(path))
    async with aclosing(batches.pack(files)) as packed:
        async for batch in packed:
            yield batch.data


def _last_write(directory: Path, path: str) -> int | None:
    """The time of some file that was written there. 0 for empty directories, None for nothing."""
    if not os.path.lexists(directory / path):
        return None
    last = None
    for _, found in Checkout(directory).written(path):
        if not stat.S_ISDIR(found.st_mode):
            return max(found.st_ctime_ns, 1)
        last = 0
    return last


def _describe(top: Path, name: str, found: os.stat_result) -> HostFile:
    source = f"{top}/{name}" if name else str(top)
    mode = found.st_mode
    access = os.R_OK | os.X_OK if stat.S_ISDIR(mode) else os.R_OK
    # Containers of one machine have one clock, and their disks may count inodes alike.
    system = os.statvfs(os.path.dirname(source)).f_fsid
    return HostFile(
        name=name,
        source=source,
        mode=mode,
        size=found.st_size if stat.S_ISREG(mode) else 0,
        modified=found.st_mtime_ns,
        identity=f"{system}:{found.st_ino}:{found.st_ctime_ns}:{found.st_mtime_ns}:{found.st_size}",
        target=os.readlink(source) if stat.S_ISLNK(mode) else None,
        is_readable=stat.S_ISLNK(mode) or os.access(source, access),
        origin=None,
    )


def _add_folder_modes(path: str, modes: dict[str, int]) -> None:
    for folder in disk.parents_of(path):
        if folder in modes:
            break
        modes[folder] = os.stat(folder).st_mode & 0o777

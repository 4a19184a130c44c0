"""Walking, measuring, moving and removing files, without ever entering a job's mount."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ...base.debug import ignoring
from ..messages import INCOMING

BYTECODE = "__pycache__"
MOUNT_TYPE = "fuse.gpulaunch"
_MS_RDONLY = 1
_MS_NOSUID = 2
_MS_NODEV = 4
_MS_REMOUNT = 32
_MS_BIND = 4096
_MNT_DETACH = 2


def is_within(path: str, folder: str) -> bool:
    """Whether it is that folder, or below it. Among relative paths, an empty folder holds all."""
    return not folder or f"{path}/".startswith(f"{folder.rstrip('/')}/")


def parents_of(name: str) -> Iterator[str]:
    """The folders of a relative path, the innermost first."""
    while name := name.rpartition("/")[0]:
        yield name


def walk(directory: Path, below: str = "") -> Iterator[tuple[str, os.stat_result, bool]]:
    """Each name at or below `below` but for bytecode, its status, and whether it has no children.

    Only `below` itself may be a link that is followed.
    """
    try:
        found = (directory / below).stat()
    except (FileNotFoundError, NotADirectoryError):
        return
    pending = [(below, found)]
    while pending:
        name, found = pending.pop()
        children = _children(directory, name) if stat.S_ISDIR(found.st_mode) else []
        pending += children
        if name:
            yield name, found, not children


def _children(directory: Path, name: str) -> list[tuple[str, os.stat_result]]:
    children = []
    above = f"{name}/" if name else ""
    with ignoring(FileNotFoundError, PermissionError), os.scandir(directory / name) as found:
        for child in found:
            if child.name != BYTECODE and not child.name.startswith(INCOMING):
                with ignoring(FileNotFoundError):
                    children.append((above + child.name, child.stat(follow_symlinks=False)))
    return children


def disk_usage(directory: Path, seen: set[int] | None = None) -> int:
    """The bytes of its files. One whose inode is in `seen` is not counted again."""
    seen = set() if seen is None else seen
    mounts = mount_points()
    total = 0
    for parent, folders, names in os.walk(os.path.realpath(directory)):
        folders[:] = [name for name in folders if f"{parent}/{name}" not in mounts]
        for name in names:
            with ignoring(OSError):
                found = os.lstat(f"{parent}/{name}")
                if stat.S_ISREG(found.st_mode) and found.st_ino not in seen:
                    total += found.st_size
                    seen.add(found.st_ino)
    return total


def remove_tree(path: Path) -> None:
    """Remove a file, a link or a directory, also a read-only one. Raises OSError for a mount."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for mount in mount_points():
        if is_within(mount, os.path.realpath(path)):
            raise OSError(0, "is another host's directory, which is still mounted", mount)
    with ignoring(OSError):
        path.chmod(0o700)
    for parent, names, _ in os.walk(path):
        for name in names:
            with ignoring(OSError):
                if not os.path.islink(f"{parent}/{name}"):
                    os.chmod(f"{parent}/{name}", 0o700)
    shutil.rmtree(path, ignore_errors=True)


def move_into_place(source: str, path: Path) -> None:
    """Give a file or a link its name in one step, also if that is on another disk."""
    if os.lstat(source).st_dev == path.parent.stat().st_dev:
        with ignoring(OSError):  # Two mounts of one disk count as two.
            os.replace(source, path)
            return
    draft = path.with_name(f"{INCOMING}-draft")  # The next try replaces what is left of it.
    draft.unlink(missing_ok=True)
    try:
        if not os.path.islink(source):
            draft.touch(0o600)
        shutil.move(source, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_directory(path: Path, mode: int) -> None:
    """Make it with this mode. One that exists is closed to others if the mode is, and no more."""
    if not path.is_dir():
        path.mkdir(0o700, exist_ok=True)
        path.chmod(mode | 0o700)
        return
    present = stat.S_IMODE(path.stat().st_mode)
    if present & ~mode & 0o055:
        path.chmod(present & ~(0o077 & ~mode))


def mount_points() -> dict[str, str]:
    """The sources of this account's FUSE mounts of ours, by their real paths.

    To look at one of those itself may wait for a lost host.
    """
    found = {}
    with ignoring(FileNotFoundError), open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            place, _, system = line.partition(b" - ")
            kind, source, options = os.fsdecode(system).rstrip("\n").split(" ")[:3]
            if kind == MOUNT_TYPE and f"user_id={os.getuid()}" in options.split(","):
                path = re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), place.split(b" ")[4])
                found[os.fsdecode(path)] = source
    return found


def is_fuse_mount(path: Path) -> bool:
    return os.path.join(os.path.realpath(path.parent), path.name) in mount_points()


def mount_read_only(directory: Path) -> bool:
    """Cover it with a view of itself that even root cannot write. False if we may not mount."""
    mount = ctypes.CDLL(None).mount
    path = os.fsencode(directory)
    if mount(path, path, None, ctypes.c_ulong(_MS_BIND), None):
        return False
    flags = _MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV
    if mount(None, path, None, ctypes.c_ulong(flags), None):
        unmount(directory)
        return False
    return True


def unmount(directory: Path) -> bool:
    """Undo one `mount_read_only`. False if there is none."""
    return not ctypes.CDLL(None).umount2(os.fsencode(directory), _MNT_DETACH)

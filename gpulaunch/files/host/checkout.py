"""A directory into which the user's code is copied, and in which that code then writes.

A list beside it says which files are our copies. Any other file is the user's, and so is a copy
that has changed since: those are never replaced or deleted.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...base import locks
from ...base.debug import ignoring
from ...cluster.host import rundir
from .disk import BYTECODE, parents_of, remove_tree, walk
from .manifest import Entry, EntryKind, has_digest
from .store import ObjectStore

_SPARE = "code"


class _Copy(NamedTuple):
    kind: EntryKind
    content: str
    mode: int
    size: int
    modified: int


class Checkout:
    """Hosts with a shared disk may have the same one open. The last to close it tidies up."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._list = self.beside("copies")
        self._listed_at = 0
        self._version: object = None
        """Known only while all of its entries are our copies."""
        self._in_use: BinaryIO | None = None

    @classmethod
    def spare(cls, folder: Path) -> Checkout:
        """One that holds only copies, which an ended job has handed on for the next."""
        return cls(folder / _SPARE)

    def beside(self, kind: str) -> Path:
        """The path of one of our own files about it."""
        return self.directory.with_name(f".{self.directory.name}.{kind}")

    def read_note(self, kind: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.beside(kind).read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def write_note(self, kind: str, content: dict[str, Any]) -> None:
        rundir.write_private(self.beside(kind), json.dumps(content).encode())

    def update(
        self,
        entries: Iterable[Entry],
        store: ObjectStore,
        spare: Checkout | None = None,
        version: object = None,
    ) -> list[str]:
        """Open it, and make its copies these. Returns the paths at which the user's files stay.

        If it does not exist yet, the spare becomes it, and only the differences are copied. Equal
        `version`s stand for equal entries, which then need not even be read.
        """
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        if not self._in_use:
            self._in_use = locks.mark_in_use(self.directory.parent, self.beside("in-use").name)
        with locks.lock(self.beside("lock")):
            self._version = None
            if spare and self._take_over(spare) and version and spare._version == version:
                self._version = version
                return []
            self.directory.mkdir(exist_ok=True)
            self.set_writable(True)
            wanted = {entry.path: entry for entry in entries}
            copies = self._copies()
            self._forget_changed(copies)
            try:
                self._remove(
                    copies, [k for k in copies if not _is_copy_of(copies[k], wanted.get(k))]
                )
                kept = [name for name in wanted if not self._place(wanted[name], copies, store)]
            finally:
                self.write_note("copies", copies)
            if len(copies) == len(wanted):
                self._version = version
            return kept

    def close(self, spare: Checkout | None = None) -> None:
        """Leave only what the user's code wrote. The copies become the spare, if one is given."""
        if self._in_use:
            self._in_use.close()
        self._in_use = None
        with locks.if_unused(self.directory.parent, self.beside("in-use").name) as is_unused:
            if not is_unused:
                return
            with locks.lock(self.beside("lock")):
                if self._list.exists():
                    self.set_writable(True)
                    self._hand_over(spare or Checkout.spare(self.beside("removed")))
                    remove_tree(self.beside("removed"))
                for kind in ("copies", "lock", "in-use"):
                    self.beside(kind).unlink(missing_ok=True)

    def written(
        self, below: str = "", with_received: bool = False
    ) -> Iterator[tuple[str, os.stat_result]]:
        """The files, links and empty directories that neither we nor another job have put there."""
        with ExitStack() as held:
            if self.beside("in-use").exists():
                held.enter_context(locks.lock(self.beside("lock"), shared=True))
            copies = self._copies()
            received = {} if with_received else self.read_note("received")
            for name in (below, *parents_of(below)):
                if name in copies and copies[name].kind == "link":
                    return  # What it leads to is data that was put, or shared.
            for name, found, is_leaf in walk(self.directory, below):
                is_copy = name in copies and self._is_unchanged(name, copies[name], found)
                is_received = name in received and received[name][0] == signature(found)
                if is_leaf and not is_copy and not is_received:
                    yield name, found

    def set_writable(self, is_writable: bool) -> None:
        """Say whether the user's code can make files in it, and in the copied directories."""
        with ignoring(FileNotFoundError):
            if bool(self.directory.stat().st_mode & 0o200) != is_writable:
                copies = self._copies().items()
                modes = {name: copy.mode for name, copy in copies if copy.kind == "directory"}
                for name, mode in {**modes, "": 0o755}.items():
                    with ignoring(OSError):
                        mode = mode | 0o700 if is_writable else mode & 0o555 | 0o500
                        os.chmod(self.directory / name, mode)

    def size_of_copies(self) -> int:
        return sum(copy.size for copy in self._copies().values() if copy.kind == "file")

    def _copies(self) -> dict[str, _Copy]:
        with ignoring(FileNotFoundError):
            self._listed_at = self._list.stat().st_ctime_ns
        return {name: _Copy(*fields) for name, fields in self.read_note("copies").items()}

    def _forget_changed(self, copies: dict[str, _Copy]) -> None:
        """Before the list is written anew, since its time vouches for all files that it names."""
        for name in list(copies):
            with ignoring(FileNotFoundError, NotADirectoryError):
                if not self._is_unchanged(name, copies[name], os.lstat(f"{self.directory}/{name}")):
                    del copies[name]

    def _take_over(self, spare: Checkout) -> bool:
        if os.path.lexists(self.directory):
            return False
        try:
            spare._list.rename(self._list)
        except FileNotFoundError:
            return False
        try:
            spare.directory.rename(self.directory)
        except FileNotFoundError:  # `clean` has got there first.
            self._list.unlink()
            return False
        return True

    def _hand_over(self, spare: Checkout) -> None:
        """Move the copies out, a whole directory at a time where nothing in it was touched.

        What the user's code wrote never moves, so no crash and no `get` can miss it.
        """
        copies = self._copies()
        intact: dict[str, _Copy] = {}
        touched = {""}
        for name, found, _ in walk(self.directory):
            if name not in copies or not self._is_unchanged(name, copies[name], found):
                touched.update(parents_of(name))
                continue
            intact[name] = copies[name]
            if stat.S_ISDIR(found.st_mode) and found.st_mode & 0o777 != copies[name].mode | 0o700:
                touched.update([name, *parents_of(name)])
        for name in copies.keys() - intact.keys():
            touched.update(parents_of(name))

        spare.directory.mkdir(parents=True, exist_ok=True)
        for name in list(intact):  # A directory comes before its files.
            parent = name.rpartition("/")[0]
            if parent and parent not in intact:
                (spare.directory / parent).mkdir(parents=True, exist_ok=True)
            if name in touched:
                os.mkdir(f"{spare.directory}/{name}")
                os.chmod(f"{spare.directory}/{name}", intact[name].mode | 0o700)
            elif parent in touched:
                try:
                    os.rename(f"{self.directory}/{name}", f"{spare.directory}/{name}")
                except PermissionError:  # The job has made its directory read-only.
                    os.chmod(f"{self.directory}/{parent}", 0o700)
                    os.rename(f"{self.directory}/{name}", f"{spare.directory}/{name}")
        spare.write_note("copies", intact)
        if len(intact) == len(copies):
            spare._version = self._version
        for name in sorted(touched, reverse=True):
            shutil.rmtree(self.directory / name / BYTECODE, ignore_errors=True)
            if not name or name in intact:
                with ignoring(OSError):
                    os.rmdir(self.directory / name)

    def _place(self, entry: Entry, copies: dict[str, _Copy], store: ObjectStore) -> bool:
        """False if a file of the user's is in its place."""
        path = f"{self.directory}/{entry.path}"  # Every job waits for this, and pathlib is slow.
        parent = entry.path.rpartition("/")[0]
        if parent and parent not in copies:
            return False
        if not os.path.lexists(path):
            if entry.kind == "directory":
                os.mkdir(path)
                os.chmod(path, entry.mode | 0o700)
            elif entry.kind == "link":
                os.symlink(entry.content, path)
            else:
                staged = self.beside("staged")
                _copy(store.path(entry.content) if entry.size else os.devnull, staged, entry)
                os.rename(staged, path)
        elif entry.path in copies:
            return True
        elif entry.kind != "directory" or not stat.S_ISDIR(os.lstat(path).st_mode):
            return _has_content(Path(path), entry)
        found = os.lstat(path)
        copies[entry.path] = _Copy(
            entry.kind, entry.content, entry.mode, found.st_size, found.st_mtime_ns
        )
        return True

    def _remove(self, copies: dict[str, _Copy], names: Iterable[str]) -> None:
        for name in sorted(names, reverse=True):  # A directory after its files.
            path = self.directory / name
            if copies.pop(name).kind == "directory":
                shutil.rmtree(path / BYTECODE, ignore_errors=True)
                with ignoring(OSError):
                    path.rmdir()
                continue
            with ignoring(FileNotFoundError, NotADirectoryError):
                path.unlink()
                # Python goes by seconds, and could take this for the bytecode of the next version.
                for bytecode in _bytecode_of(path):
                    bytecode.unlink()

    def _is_unchanged(self, name: str, copy: _Copy, found: os.stat_result) -> bool:
        if copy.kind == "directory":
            return stat.S_ISDIR(found.st_mode)
        path = f"{self.directory}/{name}"
        if copy.kind == "link":
            return stat.S_ISLNK(found.st_mode) and os.readlink(path) == copy.content
        seen = found.st_mode, found.st_size, found.st_mtime_ns
        if seen != (stat.S_IFREG | copy.mode, copy.size, copy.modified):
            return False
        # A program can set a file's time back, but not its inode's.
        return found.st_ctime_ns <= self._listed_at or has_digest(path, copy.content)


def signature(found: os.stat_result) -> list[int]:
    """What changes when a file is written."""
    return [] if stat.S_ISDIR(found.st_mode) else [found.st_size, found.st_mtime_ns]


def _copy(source: str, target: Path, entry: Entry) -> None:
    target.unlink(missing_ok=True)
    if entry.size:
        shutil.copyfile(source, target)
    else:
        target.touch()
    # A time in the past, so that even an immediate write shows as a change.
    stored = os.stat(source).st_mtime_ns - 10**9
    os.chmod(target, entry.mode)
    os.utime(target, ns=(stored, stored))


def _is_copy_of(copy: _Copy, entry: Entry | None) -> bool:
    return bool(entry and copy[:3] == (entry.kind, entry.content, entry.mode))


def _has_content(path: Path, entry: Entry) -> bool:
    if entry.kind == "link":
        return path.is_symlink() and os.readlink(path) == entry.content
    return entry.kind == "file" and path.is_file() and has_digest(str(path), entry.content)


def _bytecode_of(source: Path) -> list[Path]:
    folder = source.with_name(BYTECODE)
    if source.suffix != ".py" or not folder.is_dir():
        return []
    return [each for each in folder.iterdir() if each.name.startswith(f"{source.stem}.")]

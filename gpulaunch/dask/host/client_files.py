"""Which files are a client's, and which of those this host has. `task_files` enforces it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ...base.debug import ignoring
from .hook._gpulaunch_dask_client import Origin, digest_of, names_in

_WAYS = (
    "Run the client where the files are, with `gpulaunch exec` or `gpulaunch run --on-master`. "
    "Send input with `gpulaunch put`, and name a directory that all hosts write to with --shared"
)
_ONE_PATH = (
    "The job's directory has another path on this host, as its home does. "
    "Start the cluster with a --workdir that all hosts have, such as /var/tmp"
)


def is_within(path: str, directory: str) -> bool:
    return bool(directory) and (path + "/").startswith(directory.rstrip("/") + "/")


class ClientFiles:
    """A client's files, as seen from a worker's host.

    `ask(question, path)` gives the client's answer to one of the hook's `QUESTIONS`,
    or None if it has left. `read_only` has the workers' directory and the data that was `put`.
    """

    def __init__(
        self,
        origin: Origin,
        workdir: str,
        read_only: Sequence[str],
        hosts_own: Sequence[str],
        ask: Callable[[str, str], Any],
    ) -> None:
        self.origin = origin
        self.directory = workdir
        """Where its tasks run on this host."""
        self.why_unseen = ""
        """Why this host cannot see the directory of the client's job."""
        self._workdir = workdir
        self._read_only = read_only
        self._hosts_own = hosts_own
        self._ask = ask
        self._shared: dict[str, bool] = {}
        self._stands_for = origin.root or origin.cwd
        """The client's directory for which the workers' directory stands."""

    def choose_directory(self) -> None:
        root = self.origin.root
        cwd = self.origin.cwd
        if is_within(cwd, root):
            self._is_shared(root)  # One answer then serves for all that is below it.
        if cwd and self._is_shared(cwd):
            self.directory = cwd
            return
        copy = _moved(cwd, root, self._workdir) if is_within(cwd, root) else None
        if copy and os.path.isdir(copy):
            self.directory = copy
        else:
            self._stands_for = cwd

    def check(self, path: str, writes: bool, is_relative: bool = False) -> None:
        """Raises RuntimeError if this host's file at that path is not what the client means."""
        if is_within(path, self._workdir):
            is_for_import = path.endswith(".py") or (os.path.isdir(path) and not is_relative)
            self._check_copy(path, writes, is_for_import)
        elif not self._may_be_clients(path):
            return
        elif writes or not os.path.lexists(path):
            self._check_elsewhere(path, writes)
        elif is_within(path, self.origin.root):  # As where the host has an old clone there.
            self._check_same(path, path)

    def check_found(self, path: str) -> None:
        """Raises RuntimeError if what this host has there is a copy of what the client lacks."""
        root = self.origin.root
        if is_within(path, self._workdir):
            theirs = _moved(path, self._workdir, root)
            is_copy = self._stands_for == root and is_within(os.path.realpath(path), self._workdir)
        else:
            theirs = path
            is_copy = is_within(path, root) and self._may_be_clients(path)
        if root and is_copy and _holds_files(path) and self._ask("kind", theirs) == "":
            self._refuse(f"use {theirs}, which this host has and its client's machine lacks")

    def is_own(self, path: str, writes: bool) -> bool:
        """Whether a file in its directory may be another for another client with the same code."""
        if self.directory != self.origin.cwd:
            return False
        root = self.origin.root
        if not is_within(path, root):
            return True
        if not is_within(os.path.realpath(path), root):  # Data that was `put`, or is shared.
            return False
        synced = None if writes else digest_of(_moved(path, root, self._workdir))
        return not synced or synced != digest_of(path)

    def _check_copy(self, path: str, writes: bool, is_for_import: bool) -> None:
        real = os.path.realpath(path)
        theirs = _moved(path, self._workdir, self._stands_for or self._workdir)
        if writes and any(is_within(real, each) for each in self._read_only):
            self._refuse(f"write {theirs}: it would stay on one host, unseen by its client")
        missing = _first_missing(path)
        if missing:
            has_it = self._ask("kind", _moved(missing, self._workdir, self._stands_for))
            if has_it == "directory" or (has_it and not writes):
                self._refuse(f"use {theirs}, which its client's machine has and this host lacks")
            if has_it is None and not writes and is_within(real, self._workdir):
                self._refuse(f"read {theirs}, which this host lacks")
        elif is_within(real, self._workdir) and not is_for_import:
            self._check_same(path, theirs)

    def _check_same(self, path: str, theirs: str) -> None:
        if os.path.isdir(path):
            self._check_listing(path, theirs)
            return
        digest = self._ask("digest", theirs)
        if digest == "":
            self.check_found(path)
        elif digest and digest != digest_of(path):
            self._refuse(f"read {theirs}, of which this host has another version")

    def _check_listing(self, path: str, theirs: str) -> None:
        names = self._ask("names", theirs)
        if names is None:
            return
        ours = set(names_in(path))
        if set(names) - ours:
            self._refuse(f"list {theirs}, of which this host lacks a part")
        for name in ours - set(names):
            self.check_found(os.path.join(path, os.fsdecode(name)))

    def _may_be_clients(self, path: str) -> bool:
        if any(is_within(path, each) for each, is_shared in self._shared.items() if is_shared):
            return False
        if is_within(path, self.origin.root):
            return True
        # Libraries keep their caches and settings in hidden directories.
        return "/." not in path and not any(is_within(path, each) for each in self._hosts_own)

    def _check_elsewhere(self, path: str, writes: bool) -> None:
        missing = _first_missing(path)
        parent = os.path.dirname(missing or path)
        is_temporary = parent in (tempfile.gettempdir(), "/tmp", "/var/tmp")
        # What is written where the client has the directory too, the client will look for.
        telling = parent if writes and not is_temporary else missing or path
        has_it = self._ask("kind", telling)
        if has_it is None:
            has_it = is_within(path, self.origin.root)
        if has_it and not self._is_shared(parent):
            if writes:
                self._refuse(f"write {path}: it would stay on one host, unseen by its client")
            self._refuse(f"read {path}, which its client's machine has and this host lacks")

    def _is_shared(self, directory: str) -> bool:
        """Whether both machines have one directory there. Only a new file can prove that."""
        if any(is_within(directory, each) for each, shared in self._shared.items() if shared):
            return True
        if directory not in self._shared:
            is_shared = False
            with (
                ignoring(OSError),
                tempfile.NamedTemporaryFile(dir=directory, prefix=".gpulaunch-") as mark,
            ):
                is_shared = bool(self._ask("kind", mark.name))
            self._shared = self._shared | {directory: is_shared}  # Other threads are reading it.
        return self._shared[directory]

    def _refuse(self, what: str) -> NoReturn:
        host = os.uname().nodename
        advice = _WAYS
        if self.why_unseen:
            advice = f"This host cannot see the job's directory: {self.why_unseen}. {_WAYS}"
        elif self.origin.job and not os.path.isdir(self.origin.root):
            advice = _ONE_PATH
        raise RuntimeError(f"A task on {host} cannot {what}. {advice}")


def _moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def _holds_files(path: str) -> bool:
    """A link is none. Those to put and shared directories, and their folders, are only here."""
    if os.path.islink(path):
        return False
    below = (os.path.join(path, os.fsdecode(name)) for name in names_in(path))
    return not os.path.isdir(path) or any(map(_holds_files, below))


def _first_missing(path: str) -> str | None:
    """The shortest beginning of an absolute path that does not exist."""
    missing = None
    while not os.path.lexists(path):
        missing = path
        path = os.path.dirname(path)
    return missing

"""Has tasks import from the folders of the synced directory that their clients import from.

Python puts a script's own folder first on its path, so `python tools/fit.py` and `python fit.py`
may mean two modules by `utils`. Folders are relative to the synced directory.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import Any

from distributed import WorkerPlugin

from ...cluster.host.activation import CODE_VARIABLE
from .client_files import is_within


class ImportPath(WorkerPlugin):
    """Puts these folders first on a process's path, in place of those of an earlier one."""

    name = "gpulaunch-import-path"

    def __init__(self, folders: Sequence[str] = ()) -> None:
        self.folders = list(dict.fromkeys(folders))
        self._added: list[str] = []

    def setup(self, worker: Any) -> None:
        self.add_below(os.environ[CODE_VARIABLE])

    def add_below(self, workdir: str) -> None:
        self._added = [os.path.normpath(os.path.join(workdir, each)) for each in self.folders]
        sys.path[:0] = self._added

    def teardown(self, worker: Any = None) -> None:
        for path in self._added:
            if path in sys.path:
                sys.path.remove(path)
        self._added = []


def can_share(workdir: str, ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether every name is one module to clients with either list of folders."""
    installed = [each for each in sys.path if not is_within(each, workdir)]
    one = _modules(workdir, ours)
    other = _modules(workdir, theirs)
    last = _modules(workdir, ["."])  # A worker always has the directory itself, at its path's end.

    def place(name: str, first: dict[str, str]) -> str | None:
        if name in first:
            return first[name]
        return "installed" if PathFinder.find_spec(name, installed) else last.get(name)

    places = ({place(name, one), place(name, other)} - {None} for name in one | other)
    return all(len(each) == 1 for each in places)


def _modules(workdir: str, folders: Sequence[str]) -> dict[str, str]:
    """The folder in which each top-level module is found first."""
    return {
        module.name: folder
        for folder in reversed(folders)
        for module in pkgutil.iter_modules([os.path.join(workdir, folder)])
    }

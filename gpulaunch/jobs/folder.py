"""Refusing a command that means the files of this folder, if its job would get others.

A job starts in the cluster's folder, wherever it was submitted. There, `python train.py` could
run another `train.py`, and succeed.
"""

from __future__ import annotations

import filecmp
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.errors import InputError, Problem

_FIND_THEIR_FILES = {"make", "just", "pytest", "unittest", "tox", "nox", "uv", "poetry", "pixi"}
"""Programs that run a project's code without being told its name."""
_PROJECT_FILES = ("pyproject.toml", "Makefile", "justfile", "tests")


def require_same_files(command: Sequence[str], sync: SyncSettings, workdir: str | None) -> None:
    """Raise InputError if the command would mean other files in a job than it does here.

    `workdir` is where jobs start on the master, if no directory is synced.
    """
    try:
        here = Path.cwd()
    except FileNotFoundError:  # A deleted folder has no files to mean.
        return
    folder = sync.directory or workdir
    if not folder:
        return
    if sync.directory and sync.elsewhere:
        _refuse_files_of(here, command, sync.elsewhere)
    elif os.path.isdir(folder) and not here.samefile(folder):
        may_be_copies = bool(sync.workdir and not sync.directory)
        _compare(here, Path(folder).resolve(), command, may_be_copies)


def _refuse_files_of(here: Path, command: Sequence[str], machine: str) -> None:
    for name in _possible_names(command):
        if os.path.isfile(here / name):
            what = f"would not be this folder's, since the cluster has its code from {machine}"
            fix = "`gpulaunch attach HOST --local-files` sends it from here; to run the "
            raise InputError(Problem(name, what, fix + "cluster's copy, leave this folder"))


def _compare(here: Path, folder: Path, command: Sequence[str], may_be_copies: bool) -> None:
    """`may_be_copies`: the user fills that folder, as with `put`, so only contents count."""
    is_other_project = _repository(here) not in (None, _repository(folder))
    for name in _possible_names(command):
        ours = here / name
        theirs = folder / name
        if may_be_copies:
            are_files = os.path.isfile(ours) and os.path.isfile(theirs)
            differs = are_files and not filecmp.cmp(ours, theirs)
        elif name in _FIND_THEIR_FILES:
            differs = is_other_project or any(
                os.path.exists(here / each) for each in _PROJECT_FILES
            )
        elif os.path.exists(ours) and os.path.exists(theirs):
            differs = not ours.samefile(theirs)
        else:
            differs = is_other_project and os.path.exists(theirs)
        if differs:
            raise InputError(_problem(name, here, folder, is_other_project))


def _possible_names(command: Sequence[str]) -> Iterator[str]:
    """All that could be a relative path or a module, also inside `sh -c` and `--config=FILE`."""
    program, *words = command
    if "/" in program or program in _FIND_THEIR_FILES:
        words.append(program)
    for word in words:
        for name in dict.fromkeys([word, *re.findall(r"[\w./+@-]+", word)]):
            if not name.strip(".") or name.startswith(("/", "-")):
                continue
            yield name
            if all(part.isidentifier() for part in name.split(".")):
                yield name.partition(".")[0] + ".py"
                yield name.partition(".")[0] + "/__init__.py"
                yield name.replace(".", "/") + ".py"


def _repository(folder: Path) -> Path | None:
    """The top of its Git working tree."""
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def _problem(name: str, here: Path, folder: Path, is_other_project: bool) -> Problem:
    what = f"would not get this folder's code, since the cluster's jobs start in {folder}"
    go = f"cd {shlex.quote(str(folder))}"
    if here.is_relative_to(folder) and not is_other_project:
        return Problem(name, what, f"{go}, and begin its paths with {here.relative_to(folder)}/")
    return Problem(name, what, f"{go}, or start a cluster from here, with a --name of its own")

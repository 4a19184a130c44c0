"""The environment of the user's project: which one that is, and how its scripts reach it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpulaunch.base.debug import ignoring
from gpulaunch.files.tree.scan import Source, generated, is_within

from .messages import INSPECTION_TIMEOUT

_ACTIVATE = """\
# gpulaunch's stand-in: the environment of this job is active already.
export PATH="${_GPULAUNCH_PREFIX:?}/bin:$PATH"
deactivate() { :; }
"""
_PROGRAM = """\
#!/bin/sh
# gpulaunch's stand-in for the program of this name in the environment of this job.
exec "${_GPULAUNCH_PREFIX:?}/bin/${0##*/}" "$@"
"""


def choose_python(directory: str) -> str:
    """That of the activated environment, or else the project's, or else gpulaunch's own."""
    prefix = activated_prefix() or _of_project(Path(directory)) or os.environ.get("CONDA_PREFIX")
    return os.path.abspath(f"{prefix}/bin/python") if prefix else sys.executable


def activated_prefix() -> str | None:
    """The environment that the user has activated. Conda activates its `base` by itself."""
    if os.environ.get("VIRTUAL_ENV"):
        return os.environ["VIRTUAL_ENV"]
    return None if os.environ.get("CONDA_DEFAULT_ENV") == "base" else os.environ.get("CONDA_PREFIX")


def is_uv_project(directory: str | None) -> bool:
    return bool(directory) and any(
        (folder / "uv.lock").exists() or "\nuv = " in _text(folder / ".venv/pyvenv.cfg")
        for folder in _project_folders(Path(directory or ""))
    )


def with_stand_ins(sources: Iterable[Source], directory: str, python: str) -> Iterator[Source]:
    """A snapshot's files, and scripts in the place of the environment, if that was among them.

    So `source .venv/bin/activate` and `.venv/bin/python` work in a job. A link would not do, since
    hosts that see one directory may have the environment at different paths.
    """
    prefix = os.path.dirname(os.path.dirname(python))
    place = None
    if os.path.realpath(f"{directory}/.venv") == os.path.realpath(prefix):
        place = ".venv"
    elif is_within(os.path.realpath(os.path.dirname(prefix)), os.path.realpath(directory)):
        place = os.path.relpath(os.path.realpath(prefix), os.path.realpath(directory))
    if place is None or place.startswith("..") or not os.path.isdir(f"{prefix}/bin"):
        yield from sources
        return
    folders = [str(each) for each in reversed(Path(place, "bin/python").parents[:-1])]
    yield from (Source(folder, "directory", mode=0o755) for folder in folders)
    for source in sources:
        if source.path not in folders and not is_within(source.path, place):
            yield source
    yield generated(f"{place}/bin/activate", _ACTIVATE)
    yield generated(f"{place}/bin/python", _PROGRAM, 0o755)
    for name in sorted(os.listdir(f"{prefix}/bin")):
        if name not in ("activate", "python") and os.access(f"{prefix}/bin/{name}", os.X_OK):
            yield Source(f"{place}/bin/{name}", "link", "python")


def _of_project(directory: Path) -> str | None:
    """Where uv, Poetry or pixi would run a command that is typed in this directory."""
    for folder in _project_folders(directory):
        names = [".venv", ".pixi/envs/default"]
        if (folder / "uv.lock").exists():
            names.insert(0, os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv")
        for name in names:
            if (folder / name / "bin/python").exists():
                return str(folder / name)
        if (folder / "poetry.lock").exists() and shutil.which("poetry"):
            return _of_poetry(folder)
    return None


def _project_folders(directory: Path) -> list[Path]:
    """The directory, and those above it that are a project's or a workspace's top."""
    manifests = ("pyproject.toml", "pixi.toml")
    above = (each for each in directory.parents if any((each / m).exists() for m in manifests))
    return [directory, *above]


def _of_poetry(folder: Path) -> str | None:
    """Poetry keeps environments in a cache of its own."""
    with ignoring(OSError, subprocess.SubprocessError):
        answer = subprocess.run(
            ["poetry", "env", "info", "--path"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=INSPECTION_TIMEOUT,
            check=True,
        )
        return os.fsdecode(answer.stdout).strip() or None
    return None


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""

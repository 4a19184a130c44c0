"""The controller's own cache, of which each kind of thing keeps only its latest few."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path

import platformdirs

from gpulaunch.base.debug import ignoring
from gpulaunch.cluster.host import rundir


def cache_entry(kind: str, key: object) -> Path:
    """Where the thing that `key` describes is kept. Asking for it counts as a use."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    path = platformdirs.user_cache_path("gpulaunch") / "controller" / kind / name
    with ignoring(OSError):
        os.utime(path)
    return path


def store(path: Path, content: bytes, most: int) -> None:
    """If the cache cannot be written, the next command merely takes longer."""
    with ignoring(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        rundir.write_private(path, content)
        keep_latest(path.parent, most)


def keep_latest(folder: Path, most: int) -> None:
    for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-most]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()

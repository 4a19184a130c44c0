"""What a Python has installed, found without importing any of it.

This file also runs alone, as a script, in a workload's Python that is not the gateway's.
"""

from __future__ import annotations

import glob
import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...facts import SoftwareFacts

_CUDA_FOLDERS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/usr/lib/cuda")


def describe(names: list[str]) -> SoftwareFacts:
    installed = {path: distributions_in(path) for path in sys.path}
    return {
        "python": sys.executable,
        "python_version": "{}.{}.{}".format(*sys.version_info),
        "packages": packages(names),
        "installed": {path: found for path, found in installed.items() if found},
        "ucx_modules": ucx_modules(),
        "sanitizer": sanitizer(),
    }


def distributions_in(folder: str) -> dict[str, str]:
    """Versions by distribution name."""
    with suppress(OSError):
        stems = [
            e.removesuffix(".dist-info") for e in os.listdir(folder) if e.endswith(".dist-info")
        ]
        return {stem.partition("-")[0].lower(): stem.partition("-")[2] for stem in stems}
    return {}


def changes_since(installed: dict[str, dict[str, str]]) -> list[str]:
    """How these folders' distributions differ by now, as in `numpy 2.1 to 2.2`."""
    changes = []
    for folder, then in installed.items():
        now = distributions_in(folder)
        for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
            if name in then and name in now:
                changes.append(f"{name} {then[name]} to {now[name]}")
            else:
                changes.append(f"{name} {'removed' if name in then else 'added'}")
    return changes


def packages(names: list[str]) -> dict[str, str]:
    """Versions by import name. The version is empty where no metadata tells it."""
    versions = {k: v for path in reversed(sys.path) for k, v in distributions_in(path).items()}
    # A bare folder of that name, such as ~/torch, would count as a namespace package.
    specs = filter(None, map(find_spec, names))
    found = [spec.name for spec in specs if spec.origin]
    return {name: versions.get(name, "") for name in found}


def sanitizer() -> str | None:
    roots = [os.environ[key] for key in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(key)]
    roots += [sys.prefix]
    roots += [root for each in _CUDA_FOLDERS for root in sorted(glob.glob(each), reverse=True)]
    folders = os.get_exec_path()
    folders += [os.path.join(root, sub) for root in roots for sub in ("bin", "compute-sanitizer")]
    for program in ("compute-sanitizer", "cuda-memcheck"):
        for folder in folders:
            path = os.path.join(folder, program)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return os.path.abspath(path)
    return None


def ucx_modules() -> list[str]:
    """The transport modules (`ib`, `rdmacm`, `cuda`) of the UCX library that would be loaded."""
    wheel = find_spec("libucx")
    prefers_system = os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false").lower()
    folders = []
    if not wheel or prefers_system != "false":
        folders += os.environ.get("LD_LIBRARY_PATH", "").split(":")
        folders += [sys.prefix + "/lib", "/usr/local/lib", "/usr/lib64", "/usr/lib"]
        folders += glob.glob("/usr/lib/*-linux-gnu")
    if wheel and wheel.origin:
        folders.append(os.path.join(os.path.dirname(wheel.origin), "lib"))
    for folder in filter(None, folders):
        if os.path.exists(os.path.join(folder, "libuct.so.0")):
            names = glob.glob("libuct_*.so*", root_dir=os.path.join(folder, "ucx"))
            return sorted({name.removeprefix("libuct_").partition(".")[0] for name in names})
    return []


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1:])))

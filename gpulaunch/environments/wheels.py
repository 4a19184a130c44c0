"""Resolving and downloading packages here, with uv, for another platform."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import unquote, urlparse

from gpulaunch.base.rpc import describe_os_error
from gpulaunch.cache import cache_entry, keep_latest
from gpulaunch.errors import OptionError, Problem
from gpulaunch.textfile import FileTooLargeError, read_text

from .compatibility import parse_version, torch_build

_DOWNLOAD_TIMEOUT = 3600.0
"""For uv to resolve and download the hosts' packages."""
_MANYLINUX_IN_UV = (17, 28, *range(31, 41))
_DOWNLOADS_CACHED = 3
_MOST_MEBIBYTES = 4
_INCLUDE = re.compile(r"(?m)^\s*(?:-r|-c|--requirement|--constraint)[ =]*(\S+)")
_NOT_FOR_HOSTS = {"pip", "conda"}
_TORCH_FOR_ARM = (2, 11)
"""The first release whose wheel for aarch64 on PyPI has CUDA."""


@dataclass(frozen=True)
class Target:
    """What packages must be built for."""

    architecture: str
    glibc: str | None
    python: tuple[int, ...]
    nvidia_driver: str | None = None

    @property
    def uv_platform(self) -> str:
        if not self.glibc:
            return f"{self.architecture}-unknown-linux-musl"
        fitting = (each for each in _MANYLINUX_IN_UV if (2, each) <= parse_version(self.glibc))
        return f"{self.architecture}-manylinux_2_{max(fitting, default=_MANYLINUX_IN_UV[0])}"

    def __str__(self) -> str:
        return "Python {}.{} on {}".format(*self.python, self.uv_platform)


@dataclass(frozen=True)
class Requirements:
    """A user's file, or else requirements and constraints of our own making."""

    file: str | None
    text: str
    """For a file, its text and that of the files which it includes."""
    constraints: str = ""
    local_builds: tuple[str, ...] = ()
    """The lists of files of what was installed from a folder, whose version may hide a change."""
    variables: dict[str, str] = field(default_factory=dict)
    """Settings for uv, unless the user has others."""
    with_uv: bool = False

    @classmethod
    def read(cls, file: str) -> Requirements:
        """Raises OptionError."""
        texts: dict[str, str] = {}
        pending = [file]
        while pending:
            path = os.path.realpath(pending.pop())
            if path not in texts:
                texts[path] = _read(path)
                included = (each for each in _INCLUDE.findall(texts[path]) if "://" not in each)
                pending += (os.path.join(os.path.dirname(path), each) for each in included)
        return cls(file, "\n".join(texts.values()))

    @classmethod
    def installed_in(cls, sites: list[str], target: Target) -> Requirements:
        """The same versions, but only of what the other platform needs.

        A package that others need is only a constraint: `appnope` is for macOS alone.
        """
        found = (each for each in distributions(path=sites) if each.metadata["Name"])
        installed = {_normalized(each.name): each for each in reversed(list(found))}
        direct = {name: _direct_source(each) for name, each in sorted(installed.items())}
        needs = {name: _needs(each) & installed.keys() for name, each in installed.items()}
        needed = {name for names in needs.values() for name in names}
        wanted: list[str] = []
        reached = set(_NOT_FOR_HOSTS)
        for name in sorted(installed, key=lambda name: (name in needed, name)):
            if name not in reached or direct[name]:
                wanted.append(name)
                reached |= _closure(name, needs)
        # A local version, such as 2.1+cpu, names a build for this machine.
        pins = {name: f"{name}=={installed[name].version.partition('+')[0]}" for name in direct}
        return cls(
            file=None,
            text="\n".join(direct[name] or pins[name] for name in wanted),
            constraints="\n".join(pin for name, pin in pins.items() if name not in wanted),
            local_builds=tuple(installed[n].read_text("RECORD") or "" for n in direct if direct[n]),
            variables=_torch_index(sites, target),
        )


def _torch_index(sites: list[str], target: Target) -> dict[str, str]:
    """The settings with which uv takes PyTorch from its makers' index, where PyPI's will not do."""
    build = torch_build(sites)
    version = build.get("__version__", "")
    lacks_cuda = target.architecture == "aarch64" and parse_version(version) < _TORCH_FOR_ARM
    is_installed_from_there = any(any(Path(site).glob("torch-*+cu*.dist-info")) for site in sites)
    if build.get("cuda") and (lacks_cuda or is_installed_from_there):
        return {"UV_TORCH_BACKEND": "cu" + build["cuda"].replace(".", "")}
    if build and lacks_cuda and target.nvidia_driver:
        return {"UV_TORCH_BACKEND": "auto", "UV_CUDA_DRIVER_VERSION": target.nvidia_driver}
    return {}


def download_folder(requirements: Requirements, target: Target) -> Path:
    """It exists once `download` has succeeded, and then the index is not asked again."""
    settings = sorted(
        item for item in os.environ.items() if re.match("UV_.*(INDEX|TORCH)", item[0])
    )
    return cache_entry("packages", (requirements, str(target), settings))


async def download(requirements: Requirements, target: Target) -> None:
    """Raises OptionError."""
    folder = download_folder(requirements, target)
    where = requirements.file or "--sync-env"
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent.parent) as scratch:
            status, output = await _run_uv(requirements, target, Path(scratch))
            if status:
                what = f"uv cannot get these packages for {target}"
                fix = "name versions that have wheels for it, in the file of --requirements"
                raise OptionError(Problem(where, what, fix, tuple(output.splitlines()[-12:])))
            if not folder.exists():  # Or else another start was faster.
                shutil.move(Path(scratch, "packages"), folder)
        keep_latest(folder.parent, _DOWNLOADS_CACHED)
    except TimeoutError:
        what = f"uv has not finished within {_DOWNLOAD_TIMEOUT / 60:.0f} minutes"
        raise OptionError(Problem(where, what, "again; what it has got so far is kept")) from None
    except OSError as error:
        fix = "point XDG_CACHE_HOME at a directory with room"
        raise OptionError(Problem(where, describe_os_error(error), fix)) from None


async def _run_uv(requirements: Requirements, target: Target, scratch: Path) -> tuple[int, str]:
    from uv import find_uv_bin

    (scratch / "requirements.txt").write_text(requirements.text)
    (scratch / "constraints.txt").write_text(requirements.constraints)
    (scratch / "packages").mkdir()
    file = Path(requirements.file or scratch / "requirements.txt")
    command = [
        *(find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--no-python-downloads"),
        *(f"--python={sys.executable}", "--python-version={}.{}".format(*target.python)),
        *(f"--python-platform={target.uv_platform}", f"--target={scratch / 'packages'}"),
        f"--requirements={file}",
    ]
    if requirements.constraints:
        command.append(f"--constraints={scratch / 'constraints.txt'}")
    if requirements.with_uv:
        command.append("uv")
    process = await asyncio.create_subprocess_exec(
        *command,
        env={**requirements.variables, **os.environ},
        cwd=file.parent,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _DOWNLOAD_TIMEOUT)
    finally:
        if process.returncode is None:
            process.kill()
    return await process.wait(), output.decode(errors="replace")


def _read(path: str) -> str:
    try:
        return read_text(path, _MOST_MEBIBYTES)
    except (OSError, UnicodeError, FileTooLargeError) as error:
        what = f"cannot be read: {error.strerror if isinstance(error, OSError) else error}"
        fix = "give --requirements a requirements file or a pyproject.toml, in UTF-8"
        raise OptionError(Problem(path, what, fix)) from None


def _direct_source(distribution: Distribution) -> str | None:
    """The requirement for one that came from a project's folder or repository, not an index."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{distribution.name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}"
    if "dir_info" in origin and os.path.isdir(unquote(urlparse(origin["url"]).path)):
        return f"-e {origin['url']}" if origin["dir_info"].get("editable") else str(origin["url"])
    return None


def _needs(distribution: Distribution) -> set[str]:
    """On any platform, but not for its extras."""
    always = (each for each in distribution.requires or () if not re.search(r"extra *==", each))
    return {_normalized(re.split(r"[^\w.-]", each, maxsplit=1)[0]) for each in always}


def _closure(name: str, needs: dict[str, set[str]]) -> set[str]:
    reached: set[str] = set()
    pending = {name}
    while pending:
        reached |= pending
        pending = {each for name in pending for each in needs[name]} - reached
    return reached


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()

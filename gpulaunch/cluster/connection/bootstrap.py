"""From a bare `/bin/sh` to a running gateway. Everything travels on standard input."""

from __future__ import annotations

import asyncio
import hashlib
import re
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

from gpulaunch.base.timeouts import Deadline
from gpulaunch.cache import cache_entry, store
from gpulaunch.cluster.host.loader import DIGEST, bytecode_path, pack, pyc
from gpulaunch.cluster.host.rundir import BASES, PACKAGE, PREFIX
from gpulaunch.errors import HostError, LoginError, host_problem
from gpulaunch.transport import Pipe

from .lookup import PythonLookup

_ROOT = Path(__file__).parents[2]
_HOST_CODE = (
    "base/*.py",
    "*/host/**/*.py",
    "*/calls.py",
    "*/messages.py",
    "*/facts.py",
    "*/spec.py",
)
_OLDEST_PYTHON = (3, 10)
_MARK = re.compile(rb"\n@gpulaunch (\w+) ?([\w.,]*)\n")
_NOISE_KEPT = 2**14
_CHUNK = 2**18
_PACKAGES_CACHED = 8
_SUM_SIZE = 32


class Bootstrap:
    """Sends the shell script, the loader and, if asked, the host code. Explains a failure."""

    def __init__(self, label: str, pipe: Pipe, lookup: PythonLookup, setup_tag: int | None) -> None:
        self.shell_seconds = 0.0
        """How long the shell's start-up files took."""
        self._label = label
        self._pipe = pipe
        self._lookup = lookup
        self._script = lookup.script(_program(), setup_tag)
        self._stage = "shell"
        self._noise = b""
        self._has_our_python = False

    async def run(self, deadline: Deadline) -> None:
        """Once this returns, the pipe carries frames. The gateway never speaks first."""
        begun = time.monotonic()
        try:
            await self._pipe.write(self._script)
            while data := await self._pipe.read():
                self._noise = self._noise[-_NOISE_KEPT:] + data
                while mark := _MARK.search(self._noise):
                    self._noise = self._noise[: mark.start()] + self._noise[mark.end() :]
                    self.shell_seconds = self.shell_seconds or time.monotonic() - begun
                    if mark[1] == b"frames":
                        return
                    self._stage = mark[2].decode() if mark[1] == b"stage" else "gateway"
                    if mark[1] == b"python":
                        await self._send_loader(mark[2].decode())
                    elif mark[1] == b"package":
                        await self._pipe.write(_package(with_bytecode=self._has_our_python))
                    elif mark[1] == b"send":
                        await self._send_python(mark[2].decode(), deadline)
        except ConnectionError:
            pass
        raise await self.failure(None)

    async def failure(self, timeout: float | None) -> HostError:
        """The error for the stage that has failed or, given a timeout, not finished."""
        verb = f"did not finish in {timeout:.0f} s" if timeout else "failed"
        lookup = self._lookup
        label = self._label
        python = lookup.python or ("python in that environment" if lookup.conda_env else "python3")
        conda = f"conda environment {lookup.conda_env!r}"
        other_python = "name one with --python, or with python= in the hostfile"
        send_python = "send yours with --sync-env"
        if not lookup.needs_packages:
            send_python = "send yours with `gpulaunch check HOSTFILE --sync-env`"
        other_cache = "choose another --cache-directory"
        what, fix = {
            "shell": (f"the login shell {verb}", "check that `ssh HOST /bin/sh` gives you a shell"),
            "setup": (
                f"--setup {verb}",
                "run the command there with `bash -lc`, as gpulaunch does",
            ),
            "conda": (f"activating the {conda} {verb}", "activate it there by hand"),
            "no_environment": (f"has no {conda}", "give its full prefix to --conda-env"),
            "no_conda": (
                f"has the {conda}, but no conda, mamba or micromamba that can activate it",
                "put one in PATH with --setup, or name the environment's Python with --python",
            ),
            "env": (f"--env {verb}", "set that variable with --worker-env and --scheduler-env"),
            "no_python": (f"has no {python}", f"{send_python}, or {other_python}"),
            "cache": ("its cache directory cannot be written", other_cache),
            "noexec": ("no program may run from its cache directory (noexec)", other_cache),
            "unpack": (
                f"unpacking and trying the Python that was sent {verb}",
                "see whether it has tar, gzip and room in its cache directory",
            ),
            "python": (f"starting {python} {verb}", f"if that is no Python, {other_python}"),
            "gateway": (f"gpulaunch's helper {verb}", "see whether that Python works there"),
        }[self._stage]
        if timeout:
            flag = "--start-timeout" if self._stage in ("setup", "conda") else "--ssh-timeout"
            fix = f"raise {flag} if it is merely slow; else {fix}"
        output = self._noise.decode(errors="replace") + "\n" + await self._pipe.stderr_tail()
        evidence = tuple(line for line in output.splitlines() if line.strip())[-12:]
        kind = LoginError if self._stage == "shell" else HostError
        return kind(host_problem(label, what, fix, evidence))

    async def _send_python(self, report: str, deadline: Deadline) -> None:
        """A slow uplink is no fault of the host's, so the time runs only while nothing moves."""
        assert self._lookup.archive
        self._stage = "unpack"
        architecture, glibc, free = report.split(",")
        free_bytes = int(free) * 1024 if free.isdigit() else sys.maxsize
        with deadline.paused():
            archive = await asyncio.to_thread(
                self._lookup.archive.pack, self._label, architecture, glibc, free_bytes
            )
        await self._pipe.write(b"%d\n" % len(archive))
        for start in range(0, len(archive), _CHUNK):
            await self._pipe.write(archive[start : start + _CHUNK])
            deadline.restart()

    async def _send_loader(self, version: str) -> None:
        numbers = tuple(map(int, version.split(".")))
        if numbers < _OLDEST_PYTHON:
            what = "Python {} is older than {}.{}".format(version, *_OLDEST_PYTHON)
            raise HostError(host_problem(self._label, what, "name a newer one with --python"))
        self._has_our_python = numbers == sys.version_info[:2]
        await self._pipe.write(_loader())


@cache
def _program() -> str:
    """Without its comments, since it shows in `ps`."""
    return re.sub(r"(?m)^#.*\n|  #.*", "", _sources()["cluster/host/bootstrap.py"].decode())


@cache
def _loader() -> bytes:
    copy = f"find_copy({BASES!r}, {PREFIX!r}, {_digest()!r})"
    call = f"load({PACKAGE!r}, {copy}, lambda: read(int(read(10))))"
    without_docstrings = re.sub(rb'(?ms)^ *""".*?"""\n', b"", _sources()["cluster/host/loader.py"])
    return _with_size(without_docstrings + call.encode())


@cache
def _package(with_bytecode: bool) -> bytes:
    """Bytecode spares each host a tenth of a second, and so does our cache each start."""
    path = cache_entry("host-code", (_digest(), with_bytecode, sys.version))
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_SUM_SIZE] == hashlib.sha256(stored[_SUM_SIZE:]).digest():
            return _with_size(stored[_SUM_SIZE:])
    packed = _pack_host_code(with_bytecode)
    store(path, hashlib.sha256(packed).digest() + packed, _PACKAGES_CACHED)
    return _with_size(packed)


def _pack_host_code(with_bytecode: bool) -> bytes:
    # A feature's own `__init__` is for the controller.
    packages = {f"{name.partition('/')[0]}/__init__.py": b"" for name in _sources()}
    files = {"__init__.py": b"", DIGEST: _digest(), **packages, **_sources()}
    if with_bytecode:
        for name, path in _source_paths().items():
            files[bytecode_path(name)] = pyc(SourceFileLoader(name, str(path)).get_code(name))
    return pack(files, compression=1)


@cache
def _digest() -> bytes:
    digest = hashlib.sha256()
    for name, source in _sources().items():
        digest.update(_with_size(name.encode()) + _with_size(source))
    return digest.hexdigest().encode()


@cache
def _sources() -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in _source_paths().items()}


@cache
def _source_paths() -> dict[str, Path]:
    """All that runs on the hosts, by its path in the package."""
    found = (path for pattern in _HOST_CODE for path in _ROOT.glob(pattern))
    paths = {path.relative_to(_ROOT).as_posix(): path for path in sorted(found)}
    # Not by import: the distribution `pynvml` has a package that hides nvidia-ml-py's one file.
    pynvml = next(filter(Path.is_file, (Path(folder, "pynvml.py") for folder in sys.path)))
    return paths | {"cluster/host/gpus/nvml.py": pynvml}


def _with_size(data: bytes) -> bytes:
    return b"%010d" % len(data) + data

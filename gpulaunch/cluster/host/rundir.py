"""The private, host-local directory of one run: code, keys, the agent's socket and a manifest.

Its name is random, so nobody can take it first; it is found again by owner and manifest. It is
not under XDG_RUNTIME_DIR, which goes at logout, nor TMPDIR, which differs between logins.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TypedDict

from ...base import run_id
from ...base.debug import ignoring
from ...base.rpc import RemoteError, describe_os_error
from ...base.run_id import RunId
from ..messages import PROTOCOL
from . import processes

BASES = ("/tmp", "/var/tmp", "/dev/shm")
PREFIX = "gpulaunch-"
_OWN_SIZE = 6 * 2**20
"""Room for the code, the keys and the manifest."""

PACKAGE = "_gpulaunch_node"
_TIDY = "tidy-"
SOCKET = "agent.sock"
MANIFEST = "manifest.json"
EXIT_REASON_FILE = "epitaph"
INSTALLED = "installed.json"
RECORD = "record.json"
CA = run_id.CA
KEY = run_id.KEY
CLIENT_ENV = "client.env"
UPLOADS = "uploads"
PRELOADS = "preloads"


class Manifest(TypedDict):
    protocol: int
    name: str
    run: str
    machine: str
    hostname: str
    pid: int
    started: int
    claimed: bool
    """False while the agent only warms up beside a cluster that it may replace."""
    scratch: str | None
    grace: float
    """The longest of its processes' graces, for whoever has to end them without the agent."""


def make_private(parent: str, prefix: str) -> Path:
    path = Path(parent, prefix + os.urandom(6).hex())
    path.mkdir(mode=0o700)
    return path


def new_manifest(run: RunId) -> Manifest:
    """One that names the calling process as the directory's agent."""
    me = processes.inspect(os.getpid())
    assert me
    return Manifest(
        protocol=PROTOCOL,
        name=run.name,
        run=run.id,
        machine=processes.machine(),
        hostname=os.uname().nodename,
        pid=me.pid,
        started=me.started,
        claimed=False,
        scratch=None,
        grace=0,
    )


def lacks_room(directory: str, upload_size: int = 0) -> bool:
    """Whether that file system is too full for a run directory."""
    free = os.statvfs(directory)
    has_no_inodes = bool(free.f_files) and free.f_favail < 1000
    return has_no_inodes or free.f_bavail * free.f_frsize < _OWN_SIZE + 2 * upload_size


def code_files(code: Mapping[str, bytes]) -> dict[str, bytes]:
    """This package's files by their names in a run directory, which Python can then run."""
    files = {f"{PACKAGE}/{path}": data for path, data in code.items()}
    main = f"from {PACKAGE}.cluster.host.entry import main\n\nmain()\n"
    return files | {"__main__.py": main.encode()}


def read_files(directory: Path) -> dict[str, bytes]:
    """All files below it, by their paths there."""
    paths = (Path(folder, name) for folder, _, names in os.walk(directory) for name in names)
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def create(files: Mapping[str, bytes], upload_size: int = 0) -> Path:
    """Make a run directory with these files, in the first of `BASES` that can take it."""
    errors = []
    for base in BASES:
        path = None
        try:
            if lacks_room(base, upload_size):
                raise OSError(errno.ENOSPC, "it is full", base)
            path = make_private(base, PREFIX)
            _fill(path, files)
            return path
        except OSError as error:
            error.filename = error.filename or base
            errors.append(describe_os_error(error))
            if path:
                remove_tree(path)
    raise RemoteError("no temporary directory can be written", "free some space in /tmp", errors)


def _fill(directory: Path, files: Mapping[str, bytes]) -> None:
    """Faster than `write_files`, for a new directory. Nobody reads it before it has a manifest."""
    for folder in {os.path.dirname(name) for name in files}:
        os.makedirs(directory / folder, 0o700, exist_ok=True)
    for name, data in files.items():
        with open(f"{directory}/{name}", "xb", opener=open_private) as file:
            file.write(data)


def is_private(path: Path) -> bool:
    """A real directory, ours alone; not a link or something that another user planted."""
    try:
        info = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, with which a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Replace a file in one step, readable by its owner alone. `durable`: even in a power cut."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=open_private) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Make the content of a file, or the names in a directory, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        write_private(directory / name, data)


def find(name: str | None) -> Iterator[tuple[Path, Manifest]]:
    """This machine's runs of that name, or of any, and those from before a reboot."""
    for base in BASES:
        for path in Path(base).glob(PREFIX + "*"):
            if not is_private(path):
                continue
            with suppress(OSError, ValueError, KeyError, TypeError):
                manifest: Manifest = json.loads((path / MANIFEST).read_bytes())
                if name in (None, manifest["name"]) and _was_made_here(manifest):
                    yield path, manifest


def _was_made_here(manifest: Manifest) -> bool:
    """Containers, and hosts without a disk, may share /tmp."""
    boot = processes.machine().partition(":")[0]
    if manifest["machine"].startswith(boot):
        return manifest["machine"] == processes.machine()
    return manifest["hostname"] == os.uname().nodename


def locate(run: RunId) -> tuple[Path, Manifest] | None:
    return next((found for found in find(run.name) if found[1]["run"] == run.id), None)


def grace_of(run: RunId) -> float:
    """The grace in the run's manifest. Those of earlier releases have none."""
    found = locate(run)
    return found[1].get("grace", 0) if found else 0


def has_agent(manifest: Manifest) -> bool:
    here = manifest["machine"] == processes.machine()
    return here and processes.is_alive(manifest["pid"], manifest["started"])


def tidy_with(path: Path, entry_point: str) -> None:
    """Have `remove` call `module:function` with the run's id, also if the agent gets killed."""
    with ignoring(OSError):
        (path / f"{_TIDY}{entry_point}").touch()


def remove(path: Path, manifest: Manifest) -> None:
    """Delete what a run made; scratch first, since only the manifest says where that is."""
    if is_private(path):
        for note in path.glob(f"{_TIDY}*"):
            module, _, function = note.name.removeprefix(_TIDY).partition(":")
            getattr(import_module(f"...{module}", __package__), function)(manifest["run"])
    if manifest["scratch"]:
        remove_tree(Path(manifest["scratch"]))
    remove_tree(path)


def remove_tree(path: Path) -> None:
    if is_private(path):
        delete(path)


def delete(path: Path) -> None:
    if path.exists():
        import shutil  # It loads three compression libraries, which an idle agent can do without.

        shutil.rmtree(path, ignore_errors=True)

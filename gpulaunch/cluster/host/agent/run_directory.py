"""The agent's run directory: its manifest, its socket, and its repair after a cleaning."""

from __future__ import annotations

import asyncio
import ctypes
import hashlib
import itertools
import json
import marshal
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ....base import timeouts
from ....base.debug import ignoring
from ....base.locks import try_lock
from ....base.rpc import Handlers, Peer, RemoteError
from ....base.run_id import RunId
from .. import rundir

_CHECKS_PER_TOUCH = 1800


class RunDirectory:
    """The directory that `rundir` describes, as its own agent keeps it."""

    def __init__(self, run: RunId, path: Path, code: dict[str, bytes]) -> None:
        self.run = run
        self.path = path
        self.manifest = rundir.new_manifest(run)
        self._code = code
        files = rundir.code_files(code)
        self._restorable = {name: data for name, data in files.items() if name.endswith(".py")}
        self._server: asyncio.Server | None = None
        self._lock: int | None = None
        self._write_manifest()

    def store(self, files: Mapping[str, bytes]) -> None:
        """Write files. All but uploads, which may be large, are remembered for repairs."""
        uploads = {}
        for name, data in files.items():
            folder, _, within = name.partition("/")
            if folder == rundir.UPLOADS:
                uploads[within] = data
            else:
                rundir.write_private(self.path / name, data)
                self._restorable[name] = data
        if uploads:
            self._store_uploads(uploads)

    def drop_bytecode(self) -> None:
        """Give back a fifth of the agent's memory, which only a start is in a hurry to use."""
        for path in [path for path in self._code if path.endswith(".pyc")]:
            del self._code[path]
        with ignoring(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)

    def user_files(self) -> dict[str, bytes]:
        return {
            f"{folder}/{name}": data
            for folder in (rundir.UPLOADS, rundir.PRELOADS)
            for name, data in rundir.read_files(self.path / folder).items()
            if "__pycache__" not in name.split("/")
        }

    async def claim(self) -> None:
        """Become the one cluster of this name here. Two that claim at once both step back."""
        if self.manifest["claimed"]:
            return
        for _ in range(8):
            self._write_manifest(claimed=True)
            if not any(
                other["claimed"] and rundir.has_agent(other) and path != self.path
                for path, other in rundir.find(self.manifest["name"])
            ):
                return
            self._write_manifest(claimed=False)
            await asyncio.sleep(random.uniform(0, 0.1))
        raise RemoteError(
            "another start of a cluster with this name got here first",
            "use that cluster, or choose another --name",
        )

    def make_scratch(self, parent: str, host: str) -> None:
        os.makedirs(parent, exist_ok=True)
        prefix = f"gpulaunch.{self.manifest['name']}.{host}."
        self.manifest["scratch"] = str(rundir.make_private(parent, prefix))
        self._write_manifest()

    def note_grace(self, seconds: float) -> None:
        if seconds != self.manifest["grace"]:
            self.manifest["grace"] = seconds
            with ignoring(OSError):
                self._write_manifest()

    async def listen(self, handlers: Handlers) -> None:
        if self._server:
            self._server.close()
        if self._lock is not None:
            os.close(self._lock)
        # systemd-tmpfiles leaves a locked directory alone.
        self._lock = os.open(self.path, os.O_RDONLY)
        with ignoring(OSError):
            try_lock(self._lock, shared=True)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            Peer.over_streams(reader, writer, handlers)

        self._server = await asyncio.start_unix_server(accept, self.path / rundir.SOCKET)

    async def watch_and_repair(self, handlers: Handlers, moved: Callable[[Path], None]) -> None:
        """Keep files young for cleaners that go by age, and restore what one took anyway."""
        for check in itertools.count(1):
            await asyncio.sleep(timeouts.REPAIR)
            path = self.path
            with ignoring(OSError, RemoteError):
                needed = (rundir.SOCKET, rundir.MANIFEST, *self._restorable)
                is_whole = all(os.access(f"{path}/{name}", os.F_OK) for name in needed)
                if not (is_whole and rundir.is_private(path)):
                    await self._repair(handlers)
                if check % _CHECKS_PER_TOUCH == 0:
                    await asyncio.to_thread(_touch, self.path, self.scratch())
            if self.path != path:
                moved(path)

    def scratch(self) -> Path:
        """The workers' directory, made again if it was cleaned away."""
        path = Path(self.manifest["scratch"] or self.path)
        with suppress(FileExistsError):
            path.mkdir(mode=0o700, parents=True)
        if not rundir.is_private(path):
            path = rundir.make_private(str(path.parent), path.name + ".")
            self.manifest["scratch"] = str(path)
            self._write_manifest()
        return path

    def remove(self) -> None:
        rundir.remove(self.path, self.manifest)

    async def _repair(self, handlers: Handlers) -> None:
        with suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
        if not rundir.is_private(self.path):
            self.path = rundir.create({})
        rundir.write_files(self.path, self._restorable)
        self._write_manifest()
        await self.listen(handlers)

    def _store_uploads(self, files: Mapping[str, bytes]) -> None:
        """A link leads to the latest version. Running processes still import earlier ones."""
        version = hashlib.sha256(marshal.dumps(sorted(files.items()), 2)).hexdigest()[:8]
        rundir.write_files(self.path / f"{rundir.UPLOADS}-{version}", files)
        link = self.path / f".{rundir.UPLOADS}"
        link.symlink_to(f"{rundir.UPLOADS}-{version}")
        link.replace(self.path / rundir.UPLOADS)

    def _write_manifest(self, claimed: bool | None = None) -> None:
        if claimed is not None:
            self.manifest["claimed"] = claimed
        rundir.write_private(self.path / rundir.MANIFEST, json.dumps(self.manifest).encode())


def _touch(*directories: Path) -> None:
    for directory in directories:
        for path in (directory, *directory.rglob("*")):
            with suppress(OSError):
                os.utime(path, follow_symlinks=False)

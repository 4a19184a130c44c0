"""Making processes, with the fork server or from scratch, and collecting their exit status."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import BinaryIO

from ....base.debug import ignoring
from ....base.locks import mark_in_use
from ....base.rpc import RemoteError
from ....base.waiting import background, first, settle
from ...facts import WorkloadPython
from ...messages import Assignment, ChildContext, ProcessSpec, Warmup
from .. import rundir, sweep
from ..activation import CODE_VARIABLE, activated, prepend_path
from ..logs.writer import Log
from ..processes import describe_exit
from .fork_server import ForkServer
from .run_directory import RunDirectory
from .spawn import Spawned, Stdio, spawn

_UNCLAIMED_KEPT = 256
_NEW_ENVIRONMENT = "has made way for one of the new environment"


class Launcher:
    """Starts all of an agent's processes, in the workload's Python and environment."""

    def __init__(
        self, directory: RunDirectory, log: Log, python: WorkloadPython, warmup: Warmup
    ) -> None:
        self.log = log
        self.run = directory.run
        self.has_pre_imports = bool(warmup.get("pre_import"))
        self.cluster_env: dict[str, str] = {}
        """The variables that lead a command to the cluster, known once the start is committed."""
        self.run_directory = directory
        self.warmup = warmup
        self._in_use: list[BinaryIO] = []
        self._set_python(python)
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._unclaimed: dict[int, int] = {}
        self._fork_server: ForkServer | None = None
        self._assigned = asyncio.Event()
        self._closed = False
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        if warmup["imports"] is not None or self.has_pre_imports:
            self.fork_server()

    @property
    def directory(self) -> Path:
        return self.run_directory.path

    def assign(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._assigned.set()

    def use_python(self, python: WorkloadPython) -> None:
        """Running processes keep the earlier one, which therefore stays marked as in use."""
        self._set_python(python)
        self.discard_fork_server(_NEW_ENVIRONMENT)

    def new_context(self, spec: ProcessSpec) -> ChildContext:
        """What the next process is told, with a tag of its own. Raises OSError."""
        workdir = spec["workdir"] or self.assignment["workdir"]
        return ChildContext(
            directory=str(self.run_directory.path),
            scratch=str(self.run_directory.scratch()),
            workdir=workdir,
            python_path=[str(self.directory / rundir.UPLOADS)],
            code=workdir if "code" in self.assignment else None,
            silence_timeout=self.assignment["silence_timeout"],
            tag=sweep.new_tag(self.run_directory.run),
        )

    def exit_of(self, pid: int) -> asyncio.Future[int]:
        """A child's exit status. A forked one may have ended before we learnt its pid."""
        future = asyncio.get_running_loop().create_future()
        if pid in self._unclaimed and not os.path.exists(f"/proc/{pid}"):
            future.set_result(self._unclaimed.pop(pid))
        else:
            self._exits[pid] = future
        return future

    def fork_server(self) -> ForkServer:
        """The one that runs, or else a new one."""
        server = self._fork_server
        if not server or server.ended.done() or server.killed_for:
            server = self._fork_server = self._start_fork_server()
        return server

    def spawn(
        self,
        spec: ProcessSpec,
        context: ChildContext,
        stdio: Stdio,
        connection: socket.socket | None,
    ) -> Spawned:
        """Start the command, or an interpreter that asks over the connection what to run."""
        prefix = spec["command_prefix"]
        if not connection:
            command = [*prefix, *spec["command"]]
            return spawn(command, spec["env"], context["workdir"], stdio, tag=context["tag"])
        if spec["start_method"] == "agent":
            command = [sys.executable, "-S", *self._arguments(spec["log"], connection)]
            env = os.environ | spec["env"]
        else:
            command = [*prefix, *self._python_command(spec["log"], connection)]
            env = self._env | spec["env"]
        return spawn(command, env, "/", stdio, connection.fileno(), context["tag"])

    @asynccontextmanager
    async def helper(self, entry_point: str) -> AsyncIterator[asyncio.StreamReader]:
        """What a child of the agent's own Python sends. It is killed when the block ends."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-S", *self._arguments(entry_point, theirs)]
            pid = spawn(command, os.environ, "/", self._own_stdio, theirs.fileno()).pid
        ended = self.exit_of(pid)
        try:
            reader, writer = await asyncio.open_connection(sock=ours)
            with closing(writer):
                yield reader
        finally:
            if not ended.done():
                os.kill(pid, signal.SIGKILL)

    async def require_pre_imports(self) -> None:
        """Raises RemoteError unless the fork server has imported the user's modules."""
        if self._fork_server and self.has_pre_imports and not await self._fork_server.ready:
            fix = "leave that module out of --pre-import"
            raise RemoteError("--pre-import has failed", fix, self.log.last_lines()[-6:])

    def is_workload_python(self, program: str, workdir: str) -> bool:
        """Whether this is the workload's Python, by any of its names in that folder."""
        folder = workdir if "/" in program else os.path.dirname(self.python["executable"])
        return os.path.normpath(os.path.join(folder, program)) in self._python_names

    def command_env(self, extra: Mapping[str, str], workdir: str = "") -> dict[str, str]:
        """The variables of a user's command: a login's, and those that lead to the cluster."""
        workdir = workdir or self.assignment["workdir"]
        # A command must find the variables under which the fork server has imported its modules.
        base = self._env if self.has_pre_imports else self._stated_env
        env = {"PYTHONFAULTHANDLER": "1", **base, **self.cluster_env, "PWD": workdir, **extra}
        env = activated(self.python, env, env)  # It may have its own search paths.
        if "PATH" in extra or not self._is_python_on_path:
            prepend_path(env, "PATH", os.path.dirname(self.python["executable"]))
        uploads = self.directory / rundir.UPLOADS
        if uploads.exists():
            prepend_path(env, "PYTHONPATH", str(uploads.resolve()))  # It keeps this version.
        if "code" in self.assignment:
            env[CODE_VARIABLE] = workdir
            prepend_path(env, "GIT_CEILING_DIRECTORIES", os.path.dirname(workdir))
        return env

    def own_path(self, path: str) -> str:
        """Where a file of this package is by now, since the run directory may have moved."""
        _, is_copy, within = path.rpartition(f"/{rundir.PACKAGE}/")
        return str(self.run_directory.path / rundir.PACKAGE / within) if is_copy else path

    def discard_fork_server(self, reason: str) -> None:
        if self._fork_server:
            self._fork_server.kill(reason)

    def close(self) -> None:
        self._closed = True
        self.discard_fork_server("is no longer needed")

    def _set_python(self, python: WorkloadPython) -> None:
        self._in_use += [mark_in_use(Path(each)) for each in python.get("in_use", [])]
        self.python = python
        self._python_names = _names_of(python["executable"]) if self.has_pre_imports else set()
        self._stated_env = activated(python, os.environ, self.warmup["env"])
        self._env = self.warmup["defaults"] | self._stated_env
        self._is_python_on_path = _is_on_path(python["executable"], self._stated_env)

    def _python_command(self, role: str, connection: socket.socket) -> list[str]:
        # -u also unbuffers C's stdio, so that nothing is lost in a crash.
        python = [self.python["executable"], "-u", "-X", "faulthandler"]
        return [*python, *self._arguments(role, connection)]

    def _arguments(self, role: str, connection: socket.socket) -> list[str]:
        return [str(self.run_directory.path), role, self.run.name, str(connection.fileno())]

    @property
    def _own_stdio(self) -> Stdio:
        return None, self.log.fd, self.log.fd

    def _start_fork_server(self) -> ForkServer:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            command = self._python_command("fork-server", theirs)
            env = self._env | self.warmup["worker_env"]
            pid, failure = spawn(command, env, "/", self._own_stdio, theirs.fileno())
            imports = self.warmup["imports"]
            preloader = "" if imports is None else self.warmup["preloader"]
            ours.send(
                json.dumps([preloader, imports or [], self.warmup.get("pre_import", [])]).encode()
            )
        server = ForkServer(pid, ours, self.exit_of(pid))
        background(self._replace_when_dead(server, failure))
        return server

    async def _replace_when_dead(self, server: ForkServer, failure: Awaitable[str]) -> None:
        await first(self._assigned.wait(), server.ended)
        if not server.ended.done():
            await server.beat(self.assignment["silence_timeout"])
        await server.finish()
        if not self._closed:
            end = server.killed_for or describe_exit(server.ended.result())
            if why := await failure:
                end = f"could not be started: {why}"
            self.log.event(f"the fork server {end}", alarm=end != _NEW_ENVIRONMENT)
            # One that never got ready would only fail again; the next fork will try.
            if server.ready.result() and not self._closed:
                with ignoring(OSError):
                    self.fork_server()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, raw = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                status = os.waitstatus_to_exitcode(raw)
                if pid in self._exits:
                    settle(self._exits.pop(pid), status)
                else:
                    self._unclaimed[pid] = status
                    if len(self._unclaimed) > _UNCLAIMED_KEPT:
                        del self._unclaimed[next(iter(self._unclaimed))]


def _is_on_path(python: str, env: Mapping[str, str]) -> bool:
    """Whether PATH leads to it as it is. /usr/bin in front would hide the user's own programs."""
    folders = os.get_exec_path(env)
    own = os.path.dirname(python)
    if own not in folders:
        return False
    earlier = folders[: folders.index(own)]
    return not any(os.path.exists(f"{each}/python{v}") for each in earlier for v in ("", "3"))


def _names_of(python: str) -> set[str]:
    """The paths in its own folder that lead to this interpreter."""
    paths = map(str, Path(python).parent.glob("python*"))
    return {python, *(each for each in paths if os.path.realpath(each) == os.path.realpath(python))}

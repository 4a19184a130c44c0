"""Makes a path in a task mean what it means to the task's client, or else makes the task fail.

A task runs in its client's directory if this host sees that, through a mount or a shared disk.
Otherwise the workers' copy of the code stands in for it. Python's audit events then show each file
that the task opens. One that is the client's and not this host's raises RuntimeError: zarr would
take FileNotFoundError for zeros, and `glob` any OSError for no files.
"""

from __future__ import annotations

import asyncio
import functools
import json
import os
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask.base import annotate
from distributed import Worker

from ...base.debug import ignoring
from ...base.rpc import Peer, RemoteError
from ...cluster.host import rundir
from ...files.host import project
from ..calls import CLIENT
from . import compat
from .admission import USED_OWN_FILES
from .client_files import ClientFiles, is_within
from .hook._gpulaunch_dask_client import ANNOTATION, Origin

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_EVENTS: dict[str, tuple[bool, tuple[tuple[int, int | None], ...]]] = {
    # Whether it writes, and where each path and its `dir_fd` are among the event's arguments.
    "open": (False, ((0, None),)),
    "os.listdir": (False, ((0, None),)),
    "os.scandir": (False, ((0, None),)),
    "os.mkdir": (True, ((0, 2),)),
    "os.remove": (True, ((0, 1),)),
    "os.rmdir": (True, ((0, 1),)),
    "os.rename": (True, ((0, 2), (1, 3))),
    "os.link": (True, ((1, 3),)),
    "os.symlink": (True, ((1, 2),)),
    "os.truncate": (True, ((0, None),)),
    "shutil.rmtree": (True, ((0, None),)),
}
_CLIENTS_KEPT = 256
_SEVERAL_DIRECTORIES = (
    "{path} is a relative path, but this worker runs tasks of a client in another directory just "
    "now. Give an absolute path (os.path.abspath), or start the cluster with --nthreads 1"
)

_is_task: ContextVar[bool] = ContextVar("is_task", default=False)


@dataclass(eq=False)
class _Task:
    files: ClientFiles
    metadata: dict[str, Any] = field(default_factory=dict)


class TaskFiles:
    """One worker's working directory and audit hook."""

    def __init__(self, worker: Worker, workdir: str, scratch: str, run_directory: str) -> None:
        self._worker = worker
        self._workdir = os.path.realpath(workdir)
        self._agent_socket = os.path.join(run_directory, rundir.SOCKET)
        self._read_only = [self._workdir, str(project.put_path(Path(self._workdir).parents[1]))]
        self._hosts_own = [scratch, run_directory, worker.local_directory, *_system_directories()]
        self._loop_thread = threading.get_ident()
        self._nobody = self._files_of(Origin("", None, "", ""))
        self._clients: dict[str, asyncio.Task[ClientFiles]] = {}
        self._running: tuple[_Task, ...] = ()
        self._cwd = self._workdir
        self._is_checking = threading.local()
        compat.around_tasks(worker, self._run_task)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS:  # Every `id()` is an event, so this must be quick.
                self._on_file_event(event, arguments)

        sys.addaudithook(audit)
        _report_stats(self._on_stat)

    @asynccontextmanager
    async def _run_task(
        self, annotations: dict[str, Any], metadata: dict[str, Any]
    ) -> AsyncIterator[None]:
        origin = annotations.get(ANNOTATION)
        task = _Task(await self._meet(origin) if origin else self._nobody, metadata)
        _is_task.set(True)
        self._set_running((*self._running, task))
        try:
            with annotate(**{ANNOTATION: origin}):  # For the tasks that this one submits.
                yield
        finally:
            self._set_running(tuple(each for each in self._running if each is not task))

    async def _meet(self, origin: str) -> ClientFiles:
        async def find_directory() -> ClientFiles:
            files = self._files_of(Origin(*json.loads(origin)))
            if files.origin.job:
                with ignoring(OSError):
                    files.why_unseen = await self._worker.scheduler.gpulaunch_see_job(
                        worker=self._worker.name, job=files.origin.job, path=files.origin.root
                    )
            await asyncio.to_thread(self._unchecked, files.choose_directory)
            return files

        if origin not in self._clients:
            if len(self._clients) == _CLIENTS_KEPT:
                del self._clients[next(iter(self._clients))]
            self._clients[origin] = asyncio.create_task(find_directory())
        finding = self._clients[origin]
        return finding.result() if finding.done() else await asyncio.shield(finding)

    def _files_of(self, origin: Origin) -> ClientFiles:
        ask = functools.partial(self._ask, origin.client)
        return ClientFiles(origin, self._workdir, self._read_only, self._hosts_own, ask)

    def _ask(self, client: str, question: str, path: str) -> Any:
        """Through the agent. The worker's loop may be waiting for an import that the task is in."""

        async def ask_agent() -> Any:
            streams = await asyncio.open_unix_connection(self._agent_socket)
            with closing(Peer.over_streams(*streams, None)) as agent:
                return await CLIENT.client(agent).ask_client(client, question, path)

        if not client:
            return None
        try:
            with ThreadPoolExecutor(1) as thread:  # The caller's thread may have a loop already.
                return thread.submit(self._unchecked, asyncio.run, ask_agent()).result()
        except (OSError, RemoteError) as error:
            raise RuntimeError(f"A task cannot ask its client about {path}: {error}") from None

    def _set_running(self, tasks: tuple[_Task, ...]) -> None:
        """A process has one working directory, so clients that differ in theirs get neither."""
        self._running = tasks
        wanted = {each.files.directory for each in tasks}
        directory = wanted.pop() if len(wanted) == 1 else self._workdir
        if directory != self._cwd:
            try:
                os.chdir(directory)
            except OSError:  # Its job has ended. `_check` now refuses relative paths.
                directory = self._workdir
                with suppress(OSError):
                    os.chdir(directory)
            self._cwd = directory

    def _on_file_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if getattr(self._is_checking, "now", False):
            return
        writes, places = _EVENTS[event]
        if event == "open":
            writes = bool(arguments[2] & _WRITING)
        for position, base in places:
            path = arguments[position]
            if isinstance(path, int) or (base and arguments[base] not in (None, -1)):
                continue
            path = "." if path is None else os.fsdecode(path)
            if not (event == "os.mkdir" and os.path.isdir(path)):
                self._unchecked(self._check, path, writes)

    def _on_stat(self, path: str, is_found: bool) -> None:
        # Tracebacks and warnings look for a function's source, and do without it.
        if getattr(self._is_checking, "now", False) or path.endswith(".py"):
            return
        if not is_found:
            self._unchecked(self._check, path, False)
        elif "__pycache__" not in path:
            for files in {task.files for task in self._possible_callers()}:
                self._unchecked(files.check_found, os.path.abspath(path))

    def _unchecked(self, function: Any, *arguments: Any) -> Any:
        """Call a function whose own use of files is not a task's."""
        self._is_checking.now = True
        try:
            return function(*arguments)
        finally:
            self._is_checking.now = False

    def _possible_callers(self) -> tuple[_Task, ...]:
        """Libraries use threads of their own, so an event may belong to any task that runs."""
        is_workers_own = threading.get_ident() == self._loop_thread and not _is_task.get()
        return () if is_workers_own else self._running

    def _check(self, path: str, writes: bool) -> None:
        if "__pycache__" in path:
            return
        is_relative = not os.path.isabs(path)
        tasks = self._possible_callers()
        if not tasks:
            full = os.path.normpath(os.path.join(self._workdir, path))
            if writes and is_within(full, self._workdir):
                self._nobody.check(full, writes)
            return
        if is_relative and any(task.files.directory != self._cwd for task in tasks):
            raise RuntimeError(_SEVERAL_DIRECTORIES.format(path=path))
        full = os.path.abspath(path)
        for files in {task.files for task in tasks}:
            files.check(full, writes, is_relative)
        if is_relative:
            for task in tasks:
                if USED_OWN_FILES not in task.metadata and task.files.is_own(full, writes):
                    task.metadata[USED_OWN_FILES] = True


def _report_stats(on_stat: Callable[[str, bool], None]) -> None:
    """`os.stat` has no audit event, but `os.path.exists` and so zarr 2 go by it."""
    original = os.stat

    @functools.wraps(original)
    def stat(path: Any, *, dir_fd: int | None = None, **keywords: Any) -> os.stat_result:
        if dir_fd is not None or isinstance(path, int):
            return original(path, dir_fd=dir_fd, **keywords)
        try:
            found = original(path, **keywords)
        except FileNotFoundError:
            on_stat(os.fsdecode(path), False)
            raise
        on_stat(os.fsdecode(path), True)
        return found

    stat.__module__ = "os"  # So that it is pickled by its name.
    for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supporting.add(stat)
    os.stat = stat


def _system_directories() -> list[str]:
    """Those that belong to each machine: its software, and the caches that it was told of."""
    caches = [
        value
        for name, value in os.environ.items()
        if ("CACHE" in name or name.endswith("_HOME")) and os.path.isabs(value)
    ]
    compiled = os.path.join(tempfile.gettempdir(), "torchinductor_" + os.environ.get("USER", ""))
    system = ["/proc", "/sys", "/dev", "/etc", "/run", "/usr", "/lib", "/lib64", "/bin", "/sbin"]
    programs = filter(os.path.isabs, os.get_exec_path())
    return [*system, *programs, sys.prefix, sys.base_prefix, *caches, compiled]

"""The scheduler's part in giving each client workers that run its code, and see its files.

A client introduces itself before it connects. If the workers have other code, they are renewed
as soon as nobody uses them. `hook` has the client's end, and `task_files` the workers'.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler
from distributed.comm.core import Comm
from distributed.diagnostics.plugin import SchedulerPlugin

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import RemoteError
from ...base.waiting import background, first, settle
from ..calls import AdmissionCalls
from ..messages import Activity
from . import compat
from .hook._gpulaunch_dask_client import ANNOTATION, INTRODUCE, REFUSE_KEYS, Origin
from .import_path import ImportPath, can_share

_CLIENT_ANSWER_TIMEOUT = 60.0
"""For a client to say whether it has a file, and for the workers to take its import path."""
_CLIENT_LEAVING_TIMEOUT = 2.0
"""How long a client with other code waits for the workers' last user to leave."""
USED_OWN_FILES = "gpulaunch-used-own-files"
"""In a task's metadata: it has read or written its client's own files by a relative path."""
_TURN_INTERVAL = 0.25
_SAME_TASK = (
    "{key} is also a task of another client, and Dask runs it only once. But it uses a relative "
    "path, which names another file for this client. Give it an absolute path (os.path.abspath)"
)


@dataclass(eq=False)
class _Client:
    """A client that has introduced itself."""

    comm: Comm
    job: int | None
    client: str
    process: str
    root: str
    folders: list[str]
    """Those of `root` from which it imports."""
    snapshot: str
    """Empty if it cannot tell its code, and so takes the workers as they are."""
    questions: dict[int, asyncio.Future[Any]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"job {self.job}" if self.job else f"a client ({self.process})"


class Admission(SchedulerPlugin):
    """Admits clients, and answers `ClientCalls` by asking them."""

    def __init__(
        self,
        scheduler: Scheduler,
        agent: AdmissionCalls,
        activity: Callable[[], Activity],
        workdir: str,
        forget_user_code: Callable[[], object],
    ) -> None:
        self._scheduler = scheduler
        self._agent = agent
        self._activity = activity
        self._workdir = workdir
        self._forget_user_code = forget_user_code
        self._import_path = ImportPath()
        self._admitted: dict[str, _Client] = {}
        self._waiting: list[_Client] = []
        self._changing_code = asyncio.Lock()
        self._numbers = itertools.count()
        self._borrowers: defaultdict[Any, list[tuple[str, list[Any]]]] = defaultdict(list)
        """By unfinished task: the other clients that need it too, with the keys that they await."""
        scheduler.handlers |= {
            INTRODUCE: self._serve,
            "gpulaunch_see_job": self._see_job,
        }

    async def change_code(self, snapshot: str | None) -> list[int]:
        """Put this code in place for a restart, unless jobs are connected. Returns those jobs."""
        async with self._changing_code:
            jobs = sorted({each.job for each in self._admitted.values() if each.job})
            if snapshot and not jobs:
                await self._agent.change_workers_code(snapshot, restart=False)
            return jobs

    # Admitting

    async def _serve(self, comm: Comm) -> None:
        """Talk to one client, for as long as it lasts."""
        with ignoring(OSError):
            await comm.write(await self._agent.workers_snapshot())
            client = _Client(comm, **await comm.read())
            self._waiting.append(client)
            background(self._admit(client))
            try:
                while True:
                    number, answer = await comm.read()
                    if number in client.questions:
                        settle(client.questions[number], answer)
            finally:
                comm.abort()
                self._admitted.pop(client.client, None)
                for question in client.questions.values():
                    settle(question, None)

    async def _admit(self, client: _Client) -> None:
        with ignoring(OSError):
            try:
                may_wait = False
                if client.job:
                    client.snapshot, may_wait = await self._agent.describe_job(client.job)
                # A client that has just ended takes a moment to leave.
                if not await self._try_for(client, _CLIENT_LEAVING_TIMEOUT):
                    await self._wait_for_turn(client, may_wait)
            except RemoteError as error:
                await client.comm.write({"error": (error.what, error.fix)})
            else:
                await client.comm.write({})
            finally:
                self._waiting.remove(client)

    async def _wait_for_turn(self, client: _Client, may_wait: bool) -> None:
        users = ", ".join(self._users(client)) or str(self._waiting[0])
        what = f"Dask's workers run other code than this client has, and are in use by {users}"
        if not may_wait:
            raise RemoteError(what, "again later, or as a job with `gpulaunch submit`, which waits")
        await client.comm.write({"note": f"{what}; this job waits for its turn"})
        await self._try_for(client, math.inf)

    async def _try_for(self, client: _Client, seconds: float) -> bool:
        deadline = timeouts.Deadline(seconds)
        while True:
            async with self._changing_code:
                fits = not client.comm.closed() and await self._make_workers_fit(client)
                if client.comm.closed():
                    raise ConnectionError("the client has left")
                if fits:
                    self._admitted[client.client] = client
                    return True
            if not deadline.remaining:
                return False
            await asyncio.sleep(_TURN_INTERVAL)

    async def _make_workers_fit(self, client: _Client) -> bool:
        is_back = client.job and any(each.job == client.job for each in self._admitted.values())
        likeness = "same"
        if client.snapshot and not is_back:
            likeness = await self._agent.compare_code(client.snapshot)
        folders = self._import_path.folders
        if not can_share(self._workdir, folders, client.folders):
            likeness = "different"

        may_renew = likeness != "same" and client is self._waiting[0] and not self._users(client)
        if may_renew:
            await self._renew_workers(client.snapshot)
            await self._import_from(client.folders)
        elif likeness == "different":
            return False
        elif not set(client.folders) <= set(folders):
            await self._import_from([*folders, *client.folders])
        return True

    async def _renew_workers(self, snapshot: str) -> None:
        before = set(self._scheduler.workers.values())
        self._forget_user_code()
        try:
            snapshot = snapshot or await self._agent.workers_snapshot()
            await self._agent.change_workers_code(snapshot, restart=True)
        finally:  # Those that are left have the old code: their hosts have failed, or are cut off.
            for worker in before & set(self._scheduler.workers.values()):
                await compat.remove_for_restart(self._scheduler, worker.address)

    async def _import_from(self, folders: list[str]) -> None:
        plugin = ImportPath(folders)
        registering = asyncio.create_task(compat.register_worker_plugin(self._scheduler, plugin))
        await first(registering, timeout=_CLIENT_ANSWER_TIMEOUT)  # A task may hold the GIL.
        self._import_path.teardown()
        self._import_path = ImportPath(folders)
        self._import_path.add_below(self._workdir)  # Graphs are unpickled here too.

    def _users(self, newcomer: _Client) -> list[str]:
        """Who and what uses the workers. The newcomer's own idle clients do not count."""
        others = [each for each in self._admitted.values() if each.process != newcomer.process]
        users = list(dict.fromkeys(map(str, others)))
        activity = self._activity()
        counts = {
            "other clients": activity["clients"]
            - len(self._admitted.keys() & self._scheduler.clients),
            "unfinished tasks": activity["running"] + activity["waiting"],
            "results that are held": activity["held"],
        }
        return users or [f"{noun} ({count:,})" for noun, count in counts.items() if count]

    # For the workers

    async def ask_client(self, client: str, question: str, path: str) -> Any:
        asked = self._admitted.get(client)
        if not asked:
            return None
        number = next(self._numbers)
        answer = asked.questions[number] = asyncio.Future()
        try:
            with ignoring(OSError):
                await asked.comm.write((number, question, os.fsencode(path)))
                await first(answer, timeout=_CLIENT_ANSWER_TIMEOUT)
        finally:
            del asked.questions[number]
        return answer.result() if answer.done() else None

    async def _see_job(self, worker: str, job: int, path: str) -> str:
        """Have that worker's host see the job's directory. Returns why it cannot, if so."""
        try:
            await self._agent.show_job(worker, job, path)
        except RemoteError as error:
            return "; ".join(filter(None, [error.what, error.fix]))
        return ""

    # Dask runs equal tasks of two clients once, though a relative path in them names two files.

    def update_graph(
        self, scheduler: Scheduler, *, client: str, keys: Any, tasks: list[Any], **more: Any
    ) -> None:
        borrower = self._admitted.get(client)
        if not borrower:
            return
        roots: dict[str, str] = {}
        awaited = list(keys)
        for key in tasks:
            task = scheduler.tasks[key]
            origin = (task.annotations or {}).get(ANNOTATION)
            if origin and origin not in roots:
                roots[origin] = Origin(*json.loads(origin)).root
            if origin and roots[origin] != borrower.root:
                if self._refuse_if_not_theirs(key, client, awaited):
                    return
                if task.state != "memory":
                    self._borrowers[key].append((client, awaited))

    def transition(self, key: Any, start: str, finish: str, *rest: Any, **more: Any) -> None:
        if finish in ("memory", "erred", "forgotten"):
            for client, awaited in self._borrowers.pop(key, ()):
                self._refuse_if_not_theirs(key, client, awaited)

    def _refuse_if_not_theirs(self, key: Any, client: str, awaited: list[Any]) -> bool:
        task = self._scheduler.tasks.get(key)
        if not (task and task.metadata and task.metadata.get(USED_OWN_FILES)):
            return False
        message = {"op": REFUSE_KEYS, "keys": awaited, "message": _SAME_TASK.format(key=key)}
        self._scheduler.client_send(client, message)
        return True

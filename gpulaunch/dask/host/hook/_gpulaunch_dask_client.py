"""Makes a Dask client introduce itself to a cluster that has a synced directory.

The scheduler learns which code the client has, and admits it once the workers run that. Its tasks
carry its directory. While it is connected it answers the workers' questions about its files.

Dask loads this file as a preload into any Python of the user's, which may lack gpulaunch. So it
stands alone, and its patches of `Client` are here and not in `compat`.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

VARIABLE = "_GPULAUNCH_DASK_CLIENT"
"""JSON: the scheduler's address and, on a controller, `directory` and `send_code`, a command."""
ANNOTATION = "gpulaunch"
INTRODUCE = "gpulaunch-introduce"
REFUSE_KEYS = "gpulaunch-refuse-keys"


class Origin(NamedTuple):
    """Where a task comes from. The paths are those of the client's machine."""

    client: str
    job: int | None
    root: str
    """The job's directory, or the synced one. Empty if the client has neither."""
    cwd: str


def _error(what: str, fix: str) -> Exception:
    return RuntimeError(f"{what}. Try: {fix}" if fix else what)


class Code(NamedTuple):
    """How the clients of one scheduler come by their code."""

    job: int | None = None
    directory: str = ""
    """The job's, or the synced one if this machine has it."""
    send: Callable[[str], str] | None = None
    """Gives that directory's snapshot. Sends it, unless it is the workers' own, the argument."""
    error: Callable[[str, str], Exception] = _error


def introduce_clients(address: str, code: Code | None) -> None:
    """From now on, this process's clients of that scheduler introduce themselves, or do not."""
    from distributed import Client

    if not hasattr(Client, "_gpulaunch_code"):  # Dask runs this file anew for each client.
        _patch(Client)
    Client._gpulaunch_code[address] = code  # type: ignore[attr-defined]


def kind_of(path: str) -> str:
    """What is at a path: a "directory", a "file", or nothing."""
    if os.path.isdir(path):
        return "directory"
    return "file" if os.path.lexists(path) else ""


def digest_of(path: str) -> str | None:
    """A digest of a file's content, or None if there is no file to read."""
    with suppress(OSError):
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            return _digest(path, info.st_size, info.st_ctime_ns)
    return None


@lru_cache(4096)
def _digest(path: str, size: int, changed: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def names_in(path: str) -> list[bytes]:
    """What a directory holds, apart from hidden files and bytecode."""
    with suppress(OSError):
        names = os.listdir(os.fsencode(path))
        return [name for name in names if not name.startswith((b".", b"__pycache__"))]
    return []


QUESTIONS: dict[str, Callable[[str], Any]] = {
    "kind": kind_of,
    "digest": lambda path: digest_of(path) or "",
    "names": names_in,
}
"""What a worker can ask a client about a path. No answer is None, which stands for silence."""


def _patch(kind: Any) -> None:
    from dask.base import annotate

    connect = kind._ensure_connected
    submit = kind._graph_to_futures
    close = kind._close

    async def introduce_and_connect(client: Any, timeout: float | None = None) -> None:
        code = client.scheduler and kind._gpulaunch_code.get(client.scheduler.address)
        earlier = client._gpulaunch
        if code and not (earlier and earlier.is_open()):
            try:
                client._gpulaunch = _Introduction(client, code)
                await client._gpulaunch.make(timeout)
            except OSError:
                client._gpulaunch.close()  # Or the next attempt would take it for complete.
                raise  # Dask closes the client, or tries again.
            except Exception:
                await client._close()
                raise
        await connect(client, timeout)

    def submit_with_origin(client: Any, *arguments: Any, **keywords: Any) -> Any:
        if not client._gpulaunch:
            return submit(client, *arguments, **keywords)
        with annotate(**{ANNOTATION: client._gpulaunch.origin()}):
            return submit(client, *arguments, **keywords)

    async def close_both(client: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            await close(client, *arguments, **keywords)
        finally:
            if client._gpulaunch:
                client._gpulaunch.close()

    kind._gpulaunch_code = {}
    kind._gpulaunch = None
    kind._ensure_connected = introduce_and_connect
    kind._graph_to_futures = submit_with_origin
    kind._close = close_both


class _Introduction:
    """A client's second connection to the scheduler. `admission` has the other end."""

    def __init__(self, client: Any, code: Code) -> None:
        self.comm: Any = None
        self._client = client
        self._code = code
        self._root = code.directory and os.path.realpath(code.directory)

    async def make(self, timeout: float | None) -> None:
        from distributed.comm.core import connect

        client = self._client
        code = self._code
        _refuse_other_modules(code)
        comm = await connect(client.scheduler.address, timeout, **client.connection_args)
        self.comm = comm
        await comm.write({"op": INTRODUCE, "reply": False})
        workers_snapshot = await asyncio.wait_for(comm.read(), timeout)
        snapshot = await asyncio.to_thread(code.send, workers_snapshot) if code.send else ""
        await comm.write(
            {
                "client": client.id,
                "process": f"process {os.getpid()} on {os.uname().nodename}",
                "job": code.job,
                "root": self._root,
                "folders": _import_folders(self._root),
                "snapshot": snapshot,
            }
        )
        await self._wait_for_admission()
        client._stream_handlers[REFUSE_KEYS] = self._fail_futures
        self._answering = asyncio.create_task(self._answer_questions())

    def origin(self) -> str:
        cwd = ""
        with suppress(FileNotFoundError):
            cwd = os.getcwd()
        return json.dumps(Origin(self._client.id, self._code.job, self._root, cwd))

    def is_open(self) -> bool:
        return self.comm is not None and not self.comm.closed()

    def close(self) -> None:
        if self.comm:
            self.comm.abort()

    async def _wait_for_admission(self) -> None:
        while True:
            message = await self.comm.read()
            if "error" in message:
                raise self._code.error(*message["error"])
            if "note" not in message:
                return
            print(f"gpulaunch: {message['note']}", file=sys.stderr, flush=True)

    async def _answer_questions(self) -> None:
        with suppress(OSError):
            while True:
                number, question, path = await self.comm.read()
                answer = await asyncio.to_thread(QUESTIONS[question], os.fsdecode(path))
                await self.comm.write((number, answer))

    def _fail_futures(self, keys: list[Any], message: str) -> None:
        for key in keys:
            state = self._client.futures.pop(key, None)  # Or a later result would finish it.
            if state:
                state.set_error(RuntimeError(message), None)


def _import_folders(root: str) -> list[str]:
    """The folders of the path that are in `root`, relative to it."""
    paths = [os.path.realpath(each) for each in sys.path]
    own = [each for each in paths if root and f"{each}/".startswith(f"{root}/")]
    return [os.path.relpath(each, root) for each in own if not each.endswith("-packages")]


def _refuse_other_modules(code: Code) -> None:
    """A client in another project, or another worktree, has other modules under the same names."""
    if not code.directory:
        return
    harmless = (sys.prefix, sys.base_prefix, code.directory, os.path.realpath(code.directory))
    installed = tuple(f"{each}/" for each in harmless)
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(path, str) or path.startswith(installed) or "-packages/" in path:
            continue
        ending = "/__init__.py" if path.endswith("/__init__.py") else ".py"
        synced = os.path.join(code.directory, *name.split(".")) + ending
        if name != "__main__" and digest_of(synced) not in (None, digest_of(path)):
            raise code.error(
                f"this client has {path}, but its tasks would run {synced}",
                "run it in that directory, or start a cluster for this one under another --name",
            )


def _run_sender(command: list[str], snapshot: str) -> str:
    sender = subprocess.run([*command, snapshot], stdout=subprocess.PIPE, text=True)
    if sender.returncode:
        raise RuntimeError("gpulaunch could not send this client's code to the workers")
    return sender.stdout.strip()


async def dask_setup(client: Any) -> None:
    """Run the preloads of the user's own YAML files, whose place this one has taken."""
    import dask
    from distributed.preloading import process_preloads

    config = dask.config.collect(env={})
    preloads = dask.config.get("distributed.client.preload", None, config=config) or []
    await process_preloads(client, preloads, []).start()


def _follow_variable() -> None:
    settings = json.loads(os.environ[VARIABLE])
    if "send_code" in settings:
        send = partial(_run_sender, settings["send_code"])
        code = Code(directory=settings["directory"], send=send)
    else:
        job = int(os.environ.get("GPULAUNCH_JOB_ID", 0)) or None
        code = Code(job, os.environ.get("_GPULAUNCH_CODE", ""))
    introduce_clients(settings["address"], code)


if not __package__ and os.environ.get(VARIABLE):
    _follow_variable()

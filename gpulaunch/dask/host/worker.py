"""A Dask worker. It answers to its agent, either directly or through a Nanny."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
from distributed import Nanny, Worker
from distributed.core import Status
from distributed.utils import import_term

from ...base import timeouts
from ...base.debug import ignoring
from ...base.rpc import Peer
from ...base.waiting import background, first, until
from ...cluster.calls import CHILD, PARENT
from ...cluster.host import rundir
from ...cluster.messages import ChildContext
from ...stacks.host.hook import _gpulaunch_responder as responder
from ...stacks.host.tasks import tasks_path
from ..calls import WORKER_PARENT
from ..messages import DaskProcessSpec, WorkerExit, WorkerReady
from . import compat, cuda
from .common import configure
from .http_guard import guard_http_ports
from .profiler import PauseIdleProfiler
from .running_tasks import RecordRunningTasks
from .task_files import TaskFiles

_HANDOVER = 0.5  # Clients get this long to fetch what was finished during the grace.
_UCX_WITHOUT_GPU = {
    f"{section}.{key}": False
    for section in ("distributed.comm.ucx", "distributed-ucxx")
    for key in ("create-cuda-context", "cuda-copy", "nvlink")
}


async def run_worker(spec: DaskProcessSpec, context: ChildContext, agent: Peer) -> None:
    keywords = configure(spec, context) | _merged_with_config(spec, context)
    keywords |= {"name": spec["name"]}
    closed = WorkerExit(reason=None, lifetime_restart=False)

    def on_close(reason: str) -> None:
        closed["reason"] = closed["reason"] or reason

    kind = import_term(spec["worker_class"]) if spec["worker_class"] else Worker
    if spec["nanny"] or _is_nanny(kind):
        server = _new_nanny(kind, spec, context, agent, keywords)
        compat.on_nanny_closing(server, on_close)
    else:
        for key, value in (dask.config.get("distributed.nanny.environ") or {}).items():
            if value is not None:
                os.environ.setdefault(key, str(value))  # From this host's own configuration.
        server = _new_worker(kind, spec, context, on_close, spec["scheduler_address"], **keywords)
        closed["lifetime_restart"] = getattr(server, "lifetime_restart", False)

    agent.handlers |= CHILD.handlers(_WorkerCloser(server))
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: background(server.close(reason="signal-SIGTERM"))
    )
    await server
    fraction = dask.config.get("distributed.worker.memory.terminate")
    limit = None if isinstance(server, Nanny) else server.memory_manager.memory_limit
    terminate_at = int(limit * fraction) if limit and fraction else None
    PARENT.client(agent).report_ready(WorkerReady(terminate_at=terminate_at))
    await server.finished()
    await first(WORKER_PARENT.client(agent).report_close(closed), timeout=timeouts.LAST_MESSAGE)


def _merged_with_config(spec: DaskProcessSpec, context: ChildContext) -> dict[str, Any]:
    """Resources and preloads. Dask reads these from its configuration only if it is given none."""
    resources = spec["default_resources"] | (dask.config.get("distributed.worker.resources") or {})
    keywords: dict[str, Any] = {"resources": resources | spec["keywords"]["resources"]}
    if spec["preload"]:
        shipped = os.path.join(context["directory"], rundir.PRELOADS)
        configured = dask.config.get("distributed.worker.preload") or []
        keywords["preload"] = [
            *([configured] if isinstance(configured, str) else configured),
            *(os.path.join(shipped, p) if p.endswith(".py") else p for p in spec["preload"]),
        ]
    return keywords


def _new_worker(
    kind: Any,
    spec: DaskProcessSpec,
    context: ChildContext,
    on_close: Callable[[str], object],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Set up this process's GPU, and make its worker."""
    responder.start()
    guard_http_ports()
    cuda.set_up(spec)
    if isinstance(kind, type) and issubclass(kind, Worker):
        recording = RecordRunningTasks(tasks_path(context["directory"], spec["log"]))
        keywords["plugins"] = [*keywords.get("plugins", ()), PauseIdleProfiler(), recording]
    worker = kind(*arguments, **keywords | _spilling(spec))
    if isinstance(worker, Worker):
        compat.close_promptly(worker, on_close)
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            worker.metrics.pop("rmm", None)  # It starts CUDA, for which the driver makes all queue.
        if context["code"]:
            TaskFiles(worker, context["code"], context["scratch"], context["directory"])
        worker.handlers["finish_tasks"] = lambda grace: _finish_tasks(worker, grace)
    return worker


def _spilling(spec: DaskProcessSpec) -> dict[str, Any]:
    if spec["device_memory_limit"] is None:
        return {}
    limit = spec["keywords"]["memory_limit"]
    target = dask.config.get("distributed.worker.memory.target") or 1
    limits = {
        "device_memory_limit": spec["device_memory_limit"],
        "memory_limit": int(limit * target),
    }
    return {"data": (compat.device_host_file(), limits)}


def _is_nanny(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Nanny)


def _new_nanny(
    kind: Any, spec: DaskProcessSpec, context: ChildContext, agent: Peer, keywords: dict[str, Any]
) -> Any:
    """A Nanny that keeps off the GPU. Its worker inherits its variables, CPUs and `sys.path`."""
    nanny_class = kind if _is_nanny(kind) else Nanny
    worker_class = Worker if _is_nanny(kind) else kind

    async def instantiate(nanny: Nanny) -> Any:
        status = await nanny_class.instantiate(nanny)
        if nanny.pid:  # The pid and the memory that `status` shows are the worker's.
            await PARENT.client(agent).hello(nanny.pid)
        return status

    if spec["keywords"]["protocol"] == "ucx":
        dask.config.set(_UCX_WITHOUT_GPU)
    keywords["worker_port"] = keywords.pop("port", 0)
    keywords["worker_class"] = partial(_new_worker_under_nanny, worker_class, spec, context)
    reporting = type(nanny_class.__name__, (nanny_class,), {"instantiate": instantiate})
    return reporting(spec["scheduler_address"], **keywords)


def _new_worker_under_nanny(
    kind: Any, spec: DaskProcessSpec, context: ChildContext, /, **keywords: Any
) -> Any:
    """Runs in the process that the Nanny has started."""
    if spec["keywords"]["protocol"] == "ucx":
        dask.config.set(dict.fromkeys(_UCX_WITHOUT_GPU))
    configure(spec, context)
    return _new_worker(kind, spec, context, lambda reason: None, **keywords)


class _WorkerCloser:
    """Answers `ChildCalls`."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def close(self, grace: float) -> None:
        background(self._close(grace))

    async def _close(self, grace: float) -> None:
        server = self._server
        if isinstance(server, Worker):
            await _finish_tasks(server, grace)
        elif isinstance(server, Nanny) and server.worker_address:
            with ignoring(OSError, asyncio.TimeoutError):
                finishing = server.rpc(server.worker_address).finish_tasks(grace=grace)
                await asyncio.wait_for(finishing, grace + timeouts.LAST_MESSAGE)
        await server.close(reason="gpulaunch-close")


async def _finish_tasks(worker: Worker, grace: float) -> None:
    """Start no further task, and give the running ones `grace` seconds."""
    if worker.status in (Status.running, Status.paused) and compat.runs_tasks(worker):
        compat.stop_starting_tasks(worker)
        if await until(lambda: not compat.runs_tasks(worker), grace, interval=0.05):
            await asyncio.sleep(_HANDOVER)
        else:
            await first(compat.unregister_expected(worker), timeout=timeouts.LAST_MESSAGE)

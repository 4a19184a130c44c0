"""`Cluster`: gpulaunch as a `distributed.deploy.Cluster`."""

# The methods that we inherit have no annotations.
# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator, Generator, Iterable
from contextlib import asynccontextmanager, suppress
from subprocess import CompletedProcess
from typing import Any, NoReturn, Self

from dask.utils import parse_timedelta
from distributed import Client
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster as DaskCluster
from distributed.objects import SchedulerInfo
from tornado.ioloop import IOLoop

from gpulaunch.base.waiting import background
from gpulaunch.cluster.api.loop_thread import BackgroundContext, before_exit
from gpulaunch.cluster.api.options import LibraryReporter, Words, start_layers
from gpulaunch.cluster.lifecycle.leased_cluster import leased_cluster
from gpulaunch.cluster.lifecycle.request import Request, make_request
from gpulaunch.errors import Error, Problem
from gpulaunch.files import api as files
from gpulaunch.jobs import api as jobs
from gpulaunch.options import OptionSource
from gpulaunch.reporter import Reporter

from . import security
from .access import ClientAccess, watched_access
from .client import prepare_client
from .code import introduce_clients
from .host import compat

_CLIENT_CLOSE_TIMEOUT = 5.0


class Cluster(DaskCluster):
    """A cluster that lasts until it is closed, or until its lease runs out without us.

    `hosts` is a hostfile, a list of its lines, or None inside a batch allocation. The options
    are the flags of `gpulaunch run`, with underscores.
    """

    _supports_scaling = False
    scheduler_comm: Any

    def __init__(
        self,
        hosts: str | os.PathLike[str] | Iterable[str] | None = None,
        *,
        asynchronous: bool = False,
        loop: IOLoop | None = None,
        replace: bool = False,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        reporter = self._reporter = LibraryReporter()
        layers = start_layers(hosts, {**options, "config": config}, "Cluster")
        layers.insert(0, OptionSource({"dask": True}))
        request = make_request(layers, reporter, is_held=True)
        self._max_time = request.options.max_time
        self._context = _hold_cluster(request, reporter, replace)
        self._background: BackgroundContext[ClientAccess] | None = None
        self._dashboard_link = ""
        self._starting: asyncio.Future[None] | None = None
        super().__init__(asynchronous=asynchronous, loop=loop)
        self._asynchronous = asynchronous
        if not asynchronous:
            self._loop_runner.start()
            try:
                self._background = BackgroundContext(self._context)
                self._background.enter()
                self.sync(self._start_once)
                before_exit(self.close)
            except BaseException:
                self.close()
                raise

    @property
    def dashboard_link(self) -> str:
        return self._dashboard_link

    @property
    def workers(self) -> dict[str, dict[str, Any]]:
        """What the scheduler knows of each worker, by the worker's name."""
        return {each["name"]: each for each in list(self.scheduler_info["workers"].values())}

    def submit(self, command: jobs.Command, **keywords: Any) -> Any:
        """Queue a job, or a sweep, as `gpulaunch.submit` does. It ends with this cluster."""
        return jobs.submit(command, name=self.name, **keywords)

    def exec(self, command: jobs.Command, **keywords: Any) -> CompletedProcess[Any]:
        """Run a job and wait for it, as `gpulaunch.exec` does."""
        return jobs.exec(command, name=self.name, **keywords)

    def put(self, paths: Words, **keywords: Any) -> dict[str, Any]:
        """Send files to the hosts, as `gpulaunch.put` does."""
        return files.put(paths, name=self.name, **keywords)

    def get(self, paths: Words = (), **keywords: Any) -> dict[str, Any]:
        """Fetch a result, as `gpulaunch.get` does. This also works once the cluster is closed."""
        return files.get(paths, name=self.name, **keywords)

    def scale(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raises NotImplementedError: the hosts decide how many workers there are."""
        raise NotImplementedError(
            "a gpulaunch cluster has the workers of its hosts, so it cannot scale or adapt. Change "
            f"its hosts with `gpulaunch add HOST --name {self.name}` and "
            f"`gpulaunch remove HOST --name {self.name}`"
        )

    adapt = scale

    def close(self, timeout: float | None = None) -> Any:
        """Close its clients and stop the cluster. Raises StopError if anything may be left."""
        if self.asynchronous:
            return self._close()
        try:
            if self.status != Status.closed:
                with suppress(RuntimeError, TimeoutError):  # Its loop may be gone, or stuck.
                    self.sync(self._disconnect, callback_timeout=timeout)
            self._loop_runner.stop()
        finally:
            if self._background:
                self._background.close()
            security.forget_stopped_clusters()
        return None

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    async def __aenter__(self) -> Self:
        return await self

    def get_client(self) -> Client:
        """The current client if it is this cluster's, else a new one."""
        client: Client = super().get_client()
        return client

    def __await__(self) -> Generator[Any, None, Self]:
        async def started() -> Self:
            if self._asynchronous:
                await self._start_once()
            return self

        return started().__await__()

    async def __aexit__(self, *exception: object) -> None:
        await (self._close() if self._asynchronous else asyncio.to_thread(self.close))

    async def _start_once(self) -> None:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        await self._starting

    async def _start(self) -> None:
        self._background = self._background or BackgroundContext(self._context)
        try:
            access = await self._background.enter_async()
            self.name = access.record.name
            self.security = prepare_client(access)
            self._dashboard_link = access.dashboard or ""
            arguments = self.security.get_connection_args("client")
            self.scheduler_comm = rpc(access.address, connection_args=arguments)
            await super()._start()
            await self._refresh_workers()
            if self._max_time:
                asyncio.get_running_loop().call_later(
                    self._max_time, lambda: background(self._stop_at_max_time())
                )
        except BaseException:
            await self._close()
            raise

    async def _close(self) -> None:
        try:
            await self._disconnect()
        finally:
            if self._background:
                await self._background.close_async()
            security.forget_stopped_clusters()

    async def _stop_at_max_time(self) -> None:
        if self.status == Status.running:
            self._reporter.warn(Problem("max_time", "has run out, so the cluster is stopped"))
            try:
                await self._close()
            except Error as error:  # No caller waits for this stop.
                for problem in error.problems:
                    self._reporter.warn(problem)

    async def _refresh_workers(self) -> None:
        # Some releases of the base class see only the first five workers.
        self.scheduler_info = SchedulerInfo(await self.scheduler_comm.identity(n_workers=-1))

    async def _disconnect(self) -> None:
        clients = compat.clients_of(self)
        with suppress(OSError):  # A dead scheduler must not keep us from cleaning up.
            async with asyncio.timeout(_CLIENT_CLOSE_TIMEOUT):
                await asyncio.gather(*(client.close() for client in clients), super()._close())
        self.status = Status.closed

    async def _wait_for_workers(self, n_workers: int = 0, timeout: Any = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = timeout and loop.time() + parse_timedelta(timeout)
        while True:
            await self._refresh_workers()
            running = sum(worker["status"] == "running" for worker in self.workers.values())
            if running >= n_workers:
                return
            if deadline and loop.time() > deadline:
                raise TimeoutError(f"Only {running}/{n_workers} workers arrived after {timeout}")
            await asyncio.sleep(0.1)


@asynccontextmanager
async def _hold_cluster(
    request: Request, reporter: Reporter, replace: bool
) -> AsyncIterator[ClientAccess]:
    async with (
        leased_cluster(request, reporter, replace) as leased,
        watched_access(leased.connection) as access,
    ):
        options = dataclasses.replace(request.options, name=access.record.name)
        introduce_clients(access.record, access.address, options)
        yield access

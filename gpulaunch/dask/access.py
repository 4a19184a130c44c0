"""How a client here gets to a cluster: directly where it can, else through a tunnel."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from gpulaunch.base import timeouts
from gpulaunch.base.tls import tls_context
from gpulaunch.cluster import local_info
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.tunnel import Tunnel
from gpulaunch.cluster.plan.network import is_loopback
from gpulaunch.cluster.state.record import HostRecord, Record, name_flag
from gpulaunch.cluster.status import status
from gpulaunch.errors import Problem, StateError

from .code import client_variables
from .messages import dask_report
from .record import client_settings, endpoints_of

_NO_WORKERS_TIMEOUT = 5.0
"""How long `run` is silent about a cluster that has no worker."""
_DIRECT_CONNECTION_TIMEOUT = 2.0
"""After this, a client takes a tunnel."""
_WATCH_INTERVAL = 1


@dataclass(frozen=True)
class ClientAccess:
    """The addresses at which a client on this machine reaches a cluster."""

    record: Record
    address: str
    dashboard: str | None
    has_gpu: bool

    def environment(self) -> dict[str, str]:
        keys = str(self.record.directory)
        settings = client_settings(self.record)
        variables = settings.environment(self.address, keys, self.has_gpu, self.dashboard)
        return variables | client_variables(self.record, self.address)


def client_environment(record: Record, host: HostRecord, run_directory: str) -> dict[str, str]:
    """The variables with which a plain `Client()` connects on one of the cluster's hosts."""
    address = endpoints_of(record)["scheduler"]
    dashboard = _dashboard_from(record, host.machine)
    has_gpu = bool(host.visible_devices)
    variables = client_settings(record).environment(address, run_directory, has_gpu, dashboard)
    return variables | client_variables(record, address, run_directory)


def direct_access(record: Record) -> ClientAccess:
    """The access without a tunnel, for a client that will outlive us."""
    has_gpu = client_settings(record).protocol == "ucx" and local_info.has_gpu()
    return ClientAccess(
        record, endpoints_of(record)["scheduler"], direct_dashboard(record), has_gpu
    )


def direct_dashboard(record: Record) -> str | None:
    return _dashboard_from(record, local_info.machine())


def _dashboard_from(record: Record, machine: str | None) -> str | None:
    """The dashboard's address as that machine reaches it without a tunnel, if it does."""
    host = endpoints_of(record)["dashboard_host"]
    port = endpoints_of(record)["dashboard_port"]
    if not client_settings(record).has_dashboard or (
        is_loopback(host) and record.master.machine != machine
    ):
        return None
    host = scheduler_socket(record)[0] if host in ("0.0.0.0", "::") else host
    return _link(f"[{host}]" if ":" in host else host, port)


@asynccontextmanager
async def dashboard_tunnel(cluster: ClusterConnection, same_port: bool) -> AsyncIterator[str]:
    """A tunnel to Dask's web dashboard. Gives its link."""
    record = cluster.record
    if not client_settings(record).has_dashboard:
        what = f"cluster {record.name!r} has no web dashboard"
        raise StateError(Problem("", what, "start it again without --no-dashboard"))
    host = endpoints_of(record)["dashboard_host"]
    port = endpoints_of(record)["dashboard_port"]
    target = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
    async with Tunnel(
        cluster.pool, record.master, target, port * same_port, or_any_port=True
    ) as tunnel:
        yield _link("127.0.0.1", tunnel.port)


@asynccontextmanager
async def open_access(cluster: ClusterConnection) -> AsyncIterator[ClientAccess]:
    """The access, with tunnels to whatever cannot be reached directly."""
    record = cluster.record
    direct = await asyncio.to_thread(direct_access, record)
    address = direct.address
    dashboard = direct.dashboard
    async with AsyncExitStack() as tunnels:
        if not await can_connect_directly(cluster):
            if client_settings(record).protocol == "ucx":
                what = f"{address} cannot be reached from here, and UCX cannot be tunnelled"
                raise StateError(Problem("", what, "run the client there: gpulaunch exec -- CMD"))
            tunnel = Tunnel(cluster.pool, record.master, scheduler_socket(record))
            await tunnels.enter_async_context(tunnel)
            address = f"{client_settings(record).protocol}://127.0.0.1:{tunnel.port}"
            dashboard = None
        if dashboard is None and client_settings(record).has_dashboard:
            dashboard = await tunnels.enter_async_context(dashboard_tunnel(cluster, False))
        yield ClientAccess(record, address, dashboard, direct.has_gpu)


@asynccontextmanager
async def watched_access(cluster: ClusterConnection) -> AsyncIterator[ClientAccess]:
    """As `open_access`, for the process that holds the cluster. It warns if no worker is left."""
    watching = asyncio.create_task(_warn_without_workers(cluster))
    try:
        async with open_access(cluster) as access:
            yield access
    finally:
        watching.cancel()


async def _warn_without_workers(cluster: ClusterConnection) -> None:
    """A client would wait in silence, so say why, once each time that the last worker has gone."""
    deadline = timeouts.Deadline(_NO_WORKERS_TIMEOUT)
    has_warned = False
    while cluster.record.workers:
        await asyncio.sleep(_WATCH_INTERVAL)
        activity = dask_report((await cluster.ask()).status).get("activity")
        if not activity or activity["workers"]:
            deadline.restart()
            has_warned = False
        elif not (deadline.remaining or has_warned):
            has_warned = True
            workers = (await status(cluster)).workers
            reasons = [f"{each.name} {each.reason or f'is {each.state}'}" for each in workers]
            last_lines = workers[0].last_lines[-5:] if workers else []
            what = "no worker is left, so tasks wait until one is back"
            fix = f"gpulaunch status{name_flag(cluster.record.name)}"
            cluster.reporter.warn(Problem("", what, fix, (*reasons[:3], *last_lines)))


async def can_connect_directly(cluster: ClusterConnection) -> bool:
    """Whether the scheduler answers without a tunnel. Raises StateError if the cluster is over."""
    record = cluster.record
    answers = await _scheduler_answers(record)
    # Only TLS proves that it is this cluster, and not a later one on its port.
    if not (answers and client_settings(record).protocol == "tls"):
        await cluster.require_running()
    if client_settings(record).protocol == "tls":
        record.read_keys()  # Dask's own error would not say how to get them back.
    return answers


async def _scheduler_answers(record: Record) -> bool:
    host, port = scheduler_socket(record)
    if is_loopback(host) and record.master.machine != local_info.machine():
        return False
    try:
        is_tls = client_settings(record).protocol == "tls"
        context = tls_context(record.directory, ssl.PROTOCOL_TLS_CLIENT) if is_tls else None
        async with asyncio.timeout(_DIRECT_CONNECTION_TIMEOUT):
            _, writer = await asyncio.open_connection(host, port, ssl=context)
    except OSError:
        return False
    writer.transport.abort()
    return True


def scheduler_socket(record: Record) -> tuple[str, int]:
    host, _, port = endpoints_of(record)["scheduler"].partition("://")[2].rpartition(":")
    return host.strip("[]"), int(port)


def _link(host: str, port: int) -> str:
    return f"http://{host}:{port}/status"

"""Preflight: log in to every host, probe it, test the network and plan.

`start`, `add`, `check` and `--dry-run` all begin with it. A host with a problem adds to the
diagnostics, and the others go on, so that one run reports everything.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from gpulaunch.base import timeouts
from gpulaunch.base.run_id import RunId
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import lookup_for_start
from gpulaunch.cluster.connection.pool import ConnectionPool, gather_by_host, problems_of
from gpulaunch.cluster.facts import Address, ProbeRequest, WorkloadPython
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.host.sweep import new_tag
from gpulaunch.cluster.plan import cluster, membership, network
from gpulaunch.cluster.plan.model import ClusterPlan, Diagnostics, ProbedHost
from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.cluster.workload import Workload, choose_workloads, merge_warmups
from gpulaunch.errors import Error, LoginError, StartError
from gpulaunch.hostfile import Host
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter

from .network_check import ConnectivityCheck
from .request import Request
from .stop import stop_agents

_QUIET_START = 0.5  # Drawing the progress display at once would delay the logins.


@dataclass(frozen=True)
class RunningCluster:
    """What hosts that join a cluster must fit in with."""

    master: str
    address: Address
    coordinator_port: int
    other_ports: dict[str, int]
    """Those of the master that must be open to them too, by flag."""
    versions: dict[str, str]


@dataclass(frozen=True)
class StartSpec:
    """All that is settled about a start, or an `add`, before any host is touched."""

    run: RunId
    hosts: Mapping[str, Host]
    options: Options
    workloads: list[Workload]
    files: dict[str, bytes]
    """For every run directory: the uploads and preloads."""
    likely_python: str
    likely_workdir: str | None
    """The starting controller's own, which serve where a host has them too."""
    sync: SyncSettings = field(default_factory=SyncSettings)
    outlives_login: bool = True
    gpu_grant: int | None = None
    joins: RunningCluster | None = None
    worker_numbers: Mapping[str, int] = field(default_factory=dict)
    """Those that the cluster has given out before, by name."""
    pythons: dict[str, WorkloadPython] = field(default_factory=dict)
    """The environments that the hosts have already, by label. With these, none is sent."""
    diagnostics: Diagnostics = field(default_factory=Diagnostics)

    @property
    def lease(self) -> float:
        """The agents' lease until the start is committed."""
        return self.options.start_timeout + timeouts.START_LEASE_MARGIN


LogIn = Callable[[], Awaitable[Mapping[str, HostConnection]]]
"""Logs in to all hosts of a start, and gives those that it has reached."""


@dataclass
class ProvidedPythons:
    """The workload's Python that each host has been given, or why it has not."""

    pythons: dict[str, WorkloadPython] = field(default_factory=dict)
    failures: dict[str, Error] = field(default_factory=dict)

    def check(self, probed: ProbedHost, diagnostics: Diagnostics) -> None:
        """Report what the probe shows to be wrong with that host's."""

    def noted_in(self, settings: SyncSettings) -> SyncSettings:
        """The settings, with what later commands must know of these Pythons."""
        return settings


def choose_sync(options: Options) -> SyncSettings:
    """What a start with these options keeps equal on the hosts. Raises OptionError."""
    sync = SyncSettings(
        workdir=options.workdir,
        cache_directory=options.cache_directory,
        interface=options.interface,
        relay_ports=network.worker_ports(options)[::-1],
    )
    for hooks in all_hooks():
        sync = hooks.choose_sync(options, sync)
    return sync


def new_start_spec(request: Request, outlives_login: bool = True) -> StartSpec:
    """Read all that a new cluster needs of this machine. Raises InputError."""
    diagnostics = Diagnostics()
    options = request.options
    workloads = choose_workloads(options)
    for workload in workloads:
        options = workload.resolve_options(options, diagnostics)
    files: dict[str, bytes] = {}
    for hooks in all_hooks():
        files |= hooks.pack_files(options)
    workdir = None
    with suppress(OSError):
        workdir = os.getcwd()
    # A run's id sorts by time, since it also names the run's log directories.
    run_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(4).hex()
    return StartSpec(
        run=RunId(options.cluster, run_id),
        hosts=request.hosts,
        options=options,
        workloads=workloads,
        files=files,
        likely_python=sys.executable,
        likely_workdir=workdir,
        sync=choose_sync(options),
        outlives_login=outlives_login,
        gpu_grant=request.gpu_grant,
        diagnostics=diagnostics,
    )


async def preflight(
    pool: ConnectionPool, spec: StartSpec, reporter: Reporter, *, launch_agents: bool = False
) -> ClusterPlan:
    """With `launch_agents`, the agents start at once and import the workload while we plan."""
    diagnostics = Diagnostics(spec.diagnostics)
    joins = spec.joins
    provided = await _provide_pythons(pool, spec, reporter, gives_up=launch_agents)
    answered = await _probe_hosts(pool, spec, provided, reporter, diagnostics, launch_agents)
    for notice in dict.fromkeys(pool.connector.notices):
        diagnostics.add("login", "notice", notice)
    hosts = membership.one_per_machine(answered, diagnostics)
    second_names = {each.label for each in answered} - {each.label for each in hosts}

    layout = cluster.lay_out(hosts, spec.options, diagnostics, spec.outlives_login)
    for probed in hosts:
        provided.check(probed, diagnostics)
    for workload in spec.workloads:
        layout = workload.check(hosts, layout, diagnostics, joins.versions if joins else None)
    for hooks in all_hooks():
        await hooks.examine(pool.connections, hosts, spec, diagnostics)

    reporter.progress("Checking the network", 0, 1)
    check = ConnectivityCheck(pool.connections, layout, diagnostics)
    if joins:
        ports = joins.other_ports | {"--agent-port": joins.coordinator_port}
        addresses = await check.for_joining_hosts(joins.master, joins.address, ports, hosts)
    else:
        addresses = await check.for_new_cluster(hosts)
    reporter.progress("Checking the network", 1, 1)

    master = joins.master if joins else next((h.label for h in hosts if h.host.master), None)
    bad = {problem.host for problem in diagnostics.problems("error")}
    numbers = dict(spec.worker_numbers)
    plans = []
    for probed in hosts:
        if master in addresses and probed.label not in bad:
            ip = addresses[master]["ip"]
            plan = cluster.plan_host(probed, layout, addresses[probed.label], spec.run, ip, numbers)
            for workload in spec.workloads:
                plan.assignment["workloads"][workload.name] = workload.assignment(plan, layout)
            plans.append(plan)
    machines = {label: host for label, host in spec.hosts.items() if label not in second_names}
    return ClusterPlan(machines, hosts, layout, plans, diagnostics, provided.noted_in(spec.sync))


async def launch_agent(connection: HostConnection, spec: StartSpec, python: WorkloadPython) -> None:
    """Start an agent, which waits for its assignment for as long as its lease lasts."""
    warmup = merge_warmups([workload.warmup(spec.options) for workload in spec.workloads])
    size = sum(map(len, spec.files.values()))
    gateway = connection.gateway(spec.options.start_timeout)
    await gateway.launch_agent(spec.run, python, warmup, spec.lease, size)


async def _log_in(pool: ConnectionPool, spec: StartSpec, label: str) -> HostConnection:
    host = spec.hosts[label]
    timeout = spec.options.start_timeout
    lookup = lookup_for_start(spec.options, spec.sync, spec.likely_python, host)
    return await pool.open(label, host, lookup, start_timeout=timeout, setup_tag=new_tag(spec.run))


async def _provide_pythons(
    pool: ConnectionPool, spec: StartSpec, reporter: Reporter, gives_up: bool
) -> ProvidedPythons:
    """With `gives_up`, a start that cannot succeed fails before a transfer and not after it."""
    done = itertools.count(1)
    unreached: dict[str, Error] = {}

    async def log_in(label: str) -> HostConnection:
        try:
            return await _log_in(pool, spec, label)
        finally:
            reporter.progress("Logging in", next(done), len(spec.hosts))

    async def log_in_to_all() -> dict[str, HostConnection]:
        reporter.progress("Logging in", 0, len(spec.hosts))
        connections, failures = await gather_by_host({k: log_in(k) for k in spec.hosts})
        if failures and gives_up and spec.options.min_workers is None:
            raise StartError(*problems_of(failures))
        unreached.update(failures)
        return connections

    if not spec.pythons:
        for hooks in all_hooks():
            provided = await hooks.provide_pythons(spec, log_in_to_all, reporter)
            if provided:
                provided.failures |= unreached
                return provided
    return ProvidedPythons(spec.pythons)


async def _probe_hosts(
    pool: ConnectionPool,
    spec: StartSpec,
    provided: ProvidedPythons,
    reporter: Reporter,
    diagnostics: Diagnostics,
    launch_agents: bool,
) -> list[ProbedHost]:
    """Those that answered. Two of them may be one machine."""
    options = spec.options
    launched_by: dict[str, str] = {}  # By machine, the label whose login started its agent.
    done = 0

    def report() -> None:
        reporter.progress("Probing hosts", done, len(spec.hosts))

    async def probe(label: str, host: Host) -> ProbedHost:
        nonlocal done
        try:
            if label in provided.failures:
                raise provided.failures[label]
            connection = await _log_in(pool, spec, label)
            gateway = connection.gateway(options.start_timeout)
            python = provided.pythons.get(label) or WorkloadPython(
                executable=connection.agent_python
            )
            begun = time.monotonic()
            if launch_agents and launched_by.setdefault(connection.machine, label) == label:
                await launch_agent(connection, spec, python)
            facts = await gateway.probe(spec.run, _probe_request(spec, python))
            code = None
            for hooks in all_hooks():
                code = code or await hooks.locate_code(connection, spec)
        finally:
            done += 1
            report()
        seconds = time.monotonic() - begun
        granted = pool.login.grants_gpus
        return ProbedHost(label, host, facts, python, granted, seconds, code, spec.gpu_grant)

    slow = asyncio.get_running_loop().call_later(_QUIET_START, report)
    try:
        answered, failures = await gather_by_host({k: probe(k, h) for k, h in spec.hosts.items()})
    finally:
        slow.cancel()
    for error in failures.values():
        topic = "login" if isinstance(error, LoginError) else "python"
        for problem in error.problems:
            diagnostics.add(topic, "error", problem)
    for probed in membership.one_per_machine(answered.values(), Diagnostics()):
        # A machine's agent came from its quickest login, but its first name is the one kept.
        other = launched_by.get(probed.facts["machine"], probed.label)
        if other != probed.label:
            await stop_agents(pool, spec.run, [probed.label], f"it is also known as {other}")
            await launch_agent(pool.connections[probed.label], spec, probed.python)
    return list(answered.values())


def _probe_request(spec: StartSpec, python: WorkloadPython) -> ProbeRequest:
    options = spec.options
    gpu_timeout = min(timeouts.GPU_DRIVER, options.start_timeout / 2)
    ports = [port.number for port in network.master_ports(options).values()]
    return ProbeRequest(
        python=python,
        packages=[name for workload in spec.workloads for name in workload.packages],
        directories={
            "work": options.workdir or spec.likely_workdir,
            "local": options.local_directory,
            "log": options.log_directory,
        },
        upload_size=sum(map(len, spec.files.values())),
        ports=ports + network.worker_ports(options) + options.further_ports(),
        gpu_timeout=None if options.arch == "cpu" else gpu_timeout,
    )

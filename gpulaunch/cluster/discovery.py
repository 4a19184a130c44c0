"""Finding the user's clusters: those of this machine's records, or those on any hosts."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from gpulaunch.cluster.connection.lookup import lookup_without_record
from gpulaunch.errors import Error, Problem
from gpulaunch.hostfile import Host
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter

from .connection.cluster import connect_to
from .connection.pool import ConnectionPool, gather_by_host, problems_of
from .messages import ClusterState, FoundCluster
from .state import record as records
from .state.directory import cluster_names, is_generated_name
from .state.record import DamagedRecordError, Record
from .status import Status, status


@dataclass(frozen=True)
class ClusterSummary:
    """One cluster, as the hosts that were asked see it. Its fields are the keys of the JSON."""

    name: str
    state: ClusterState
    hosts: list[str]
    """Those of the asked hosts that it runs on."""
    running_workers: int
    """On those hosts."""
    master: str | None
    started_on: str | None
    uptime: float | None
    is_known: bool
    """Whether this machine has its record."""
    can_attach: bool


async def known_clusters(options: Options, reporter: Reporter) -> list[Status]:
    """Those that this machine controls, without the ended ones that were given no name."""

    async def ask(record: Record) -> Status:
        async with connect_to(record, options, reporter) as cluster:
            return await status(cluster)

    known = []
    for name in cluster_names():
        try:
            record = await records.require_current(name)
        except DamagedRecordError as error:
            reporter.warn(error.problems[0])
            continue
        if not (record.is_over and is_generated_name(name)):
            known.append(record)
    statuses = await asyncio.gather(*map(ask, known))
    # A `run` that was killed could not note its end in its record.
    return [each for each in statuses if each.uptime or not is_generated_name(each.name)]


async def find_clusters(
    pool: ConnectionPool, hosts: Mapping[str, Host], options: Options
) -> tuple[dict[str, list[FoundCluster]], dict[str, Error]]:
    """What runs on each host, and the hosts that could not be asked."""

    async def look(label: str, host: Host) -> list[FoundCluster]:
        connection = await pool.open(label, host, lookup_without_record(options, host))
        return await connection.gateway().find_clusters()

    return await gather_by_host({label: look(label, host) for label, host in hosts.items()})


async def list_clusters(
    pool: ConnectionPool, hosts: Mapping[str, Host], options: Options
) -> tuple[list[ClusterSummary], list[Problem]]:
    """By name and then by age. With --name, only those of that name."""
    found, failures = await find_clusters(pool, hosts, options)
    labels = {pool.connections[label].machine: label for label in reversed(found)}
    runs: dict[tuple[str, str], dict[str, FoundCluster]] = {}
    for label, clusters in found.items():
        if labels[pool.connections[label].machine] != label:
            continue  # A second name of one machine.
        for each in clusters:
            if options.name in (None, each["name"]):
                runs.setdefault((each["name"], each["run"]), {})[label] = each
    return [_summarise(runs[key]) for key in sorted(runs)], problems_of(failures)


def _summarise(by_host: Mapping[str, FoundCluster]) -> ClusterSummary:
    first = next(iter(by_host.values()))
    own = shared = None
    statuses = [each["status"] for each in by_host.values() if each["status"]]
    with suppress(DamagedRecordError):
        own = records.load(first["name"])
    if content := next((each["record"] for each in by_host.values() if each["record"]), None):
        with suppress(DamagedRecordError):  # `attach` says what is wrong with it.
            shared = records.parse(content, first["name"])
    own = own if own and own.run == first["run"] else None
    record = own or shared
    states = [each["state"] for each in statuses if each["state"] != "running"]
    is_whole = len(statuses) == len(by_host) and all(each["linked"] for each in statuses)
    state: ClusterState = "running" if is_whole else "degraded"
    if first["is_other_release"]:
        state = "unknown"
    elif states:
        state = states[0]
    return ClusterSummary(
        name=first["name"],
        state=state,
        hosts=list(by_host),
        running_workers=sum(w["state"] == "running" for each in statuses for w in each["workers"]),
        master=record.master.label if record else None,
        started_on=(record.started_on or None) if record else None,
        uptime=max(0, time.time() - record.started) if record else None,
        is_known=bool(own),
        can_attach=bool(content) and not first["is_other_release"],
    )

"""`clean`: what gpulaunch keeps on hosts between clusters, and its removal."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpulaunch.base.debug import ignoring
from gpulaunch.base.text import format_size, name_some
from gpulaunch.cluster.connection.cluster import connect_to
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import lookup_without_record
from gpulaunch.cluster.connection.pool import ConnectionPool, gather_by_host, problems_of
from gpulaunch.cluster.lifecycle.request import read_hosts
from gpulaunch.cluster.plan.membership import labelled
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.directory import cluster_names
from gpulaunch.cluster.state.record import DamagedRecordError, Record
from gpulaunch.errors import HostError, InputError, Problem, host_problem
from gpulaunch.hostfile import Host
from gpulaunch.options import Options, values
from gpulaunch.reporter import Reporter

from .calls import FileCalls
from .code import project_name
from .messages import CleanRequest, KeptItem
from .transfer import files_on
from .tree.scan import is_within


@dataclass(frozen=True)
class CleanScope:
    """What may go, besides what can be made again."""

    results: bool = False
    """The project's results, logs and history."""
    all_projects: bool = False
    older_than: float | str | None = None
    """Seconds, or a text such as `30d`. Whatever was used since stays."""

    @property
    def seconds(self) -> float | None:
        try:
            return None if self.older_than is None else values.duration(self.older_than)
        except ValueError as error:
            raise InputError(Problem("--older-than", str(error), "--older-than 30d")) from None


@dataclass
class Inventory:
    """What each host keeps. It holds the connections for removing that."""

    items: dict[str, list[KeptItem]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    is_removed: bool = False
    """Whether `remove_unused` has run."""
    _hosts: dict[str, tuple[FileCalls, CleanRequest]] = field(default_factory=dict)

    @property
    def unused(self) -> list[KeptItem]:
        return [
            item for items in self.items.values() for item in items if item["state"] == "unused"
        ]

    def as_json(self) -> dict[str, Any]:
        items = [
            {"host": label, **item, "removed": self.is_removed and item["state"] == "unused"}
            for label, found in self.items.items()
            for item in found
        ]
        return {"items": items, "problems": list(map(str, self.problems))}

    def describe(self) -> str:
        if self.is_removed:
            text = f"Removed {format_size(sum(item['size'] for item in self.unused))}."
        elif self.unused:
            text = "Nothing was removed. With --yes, all that is unused is."
        else:
            text = "There is nothing to remove."
        states = {item["state"] for items in self.items.values() for item in items}
        if "kept" in states:
            text += " Results and logs go only with --results."
        if "another project's" in states:
            text += " Other projects' files go only with --all-projects."
        return text

    async def look(self, connection: HostConnection, request: CleanRequest) -> list[KeptItem]:
        self._hosts[connection.label] = files_on(connection), request
        return await files_on(connection).list_kept(request)

    async def remove_unused(self) -> None:
        """Only what was listed as unused, and still is. Hosts take turns: they may share a disk."""
        self.is_removed = True
        for label, items in self.items.items():
            calls, request = self._hosts[label]
            unused = [item for item in items if item["state"] == "unused"]
            try:
                staying = await calls.remove_kept(request, unused) if unused else []
            except HostError as error:
                self.problems += error.problems
                staying = [item["path"] for item in unused]
            else:
                what = "{} stays, as it is in use by now"
                self.problems += (host_problem(label, what.format(path)) for path in staying)
            for item in unused:
                if item["path"] in staying:
                    item["state"] = "in use"


@asynccontextmanager
async def take_inventory(
    options: Options, scope: CleanScope, reporter: Reporter
) -> AsyncIterator[Inventory]:
    """Of the hosts that the options name or, if there are none, of this machine's clusters."""
    hostfile = read_hosts(options, reporter)
    named: Mapping[str, Host] = labelled(hostfile.hosts) if hostfile else {}
    known = [records.require(options.name)] if options.name and not named else _all_records()
    if not (named or known):
        what = "this machine knows of no cluster, and so of no host"
        raise InputError(Problem("", what, "gpulaunch clean HOSTFILE"))
    inventory = Inventory()
    logins: dict[str, Callable[[], Awaitable[HostConnection]]] = {}

    async def look(label: str) -> list[KeptItem]:
        return await inventory.look(await logins[label](), _request(label, options, scope, known))

    async with AsyncExitStack() as opened:
        if named:
            pool = await opened.enter_async_context(ConnectionPool(options, reporter.prompter))
            for label, host in named.items():
                logins[label] = partial(
                    pool.open, label, host, lookup_without_record(options, host)
                )
        else:
            for number, record in enumerate(known):
                cluster = await opened.enter_async_context(connect_to(record, options, reporter))
                known[number] = await cluster.try_refresh()
                for each in cluster.record.hosts:
                    logins.setdefault(each.label, partial(cluster.connect, each))
        inventory.items, failures = await gather_by_host({label: look(label) for label in logins})
        inventory.problems += problems_of(failures)
        for label, items in inventory.items.items():
            for item in (each for each in items if each["unfetched"]):
                what = f"never fetched: {name_some(item['unfetched'], 10)} in {item['path']}"
                reporter.warn(host_problem(label, what, "`gpulaunch get` what you still need"))
        yield inventory


def _all_records() -> list[Record]:
    """The latest first."""
    found = []
    for name in cluster_names():
        with ignoring(DamagedRecordError):
            found.append(records.require(name))
    return sorted(found, key=lambda record: -record.started)


def _request(
    label: str, options: Options, scope: CleanScope, known: Sequence[Record]
) -> CleanRequest:
    """The records also say where else than in the usual places to look."""
    runs = [run for record in known for run in (record, record.previous) if run]
    hosts = [host for run in runs for host in run.hosts if host.label == label]
    caches = [options.cache_directory, *(run.sync.cache_directory for run in runs)]
    workdirs = [options.workdir, *(run.sync.workdir for run in runs)]

    # This project is the synced directory that we are in. Logs without one go by the name.
    here = os.getcwd()
    synced = {run.sync.directory for run in runs if run.sync.directory}
    above = [each for each in synced if is_within(here, os.path.realpath(each))]
    directory = max(above, key=len, default=here)
    for record in known:
        if record.name == options.name and not above:
            directory = record.sync.directory or directory
    return CleanRequest(
        label=label,
        cache_directories=list(filter(None, caches)),
        workdirs=list(filter(None, workdirs)),
        put_directories=[host.workdir for host in hosts if host.workdir and not host.code],
        log_directories=[host.log_directory for host in hosts if host.log_directory],
        project=project_name(directory),
        cluster=options.name if above else options.cluster,
        results=scope.results,
        all_projects=scope.all_projects,
        older_than=scope.seconds,
    )

"""`attach`: making this machine a controller of a cluster that is already running."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpulaunch.base.text import name_some
from gpulaunch.cluster import local_info
from gpulaunch.cluster.calls import RECORDS
from gpulaunch.cluster.connection.cluster import connect_to, parse_shared
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import lookup_without_record
from gpulaunch.cluster.connection.pool import ConnectionPool, gather_by_host, problems_of
from gpulaunch.cluster.discovery import find_clusters
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.messages import FoundCluster
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state import sharing
from gpulaunch.cluster.state.locks import change_lock
from gpulaunch.cluster.state.record import (
    DamagedRecordError,
    HostRecord,
    LaterRecordError,
    Record,
    local_files_advice,
    name_flag,
)
from gpulaunch.errors import (
    HostError,
    InputError,
    OptionError,
    Problem,
    StateError,
    fold,
    host_problem,
)
from gpulaunch.hostfile import Host
from gpulaunch.options import Options, flag
from gpulaunch.reporter import Reporter
from gpulaunch.transport import LoginOptions

_SSH_OPTIONS = ("ssh_username", "ssh_port", "ssh_private_key", "ssh_config")


@dataclass(frozen=True)
class _NamedHost:
    """A host that the user has named, and our login to it."""

    host: Host
    connection: HostConnection


async def attach(
    options: Options, hosts: Mapping[str, Host], reporter: Reporter, local_files: bool | None
) -> Record:
    """Fetch and store the record and the keys of the cluster that runs on all of `hosts`.

    `local_files` says whether the paths of the start mean this machine's files. None leaves that
    as it is, and at first goes by whether the cluster was started here.
    """
    for label, host in hosts.items():
        if host != Host(host.name, host.user, host.port, repeats=host.repeats, python=host.python):
            what = "has settings, but `attach` changes nothing on the hosts"
            raise InputError(Problem(label, what, "give only its name, user, port and python="))
    async with ConnectionPool(options, reporter.prompter) as first_pool:
        found, failures = await find_clusters(first_pool, hosts, options)
        if failures:
            raise HostError(*problems_of(failures))
        outline = choose_cluster(found, options.name, reporter)
        logins = first_pool.connections
        named = {logins[k].machine: _NamedHost(host, logins[k]) for k, host in hosts.items()}
        async with change_lock(outline.name):
            earlier = await _record_to_replace(outline, reporter)
            own = earlier if earlier and earlier.run == outline.run else None
            record = _as_seen_here(own or _first_record(outline, named), outline, named)
            async with ConnectionPool(options, reporter.prompter, record) as pool:
                record.login = pool.login
                shared, keys = await _fetch(pool, record, named, outline.login)
                record = _as_seen_here(record, shared, named)
                record.state = "running"
                record.reason = None
                if local_files is not None:
                    _choose_files(record, local_files)
                await _try_logins(pool, record, named, outline.login, reporter)
            if not own:
                record.inherit_from(earlier)
            record.save(keys)
    _describe_limits(record, reporter)
    return record


async def record_from_master(options: Options, host: Host, reporter: Reporter) -> Record:
    """This machine's view of the last cluster that a host has saved as its master."""
    name = options.cluster
    async with ConnectionPool(options, reporter.prompter) as pool:
        connection = await pool.open(host.name, host, lookup_without_record(options, host))
        saved = await connection.client(RECORDS).read_saved_cluster(name, options.log_directory)
    if not saved:
        what = f"has saved no cluster named {name!r}"
        fix = "name its master, and give the --name and --log-directory of its start"
        raise StateError(host_problem(host.name, what, fix))
    shared = parse_shared(host.name, saved["record"])
    earlier = await _record_to_replace(shared, reporter)
    named = {}
    if connection.hostname == shared.master.hostname:  # Else they share a home.
        named[shared.master.machine] = _NamedHost(host, connection)
    if earlier and earlier.run == shared.run:
        return _as_seen_here(earlier, shared, named)
    record = _as_seen_here(_first_record(shared, named), shared, named)
    record.inherit_from(earlier)
    return record


def choose_cluster(
    found: Mapping[str, Sequence[FoundCluster]], name: str | None, reporter: Reporter
) -> Record:
    """The part of its record that every host has. Without a name: `default`, or the only one."""
    label, clusters = next(iter(found.items()))
    by_name = {each["name"]: each for each in clusters}
    names = ", ".join(sorted(by_name))
    if not clusters:
        fix = "`gpulaunch list HOSTFILE` looks on many hosts; log in as the user who started it"
        raise StateError(host_problem(label, "runs no cluster of yours", fix))
    chosen = clusters[0] if not name and len(clusters) == 1 else by_name.get(name or "default")
    if not chosen:
        what = f"runs no cluster named {name!r}, only {names}" if name else f"runs {names}"
        raise StateError(host_problem(label, what, "choose one with --name"))
    if not name and len(clusters) > 1:
        reporter.notice(host_problem(label, f"runs {names}", "--name chooses another"))
    name = chosen["name"]
    for other, theirs in found.items():
        if all(each["run"] != chosen["run"] for each in theirs):
            what = f"is not in the cluster {name!r} that runs on {label}"
            raise StateError(host_problem(other, what, "leave it out"))
    if chosen["status"] and chosen["status"]["state"] != "running":
        state = chosen["status"]["state"]
        fix = "again once it runs" if state == "starting" else ""
        raise StateError(host_problem(label, f"cluster {name!r} is {state}", fix))
    if chosen["is_other_release"]:
        what = f"cluster {name!r} was started by another release of gpulaunch"
        fix = f"`gpulaunch stop HOSTFILE{name_flag(name)}`, and start it again"
        raise StateError(host_problem(label, what, fix))
    return parse_shared(label, chosen["record"])


async def _record_to_replace(outline: Record, reporter: Reporter) -> Record | None:
    """What this machine has under that name. Raises StateError if that may be a running cluster."""
    name = outline.name
    try:
        earlier = await records.load_current(name)
    except LaterRecordError:
        raise
    except DamagedRecordError as error:
        reporter.notice(Problem(error.problems[0].where, "is damaged, and is written afresh"))
        return None
    if earlier and earlier.run != outline.run and not earlier.is_over:
        async with connect_to(earlier, Options(), reporter) as cluster:
            agent = (await cluster.ask()).agent
        if agent != "gone":
            stop = f"gpulaunch stop{name_flag(name)}"
            runs = "runs"
            if agent == "unreachable":
                stop += " --forget"
                runs = "may still run"
            what = f"this machine has another cluster named {name!r}, which {runs} on "
            fix = f"`{stop}` ends that one; to use both, set another XDG_STATE_HOME for this one"
            raise StateError(Problem("", what + earlier.master.label, fix))
    return earlier


def _first_record(outline: Record, named: Mapping[str, _NamedHost]) -> Record:
    """One without hosts. A user that was named for a host without its own holds for all such."""
    start = outline.login
    joined = next((host for host in reversed(outline.hosts) if host.machine in named), None)
    user = port = None
    if joined:
        given = named[joined.machine].host
        user = None if joined.host.user else given.user
        port = given.port if given.port == start.ssh_port else None  # Else it may be a tunnel's.
    login = LoginOptions(
        ssh_username=user,
        ssh_port=port,
        ssh_timeout=start.ssh_timeout,
    )
    elsewhere = None if outline.started_on == socket.gethostname() else outline.started_on
    return replace(outline, login=login, hosts=[], sync=replace(outline.sync, elsewhere=elsewhere))


def _as_seen_here(own: Record, shared: Record, named: Mapping[str, _NamedHost]) -> Record:
    record = sharing.adopt(own, shared, local_info.machine())
    record.hosts = [
        sharing.reached_at(host, named[host.machine].host) if host.machine in named else host
        for host in record.hosts
    ]
    return record


async def _fetch(
    pool: ConnectionPool, record: Record, named: Mapping[str, _NamedHost], start: LoginOptions
) -> tuple[Record, dict[str, bytes]]:
    """The whole record and the keys, from the master."""
    master = record.master
    try:
        gateway = (await _log_in(pool, master, named)).gateway()
    except HostError as error:
        what = f"nothing was attached, since the master, {master.label}, has the cluster's record"
        raise HostError(*error.problems, Problem("", what, _login_advice(record, start))) from None
    content = (await gateway.read_record(record.run_id, 0, None))["record"]
    if not content:
        raise StateError(host_problem(master.label, f"cluster {record.name!r} is not running"))
    return parse_shared(master.label, content), await gateway.read_keys(record.run_id)


async def _log_in(
    pool: ConnectionPool, host: HostRecord, named: Mapping[str, _NamedHost]
) -> HostConnection:
    """Raises HostError, also if that name means another machine here."""
    connection = (
        named[host.machine].connection if host.machine in named else await pool.connect(host)
    )
    # A reboot changes the machine's id, and then `status` says that its agent is gone.
    if connection.machine != host.machine and connection.hostname != host.hostname:
        what = f"leads to {connection.hostname} from here, but the cluster's is {host.hostname}"
        raise HostError(host_problem(host.label, what))
    host.login_seconds = connection.login_seconds
    return connection


async def _try_logins(
    pool: ConnectionPool,
    record: Record,
    named: Mapping[str, _NamedHost],
    start: LoginOptions,
    reporter: Reporter,
) -> None:
    """Host keys are confirmed now, and a name that does not work here is found now."""
    _, failures = await gather_by_host({h.label: _log_in(pool, h, named) for h in record.members})
    for problem in fold(problems_of(failures)):
        reporter.warn(problem)
    if failures:
        what = "commands on this machine cannot use those hosts yet"
        reporter.warn(Problem("", what, _login_advice(record, start)))


def _login_advice(record: Record, start: LoginOptions) -> str:
    differing = (
        k for k in _SSH_OPTIONS if getattr(start, k) not in (None, getattr(record.login, k))
    )
    used = " ".join(f"{flag(key)} {getattr(start, key)}" for key in differing)
    command = f"gpulaunch attach HOST...{name_flag(record.name)}"
    advice = f"`{command}`, with the names and the SSH options that reach them from here"
    if used:
        advice += f"; the other controller logs in with {used}"
    return advice


def _local_paths(record: Record) -> list[str]:
    """What the cluster is sent from its controller's disk."""
    sync = record.sync
    preloads = [each for each in record.preloads if each.endswith(".py")]
    synced = filter(None, [sync.directory, sync.requirements, sync.python])
    return [*synced, *record.uploads, *preloads]


def _choose_files(record: Record, are_local: bool) -> None:
    if are_local:
        missing = [p for p in _local_paths(record) if not os.path.exists(p)]
        if missing:
            what = f"this machine lacks {name_some(missing)}"
            fix = "put them there, or leave this flag out"
            raise OptionError(Problem("--local-files", what, fix))
    record.sync = replace(record.sync, elsewhere=None if are_local else record.started_on)


def _describe_limits(record: Record, reporter: Reporter) -> None:
    if record.is_leased:
        what = f"the cluster ends with the `run` or `Cluster` that holds it on {record.started_on}"
        reporter.notice(Problem("", what))
    paths = _local_paths(record)
    if record.sync.elsewhere and paths:
        what = f"only {record.started_on} sends {name_some(paths)}; the hosts keep what they have"
        reporter.notice(Problem("", what, local_files_advice(record.name)))
    for hooks in all_hooks():
        for problem in hooks.describe_limits(record):
            reporter.notice(problem)

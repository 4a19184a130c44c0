"""`stop`: ask the agents to finish, end what is left, and verify that nothing is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from gpulaunch.base import timeouts
from gpulaunch.base.debug import ignoring
from gpulaunch.base.run_id import RunId
from gpulaunch.cluster.connection.cluster import ClusterConnection, newer, read_shared
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import lookup_without_record
from gpulaunch.cluster.connection.pool import ConnectionPool, gather_by_host, problems_of
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.host.gpus.occupancy import describe_process
from gpulaunch.cluster.messages import PROTOCOL, StopReport, StopRequest, stop_request
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.directory import discard
from gpulaunch.cluster.state.locks import stop_lock
from gpulaunch.cluster.state.record import DamagedRecordError, Record, name_flag
from gpulaunch.cluster.stranded import close_stranded
from gpulaunch.errors import HostError, LoginError, Problem, StopError, host_problem
from gpulaunch.hostfile import Host
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter

BY_COMMAND = "`gpulaunch stop` was run"
_DEFAULT_GRACE = 10.0


class DrainError(StopError):
    """--drain could not see the work to its end."""

    def __init__(self, *causes: Problem) -> None:
        what = "nothing was stopped, since work may be unfinished"
        super().__init__(*causes, Problem("--drain", what))
        self.causes = causes


@dataclass(frozen=True)
class StopResult:
    is_known: bool = True
    """False if there was neither a record nor a host to look on."""
    hosts: list[str] = field(default_factory=list)
    """Those that are now clean, if anything was found on any."""
    interrupted: list[str] = field(default_factory=list)
    """The work that the stop has ended, in phrases."""
    other_run_hosts: list[str] = field(default_factory=list)
    """Hosts on which another start of the same name runs, and was left alone."""
    findings: dict[str, int] = field(default_factory=dict)
    """Memcheck's totals, by worker."""
    failure: str | None = None
    """Why the cluster had already failed, if it had."""
    results: dict[str, str] = field(default_factory=dict)
    """By host, the directory in which files of the user's code remain."""


async def stop_cluster(
    options: Options,
    hosts: Mapping[str, Host],
    reporter: Reporter,
    *,
    any_run: bool,
    forget_unreachable: bool,
) -> StopResult:
    """Stop the run in this name's record, on its hosts and on `hosts`. Raises StopError.

    With `any_run`, or if there is no record, every run of that name on `hosts` is stopped.
    """
    async with stop_lock(options.cluster):
        try:
            record = await records.load_current(options.cluster)
        except DamagedRecordError:
            if not hosts:
                raise
            record = None
        if not (record or hosts):
            return StopResult(is_known=False)
        async with ConnectionPool(options, reporter.prompter, record) as pool:
            result = await _stop(
                pool, record, options, reporter, BY_COMMAND, hosts, any_run, forget_unreachable
            )
        if not record:
            discard(options.cluster)  # Its keys may still be there.
        return result


async def stop_run(cluster: ClusterConnection, options: Options, reason: str) -> StopResult:
    """Stop this very run, even if another start has taken its name. Raises StopError."""
    record = cluster.record
    async with AsyncExitStack() as lock:
        if records.reload(record):  # Else the lock would cancel that other start's commands.
            await lock.enter_async_context(stop_lock(record.name))
        record = records.reload(record) or record  # Another process may have added hosts.
        return await _stop(cluster.pool, record, options, cluster.reporter, reason, {})


async def stop_agents(
    pool: ConnectionPool, run: RunId, labels: Iterable[str], reason: str
) -> set[str]:
    """Stop this run on those hosts alone. Returns the ones that are verifiably clean."""
    request = stop_request(reason, whole=False)
    opened = {label: pool.connections[label] for label in labels if label in pool.connections}
    stopped, _ = await gather_by_host(
        {label: stop_host(each, run.name, [run.id], request) for label, each in opened.items()}
    )
    return {label for label, report in stopped.items() if not report["survivors"]}


async def stop_host(
    connection: HostConnection,
    name: str,
    runs: list[str] | None,
    request: StopRequest,
    log_directory: str | None = None,
) -> StopReport:
    """Stop these runs there, or with None every run of that name."""
    # Only the host knows its processes' own graces. A stated one serves the workers, then the rest.
    limit = 2 * request["grace"] + timeouts.HOST_STOP if request["overrides_grace"] else None
    gateway = connection.gateway(limit)
    return await connection.call_with_heartbeat(
        gateway.stop_runs(name, runs, request, log_directory)
    )


def survivor_problems(stopped: Mapping[str, StopReport]) -> list[Problem]:
    fix = "it is probably stuck in a driver or on a dead file system; the host may need a reboot"
    problems = []
    for label, report in stopped.items():
        if survivors := ", ".join(map(describe_process, report["survivors"])):
            problems.append(host_problem(label, f"{survivors} survived SIGKILL", fix))
    return problems


async def _stop(
    pool: ConnectionPool,
    record: Record | None,
    options: Options,
    reporter: Reporter,
    reason: str,
    named: Mapping[str, Host],
    any_run: bool = False,
    forget_unreachable: bool = False,
) -> StopResult:
    name = record.name if record else options.cluster
    recorded = {host.label: host for host in record.hosts if not host.is_clean} if record else {}
    labels = list({**named, **recorded})
    grace = _DEFAULT_GRACE if options.grace is None else options.grace
    request = StopRequest(
        reason=reason, grace=grace, overrides_grace=options.grace is not None, whole=True
    )
    if options.drain and labels:
        await _drain(pool, record, reporter)
    done = 0

    async def stop_one(label: str) -> StopReport:
        nonlocal done, record
        host = recorded.get(label)
        was_open = label in pool.connections
        runs = None
        if record and not (any_run and label in named):
            runs = record.runs_on(host) if host else [record.run]
        try:
            if host:
                connection = await pool.connect(host)
            else:
                lookup = lookup_without_record(options, named[label])
                connection = await pool.open(label, named[label], lookup)
            if record and record.is_shared and label == record.master.label:
                with ignoring(HostError):  # Whatever is wrong, the stop must be tried.
                    shared, _ = await read_shared(connection, record)
                    record = newer(record, shared)
            logs = host.log_directory if host else None
            report = await stop_host(connection, name, runs, request, logs)
        except LoginError:
            if not was_open:
                raise
            await pool.drop(label)  # It may have died unnoticed, hours ago.
            return await stop_one(label)
        done += 1
        reporter.progress("Stopping hosts", done, len(labels))
        return report

    stopped, failures = await gather_by_host({label: stop_one(label) for label in labels})
    if record:  # The master has now named the hosts that another controller added.
        recorded = {host.label: host for host in record.hosts if not host.is_clean}
        added = [label for label in recorded if label not in labels]
        labels += added
        late, late_failures = await gather_by_host({label: stop_one(label) for label in added})
        stopped |= late
        failures |= late_failures
        gone = {host.label for host in record.hosts if host.is_clean} - named.keys()
        failures = {label: error for label, error in failures.items() if label not in gone}
    if record and not record.is_over and record.master.label in stopped:
        final = stopped[record.master.label]["status"]
        if not final or final["state"] != "stopped":
            clean = [host.label for host in record.hosts if host.is_clean or host.label in stopped]
            await close_stranded(ClusterConnection(pool, record, reporter), clean)
    forgotten = failures if forget_unreachable else {}
    # If no host was reached, the cluster runs on as before, and needs its keys.
    if record and (stopped or forgotten or not labels):
        _record_stop(record, stopped, forgotten, reason)
    for label in forgotten:
        reporter.warn(host_problem(label, "cannot be reached, and is forgotten"))
    unreached = [] if forget_unreachable else problems_of(failures)
    if problems := unreached + survivor_problems(stopped):
        again = f"gpulaunch stop{name_flag(name)}"
        fix = f"`{again}` tries them again; `{again} --forget` gives up on them"
        if any(problem.host not in recorded for problem in problems):
            fix = "the same command again, once they are back"
        what = f"cluster {name!r} may still run on those hosts"
        raise StopError(*problems, Problem("", what, fix))
    return _result(stopped)


def _record_stop(
    record: Record, stopped: Mapping[str, StopReport], forgotten: Iterable[str], reason: str
) -> None:
    clean = {label for label, report in stopped.items() if not report["survivors"]} | {*forgotten}
    for host in record.hosts:
        host.is_clean |= host.label in clean
    if not record.is_over:
        own = (stopped[h.label]["status"] for h in record.members if h.label in stopped)
        record.reason = next((status["reason"] for status in own if status), reason)
        record.state = "stopped" if all(host.is_clean for host in record.hosts) else "stopping"
    record.save_if_current()


def _result(stopped: Mapping[str, StopReport]) -> StopResult:
    statuses = [report["status"] for report in stopped.values() if report["status"]]
    workers = (worker for status in statuses for worker in status["workers"])
    # A host that heard of the stop from the master may have been done before our login.
    was_running = any(report["runs"] for report in stopped.values())
    parts = {label: each["status"]["parts"] for label, each in stopped.items() if each["status"]}
    interrupted = [
        phrase
        for status in statuses
        for hooks in all_hooks()
        for phrase in hooks.describe_interrupted(status)
    ]
    return StopResult(
        results={label: each["results"] for label, each in parts.items() if "results" in each},
        hosts=list(stopped) if was_running else [],
        interrupted=interrupted if was_running else [],
        other_run_hosts=[label for label, report in stopped.items() if report["has_other_run"]],
        findings={w["name"]: w["findings"] for w in workers if w["findings"] is not None},
        failure=next((s["reason"] for s in statuses if s["state"] == "failed"), None),
    )


async def _drain(pool: ConnectionPool, record: Record | None, reporter: Reporter) -> None:
    """Wait for as long as the submitted work takes. A cluster that ends also ends the wait."""
    if not record:
        raise StopError(Problem("--drain", "needs the cluster's record", "use a long --grace"))
    if record.state != "running":
        return
    if record.protocol != PROTOCOL:
        what = "cannot follow the work of a cluster that another release of gpulaunch has started"
        raise DrainError(Problem("", what, "once the work is done, stop without --drain"))
    reporter.progress("Waiting for submitted work", 0, 1)

    cluster = ClusterConnection(pool, record, reporter)

    async def wait_for_work() -> None:
        while any([await hooks.drain(cluster) for hooks in all_hooks()]):
            pass

    try:
        master = await pool.connect(record.master)
        await master.call_with_heartbeat(wait_for_work())
    except HostError as error:
        answer = await cluster.ask()
        is_running = answer.agent == "up" and answer.status and answer.status["state"] == "running"
        if is_running or answer.agent in ("unreachable", "frozen"):
            raise DrainError(*error.problems) from None
    reporter.progress("Waiting for submitted work", 1, 1)

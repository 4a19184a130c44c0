"""`start`, `check` and `--dry-run`. A whole cluster comes up, or nothing of it stays."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from gpulaunch.base.debug import ignoring
from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import ConnectionPool, run_shielded
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.host import rundir
from gpulaunch.cluster.messages import ClusterConfig
from gpulaunch.cluster.plan.model import ClusterPlan, HostPlan
from gpulaunch.cluster.plan.quorum import usable_hosts
from gpulaunch.cluster.plan.report import CheckReport, check_report
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.certificates import make_keys
from gpulaunch.cluster.state.locks import change_lock
from gpulaunch.cluster.state.record import DamagedRecordError, HostRecord, Record
from gpulaunch.errors import Error, OptionError, Problem, fold, fold_names
from gpulaunch.reporter import Reporter

from .existing import replace_existing_cluster
from .launch import LaunchResult, commit, launch
from .lease import renewing_starting_hosts
from .preflight import StartSpec, new_start_spec, preflight
from .request import Request
from .stop import stop_agents


@dataclass(frozen=True)
class StartResult:
    record: Record
    plans: list[HostPlan]
    client_env: str
    """The path of `client.env` on the master."""


async def check(pool: ConnectionPool, request: Request, reporter: Reporter) -> CheckReport:
    """Check everything that `start` checks, without starting or stopping anything."""
    return check_report(await preflight(pool, await _checked_spec(request, reporter), reporter))


async def dry_run(pool: ConnectionPool, request: Request, reporter: Reporter) -> list[HostPlan]:
    """The hosts that `start` would launch. Raises what that would raise."""
    plan = await preflight(pool, await _checked_spec(request, reporter), reporter)
    return accept_plan(plan, reporter)


async def start(
    pool: ConnectionPool,
    request: Request,
    reporter: Reporter,
    replace_existing: bool = False,
    lease: float | None = None,
) -> StartResult:
    """Return once every worker is registered. With a lease, the caller must renew it."""
    if lease is None:
        require_detaching(pool, "start")
    spec = new_start_spec(request, outlives_login=lease is None)
    record = None
    for hooks in all_hooks():
        await hooks.check_locally(spec, reporter, is_check=False)
    async with change_lock(spec.run.name):
        earlier = await _earlier_record(spec.run.name, reporter)
        with renewing_starting_hosts(pool, spec.run, spec.hosts, spec.lease):
            try:
                plan = await preflight(pool, spec, reporter, launch_agents=True)
                hosts = accept_plan(plan, reporter)
                new = _new_record(pool, spec, plan, hosts)
                for hooks in all_hooks():
                    await hooks.send_ahead(ClusterConnection(pool, new, reporter), hosts)
                await replace_existing_cluster(pool, plan, earlier, reporter, replace_existing)

                keys = make_keys(spec.run.id)
                record = new
                record.inherit_from(earlier)
                record.save(keys)
                for unused in pool.connections.keys() - {host.label for host in hosts}:
                    await pool.drop(unused)  # An agent that is warming up there ends with it.
                launched = await launch(pool, spec, plan, keys, reporter)
                _report_left_out(launched.left_out, reporter)
                return await _commit(pool, spec, plan, launched, record, lease, reporter)
            except BaseException as error:
                await run_shielded(_roll_back(pool, spec, record, reporter, error))
                raise


def require_detaching(pool: ConnectionPool, command: str) -> None:
    if not pool.login.can_detach:
        what = f"a cluster under srun ends with its job step, so it cannot outlive `{command}`"
        fix = "gpulaunch run -- python script.py, or --transport asyncssh to leave the job"
        raise OptionError(Problem("Slurm", what, fix))


def accept_plan(plan: ClusterPlan, reporter: Reporter) -> list[HostPlan]:
    """Report the plan's notices and warnings, and return its hosts. Raises StartError."""
    for problem in fold(plan.diagnostics.problems("notice")):
        reporter.notice(problem)
    for problem in fold(plan.diagnostics.problems("warning")):
        reporter.warn(problem)
    hosts = usable_hosts(plan)
    _report_left_out(plan.diagnostics.problems("error"), reporter)
    return hosts


def _report_left_out(problems: Sequence[Problem], reporter: Reporter) -> None:
    for problem in fold(problems):
        reporter.warn(problem)
    if problems:
        names = fold_names(problem.host for problem in problems if problem.host)
        fix = "once they work, join them with `gpulaunch add`"
        reporter.warn(Problem(names, "left out, as --min-workers allows", fix))


async def _checked_spec(request: Request, reporter: Reporter) -> StartSpec:
    spec = new_start_spec(request)
    for hooks in all_hooks():
        await hooks.check_locally(spec, reporter, is_check=True)
    return spec


async def _earlier_record(name: str, reporter: Reporter) -> Record | None:
    try:
        return await records.load_current(name)
    except DamagedRecordError as error:
        what = "is damaged; only the hosts named now are searched for an earlier cluster"
        reporter.warn(Problem(error.problems[0].where, what))
        return None


def _new_record(
    pool: ConnectionPool, spec: StartSpec, plan: ClusterPlan, hosts: list[HostPlan]
) -> Record:
    options = plan.layout.options
    record = Record(
        name=spec.run.name,
        run=spec.run.id,
        state="starting",
        started=time.time(),
        login=pool.login,
        hosts=[host_record(pool, host) for host in hosts],
        workers=[worker for host in hosts for worker in host.workers if options.has_workers],
        start_timeout=options.start_timeout,
        silence_timeout=options.silence_timeout,
        sync=plan.sync,
        started_on=socket.gethostname(),
    )
    for hooks in all_hooks():
        hooks.fill_record(record, options)
    return record


def host_record(pool: ConnectionPool, plan: HostPlan) -> HostRecord:
    connection = pool.connections[plan.label]
    facts = plan.probed.facts
    return HostRecord(
        label=plan.label,
        host=plan.probed.host,
        machine=facts["machine"],
        python=connection.agent_python,
        library_path=facts["environment"].get("LD_LIBRARY_PATH"),
        log_directory=plan.assignment["log_directory"],
        visible_devices=plan.visible_devices,
        login_seconds=connection.login_seconds,
        workdir=plan.assignment["workdir"],
        environment=plan.probed.python,
        code=plan.assignment.get("code"),
        hostname=connection.hostname,
    )


async def _commit(
    pool: ConnectionPool,
    spec: StartSpec,
    plan: ClusterPlan,
    launched: LaunchResult,
    record: Record,
    lease: float | None,
    reporter: Reporter,
) -> StartResult:
    """Commit all hosts, the master last: until then, losing us takes the whole cluster down."""
    labels = {host.label for host in launched.hosts}
    for host in record.members:
        if host.label not in labels:
            host.is_member = False
            host.is_clean = host.label in launched.cleaned
    master = next(host for host in launched.hosts if host.probed.host.master)
    status = launched.statuses[master.label]
    config = ClusterConfig(
        options=asdict(plan.layout.options),
        workloads={workload.name: workload.stored() for workload in spec.workloads},
        versions=plan.layout.versions,
        python=spec.likely_python,
        workdir=spec.likely_workdir,
        coordinator=(master.address["ip"], master.address["interface"], launched.coordinator_port),
    )
    await pool.connections[master.label].agent(spec.run).set_config(config)
    for hooks in all_hooks():
        hooks.on_launched(record, launched.statuses, reporter)
        await hooks.equip(ClusterConnection(pool, record, reporter), launched.statuses)

    record.revision = 1
    record.is_leased = lease is not None
    await commit(pool, record, {k: v for k, v in launched.statuses.items() if k != master.label})
    record.state = "running"
    record.save()
    await commit(pool, record, {master.label: status}, lease)
    return StartResult(record, launched.hosts, os.path.join(status["directory"], rundir.CLIENT_ENV))


async def _roll_back(
    pool: ConnectionPool,
    spec: StartSpec,
    record: Record | None,
    reporter: Reporter,
    error: BaseException,
) -> None:
    """Stop the new agents. Without a record no workload has started, so nothing is reported."""
    labels = list(pool.connections)
    is_interrupt = not isinstance(error, Exception)
    reason = "the start was interrupted" if is_interrupt else "the start failed"
    if record:
        reporter.progress("Rolling back", 0, len(labels))
    cleaned = await stop_agents(pool, spec.run, labels, reason)
    if record:
        reporter.progress("Rolling back", len(cleaned), len(labels))
        record.state = "stopped" if is_interrupt else "failed"
        record.reason = reason
        for host in record.members:
            host.is_clean |= host.label in cleaned
        with ignoring(Error):
            record.save_if_current()

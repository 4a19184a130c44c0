"""`resume`: starting a cluster that has ended again, as the same run.

The master and the hosts whose agents are gone get new agents. The others keep theirs, with all that
runs there, and find the new master at the old one's address.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from gpulaunch.base import timeouts
from gpulaunch.base.debug import ignoring
from gpulaunch.base.waiting import run_shielded
from gpulaunch.cluster import local_info
from gpulaunch.cluster.calls import LIFECYCLE, RECORDS
from gpulaunch.cluster.connection.cluster import Answer, ClusterConnection, connect_to, parse_shared
from gpulaunch.cluster.connection.pool import gather_by_host
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.messages import ClusterConfig, StoredConfig
from gpulaunch.cluster.plan.model import ClusterPlan, Diagnostics
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state import sharing
from gpulaunch.cluster.state.certificates import make_keys
from gpulaunch.cluster.state.locks import change_lock
from gpulaunch.cluster.state.record import Record, name_flag
from gpulaunch.errors import HostError, InputError, Problem, StateError, fold, host_problem
from gpulaunch.hostfile import Host, parse_hosts
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter

from .add import refuse_conflicts, replace_agents, stored_spec
from .attach import record_from_master
from .launch import ProcessWaiter, commit, launch
from .lease import renewing_starting_hosts
from .preflight import StartSpec, preflight
from .start import accept_plan, host_record
from .stop import stop_agents

_POLL_INTERVAL = 0.2


async def resume(options: Options, master: str | None, reporter: Reporter) -> Record | None:
    """Returns None if the cluster runs already. `master` is for a machine without its record."""
    async with change_lock(options.cluster):
        if master:
            record = await record_from_master(options, _one_host(master), reporter)
        else:
            record = await _own_record(options.cluster)
        async with connect_to(record, options, reporter) as cluster:
            record.login = cluster.pool.login
            await cluster.connect()
            answer = await cluster.ask(replace(record.master, is_clean=False))
            if answer.status and answer.status["state"] == "running":
                if master or record.state != "running":
                    what = f"runs cluster {record.name!r} already"
                    fix = f"gpulaunch attach {record.master.label}{name_flag(record.name)}"
                    raise StateError(host_problem(record.master.label, what, fix))
                return None
            if answer.agent != "gone":
                what = answer.error or f"its agent is {answer.status and answer.status['state']}"
                fix = "again in a moment; a frozen agent is ended after --silence-timeout"
                raise StateError(host_problem(record.master.label, what, fix))
            stored = await _read_saved(cluster)
            await _resume(cluster, stored)
            return cluster.record


def _one_host(entry: str) -> Host:
    first, *others = parse_hosts([entry], source="resume").hosts
    if others:
        raise InputError(Problem(entry, "names several hosts", "name only the cluster's master"))
    return first


async def _own_record(name: str) -> Record:
    record = await records.load_current(name)
    if not record:
        what = f"this machine knows of no cluster named {name!r}"
        raise StateError(
            Problem("", what, f"name its master: gpulaunch resume HOST{name_flag(name)}")
        )
    return record


async def _read_saved(cluster: ClusterConnection) -> StoredConfig:
    """Also brings the record up to date."""
    record = cluster.record
    gateway = await cluster.gateway(RECORDS)
    logs = str(PurePosixPath(record.master.log_directory or "").parents[2])
    saved = await gateway.read_saved_cluster(record.name, logs)
    if not saved or record.is_leased:
        what = f"has nothing to resume cluster {record.name!r} from"
        fix = "only one that `start` or `run --detach` brought up can be; `gpulaunch start` it anew"
        raise StateError(host_problem(record.master.label, what, fix))
    shared = parse_shared(record.master.label, saved["record"])
    if shared.run != record.run:
        what = f"has a different start of cluster {record.name!r} than this machine's last"
        fix = f"`gpulaunch resume {record.master.label}{name_flag(record.name)}` resumes that one"
        raise StateError(host_problem(record.master.label, what, fix))
    if shared.revision >= record.revision:
        cluster.record = sharing.adopt(record, shared, local_info.machine())
    return saved["stored"]


async def _resume(cluster: ClusterConnection, stored: StoredConfig) -> None:
    pool = cluster.pool
    reporter = cluster.reporter
    record = cluster.record
    answers = await cluster.ask_each(replace(host, is_clean=False) for host in record.members)
    alive = [label for label, answer in answers.items() if _is_running(answer)]
    silent = [label for label, answer in answers.items() if answer.agent == "unreachable"]
    fix = "it joins by itself if its agent lives; else `gpulaunch add` or `gpulaunch remove` it"
    for problem in fold(host_problem(k, f"is left out: {answers[k].error}", fix) for k in silent):
        reporter.warn(problem)
    keys = await _keys(cluster, alive)
    spec = _spec(record, stored, silent, keeps_address=bool(alive or silent))
    for label in list(pool.connections):
        await pool.hang_up(label)  # Those logins had neither the setup nor the environment.
    plan = _without(await preflight(pool, spec, reporter), alive)
    refuse_conflicts(record, plan)
    plans = accept_plan(plan, reporter)
    labels = [each.label for each in plans]

    hosts = {host.label: host.host for host in record.members}
    workers = [worker for each in plans for worker in each.workers if spec.options.has_workers]
    record.add_hosts([replace(host_record(pool, p), host=hosts[p.label]) for p in plans], workers)
    if not spec.pythons:
        record.sync = plan.sync
    try:
        with renewing_starting_hosts(pool, spec.run, labels, spec.lease):
            await replace_agents(pool, spec, plan, "the cluster is being resumed")
            launched = await launch(pool, spec, plan, keys, reporter)
            address = next(each.address for each in plans if each.probed.host.master)
            coordinator = address["ip"], address["interface"], launched.coordinator_port
            config: ClusterConfig = {**stored["config"], "coordinator": coordinator}
            await (await cluster.agent(LIFECYCLE)).set_config(config)
            for hooks in all_hooks():
                hooks.on_launched(record, launched.statuses, reporter)
                await hooks.equip(cluster, launched.statuses)
            _mark_as_running(record, [*labels, *alive])
            statuses = dict(launched.statuses)
            of_master = {record.master.label: statuses.pop(record.master.label)}
            await commit(pool, record, statuses)
            record.save(keys)
            await commit(pool, record, of_master)
    except BaseException:
        await run_shielded(stop_agents(pool, spec.run, labels, "the resume failed"))
        raise
    await _await_survivors(cluster, spec, alive)


def _is_running(answer: Answer) -> bool:
    return bool(answer.agent == "up" and answer.status and answer.status["state"] == "running")


async def _keys(cluster: ClusterConnection, alive: Collection[str]) -> Mapping[str, bytes]:
    """Agents that still run accept only their own."""
    record = cluster.record
    for host in record.members:
        if host.label in alive:
            return await (await cluster.gateway(RECORDS, host)).read_keys(record.run_id)
    with ignoring(StateError):
        return record.read_keys()
    return make_keys(record.run)


def _spec(
    record: Record, stored: StoredConfig, silent: Collection[str], keeps_address: bool
) -> StartSpec:
    hosts = {host.label: host.host for host in record.members if host.label not in silent}
    overrides: dict[str, object] = {}
    if keeps_address:
        ip, _, port = stored["config"]["coordinator"]
        own_network = f"{ip}/{128 if ':' in ip else 32}"
        hosts[record.master.label] = replace(record.master.host, interface=own_network)
        overrides["agent_port"] = port
        for hooks in all_hooks():
            for flag, number in hooks.master_ports(record).items():
                overrides[flag.removeprefix("--").replace("-", "_")] = number
    spec = stored_spec(record, stored, hosts, overrides)
    if record.is_over and not record.sync.elsewhere:
        return spec  # The hosts' caches may have been cleaned since, so they are filled again.
    pythons = {host.label: host.environment for host in record.members if host.environment}
    return replace(spec, pythons=pythons)


def _without(plan: ClusterPlan, labels: Collection[str]) -> ClusterPlan:
    """Hosts that stay as they are were probed only so that the others fit in with them."""
    return replace(
        plan,
        hosts=[each for each in plan.hosts if each.label not in labels],
        probed=[each for each in plan.probed if each.label not in labels],
        diagnostics=Diagnostics(d for d in plan.diagnostics if d.problem.host not in labels),
    )


def _mark_as_running(record: Record, labels: Collection[str]) -> None:
    record.state = "running"
    record.reason = None
    record.started = time.time()
    record.revision += 1
    for host in record.members:
        if host.label in labels:
            host.joined = record.started
            host.is_clean = False


async def _await_survivors(cluster: ClusterConnection, spec: StartSpec, labels: list[str]) -> None:
    """The cluster runs whether or not they come, so that is only worth a warning."""
    seconds = spec.options.start_timeout
    waiter = ProcessWaiter(cluster.pool, spec.run, cluster.reporter, seconds, 0)

    async def wait_for(label: str) -> None:
        agent = cluster.pool.connections[label].client(LIFECYCLE, timeouts.CALL, spec.run)
        deadline = timeouts.Deadline(3 * timeouts.AGENT_SILENCE)
        while not (await agent.snapshot())["linked"]:
            if not deadline.remaining:
                raise HostError(host_problem(label, "has not found the master again yet"))
            await asyncio.sleep(_POLL_INTERVAL)
        await waiter.wait_for(label)

    reached = [label for label in labels if label in cluster.pool.connections]
    _, failures = await gather_by_host({label: wait_for(label) for label in reached})
    for problem in fold(each for error in failures.values() for each in error.problems):
        cluster.reporter.warn(problem)

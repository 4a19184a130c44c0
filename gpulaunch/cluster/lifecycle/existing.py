"""Replacing a cluster of the same name, or clearing away what one has left behind."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpulaunch.cluster.connection.cluster import ClusterConnection
from gpulaunch.cluster.connection.pool import ConnectionPool, gather_by_host, problems_of
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.messages import AgentStatus, stop_request
from gpulaunch.cluster.plan.model import ClusterPlan
from gpulaunch.cluster.plan.usage import describe_use
from gpulaunch.cluster.state.record import Record, name_flag
from gpulaunch.cluster.stranded import close_stranded, describe_stranded, stranded_problem
from gpulaunch.errors import Problem, StartError, StateError, fold, fold_names, host_problem
from gpulaunch.options import Options
from gpulaunch.reporter import Reporter
from gpulaunch.transport.prompts import PromptQueue

from .stop import stop_host, survivor_problems


async def replace_existing_cluster(
    pool: ConnectionPool,
    plan: ClusterPlan,
    earlier: Record | None,
    reporter: Reporter,
    is_forced: bool,
) -> None:
    """Stop what has this name on the plan's hosts, and the `earlier` run on its other hosts.

    A cluster that is in use needs the user's consent. Updates `earlier` with the clean hosts.
    """
    name = plan.layout.options.cluster
    machines = {probed.facts["machine"] for probed in plan.probed}
    found = {probed.label: probed.facts["existing_runs"] for probed in plan.probed}
    unclean = [host for host in earlier.hosts if not host.is_clean] if earlier else []
    elsewhere = [h for h in unclean if h.machine not in machines and h.label not in plan.machines]
    request = stop_request("it was replaced by a new start", whole=True)

    async with ConnectionPool(Options(), reporter.prompter, earlier) as old_pool:
        answers = {}
        old = ClusterConnection(old_pool, earlier, reporter) if earlier else None
        if old:
            answers = await old.ask_each(elsewhere)
        alive = {k: each.status for k, each in answers.items() if each.agent in ("up", "frozen")}
        statuses = [run["status"] for runs in found.values() for run in runs if run["has_agent"]]
        statuses += alive.values()
        silent = {label for label, each in answers.items() if each.agent == "unreachable"}
        has_master = any(status and status["revision"] for status in statuses)
        is_stranded = old and not (
            has_master or old.record.is_over or old.record.master.label in silent
        )
        stranded = await describe_stranded(old) if old and is_stranded else []
        if stranded:
            reporter.warn(stranded_problem(name, stranded))
        reasons = _reasons_to_keep(statuses, machines)
        if reasons and not is_forced:
            await _ask_to_replace(name, reasons, reporter)

        work = {
            label: stop_host(pool.connections[label], name, [r["run"] for r in runs], request)
            for label, runs in found.items()
            if runs
        }
        for host in elsewhere:
            if earlier and answers[host.label].agent != "unreachable":
                connection = old_pool.connections[host.label]
                work[host.label] = stop_host(connection, name, earlier.runs_on(host), request)
        stopped, failures = await gather_by_host(work)
        if old and stranded:
            await close_stranded(old, {host.label for host in old.record.members} - silent)

    if problems := problems_of(failures) + survivor_problems(stopped):
        raise StartError(*problems)
    if labels := [k for k in stopped if k in found or k in alive or stopped[k]["runs"]]:
        what = "stopped the running" if statuses else "cleared away what was left of the"
        reporter.notice(Problem(fold_names(labels), f"{what} earlier cluster {name!r}"))
    for host in unclean:
        host.is_clean = host.machine in machines or host.label in found or host.label in stopped
    what = "was in the earlier cluster and cannot be reached, so something may be left there"
    fix = f"the next `gpulaunch stop{name_flag(name)}` tries it again"
    for problem in fold(host_problem(h.label, what, fix) for h in unclean if not h.is_clean):
        reporter.warn(problem)
    if earlier:
        for hooks in all_hooks():
            hooks.on_ended(earlier)


def _reasons_to_keep(
    statuses: Sequence[AgentStatus | None], machines: Collection[str]
) -> list[str]:
    live = (each for each in statuses if each and each["state"] in ("starting", "running"))
    others = {
        host for s in live for machine, host in s["members"].items() if machine not in machines
    }
    reasons = describe_use(statuses)
    if others:
        reasons.append(f"also runs on {fold_names(sorted(others))}")
    return reasons


async def _ask_to_replace(name: str, reasons: list[str], reporter: Reporter) -> None:
    what = f"{name!r} is running and {' and '.join(reasons)}"
    question = f"Cluster {what}. Stop it and start afresh?"
    if not await PromptQueue(reporter.prompter).confirm(question):
        fix = "add --replace to stop it, or choose another --name"
        raise StateError(Problem("", f"cluster {what}", fix))

"""`stop`."""

from __future__ import annotations

from contextlib import suppress

import click

from gpulaunch.cluster.lifecycle.request import read_hosts
from gpulaunch.cluster.lifecycle.stop import stop_cluster
from gpulaunch.cluster.plan.membership import labelled
from gpulaunch.cluster.state import record as records
from gpulaunch.cluster.state.directory import cluster_names
from gpulaunch.cluster.state.record import DamagedRecordError
from gpulaunch.errors import Problem, fold_names
from gpulaunch.terminal.flags import Invocation, command

from .stop_report import report_stop


@command(
    "stop",
    examples="stop\nstop --drain\nstop hostfile --grace 0",
)
@click.option("--forget/--no-forget", help="Give up on hosts that cannot be reached.")
async def stop_command(invocation: Invocation, forget: bool) -> None:
    """Stop a cluster, and verify that nothing of it is left.

    Alone, it stops the cluster that was started or attached here. With a HOSTFILE, it stops any
    of that name on those hosts, and needs no record. Finding nothing is success.
    """
    options = invocation.options
    terminal = invocation.terminal
    name = options.cluster
    hostfile = read_hosts(options, terminal)
    hosts = labelled(hostfile.hosts) if hostfile else {}
    # Hosts from a config file or a variable are the user's usual ones, not a choice of cluster.
    any_run = any(invocation.layers[0].values.get(key) for key in ("hostfile", "hosts"))
    result = await stop_cluster(
        options, hosts, terminal, any_run=any_run, forget_unreachable=forget
    )
    terminal.end_progress()
    report_stop(result, name, terminal)
    if not result.is_known:
        print(f"Nothing was stopped: {records.unknown_cluster(name)}")
    elif not result.hosts:
        any_more = " any more" if result.other_run_hosts else ""
        print(f"Cluster {name!r} is not running{any_more}.")
        if others := _other_clusters(name):
            print(f"Your other clusters: {', '.join(others)}")
    if labels := fold_names(result.other_run_hosts):
        what = (
            f"another cluster named {name!r}, started from elsewhere, runs there and was left alone"
        )
        flag = records.name_flag(name)
        fix = (
            f"`gpulaunch list HOSTFILE` shows it, `gpulaunch attach HOST{flag}` makes it usable "
            f"from here, and `gpulaunch stop HOSTFILE{flag}` stops it"
        )
        terminal.notice(Problem(labels, what, fix))


def _other_clusters(name: str) -> list[str]:
    others = []
    for other in cluster_names():
        with suppress(DamagedRecordError):
            if other != name and not records.require(other).is_over:
                others.append(other)
    return others

"""`add`, `remove` and `resume`."""

from __future__ import annotations

import click

from gpulaunch.cluster.connection.cluster import open_cluster
from gpulaunch.cluster.lifecycle.add import add_hosts
from gpulaunch.cluster.lifecycle.remove import remove_hosts
from gpulaunch.cluster.lifecycle.request import parse_entries
from gpulaunch.cluster.lifecycle.resume import resume
from gpulaunch.cluster.state.record import name_flag
from gpulaunch.errors import fold_names
from gpulaunch.terminal.flags import Invocation, command

from .start import print_choices, summary

hosts_argument = click.argument("entries", nargs=-1, required=True, metavar="HOST...")


@command("add", examples="add gpu5 gpu6\nadd 'ops@big port=2222 devices=0,2'")
@hosts_argument
async def add_command(invocation: Invocation, entries: tuple[str, ...]) -> None:
    """Join hosts to a running cluster, or bring rebooted ones back.

    Each HOST is a line of a hostfile. The options of the start apply.
    """
    options = invocation.options
    terminal = invocation.terminal
    hosts = parse_entries(entries, options.hostfile_format, "add")
    async with open_cluster(options, terminal) as cluster:
        stated = [name for name in ("python", "start_timeout") if invocation.is_stated(name)]
        overrides = {name: getattr(options, name) for name in stated}
        plans = await add_hosts(cluster, hosts, **overrides)
    terminal.end_progress()
    print_choices(plans, invocation)
    print(f"Added {summary(plans, bool(cluster.record.workers))}.")


@command("remove", examples="remove 'gpu[5-6]'")
@hosts_argument
async def remove_command(invocation: Invocation, entries: tuple[str, ...]) -> None:
    """Take hosts out of a running cluster, moving their results first."""
    options = invocation.options
    terminal = invocation.terminal
    async with open_cluster(options, terminal) as cluster:
        hosts = await remove_hosts(cluster, entries)
    terminal.end_progress()
    print(f"Removed {fold_names(host.label for host in hosts)}.")


@command("resume", examples="resume\nresume gpu1 --name training")
@click.argument("entry", required=False, metavar="[MASTER]")
async def resume_command(invocation: Invocation, entry: str | None) -> None:
    """Start a cluster that has ended again, with its hosts, options and queue.

    Work that still runs is taken over. On a machine that has no record of the cluster, name its
    MASTER.
    """
    options = invocation.options
    terminal = invocation.terminal
    record = await resume(options, entry, terminal)
    terminal.end_progress()
    if record:
        print(f"Cluster {record.name!r} is running again.")
        print(f"`gpulaunch status{name_flag(record.name)}` shows what goes on there.")
    else:
        print(f"Cluster {options.cluster!r} is running already.")

"""`dashboard`."""

from __future__ import annotations

import sys

import click

from gpulaunch.cluster.connection.cluster import open_cluster
from gpulaunch.dask.access import dashboard_tunnel
from gpulaunch.dask.record import require_dask
from gpulaunch.errors import InputError, Problem
from gpulaunch.terminal.flags import Invocation, command


@command("dashboard", examples="dashboard\ndashboard --web")
@click.option("--web/--no-web", help="Tunnel to Dask's own dashboard, and print its URL.")
async def dashboard_command(invocation: Invocation, web: bool) -> None:
    """Watch workers, jobs, GPUs and logs live."""
    options = invocation.options
    terminal = invocation.terminal
    if not web and not (terminal.is_interactive and sys.stdout.isatty()):
        fix = "`gpulaunch status`, `gpulaunch logs -f`, or `gpulaunch dashboard --web`"
        raise InputError(Problem("", "the dashboard needs a terminal", fix))
    async with open_cluster(options, terminal, "stored") as cluster:
        if not web:
            from .opening import show_dashboard

            return await show_dashboard(cluster.pool, cluster.record, options, terminal)
        require_dask(cluster.record.require_running())
        await cluster.require_running()
        async with dashboard_tunnel(cluster, same_port=True) as url:
            print(url, flush=True)
            terminal.say("The tunnel stays open until Ctrl-C, or until the cluster stops.")
            return await cluster.wait_until_over()

"""`dashboard`."""

from __future__ import annotations

import sys

import click

from ...control import record as records
from ...control.access import dashboard_tunnel, require_running, wait_until_over
from ...control.fleet import Fleet
from ...errors import InputError, Problem
from ..flags import Invocation, command


@command("dashboard", examples="dashboard\ndashboard --web")
@click.option("--web/--no-web", help="Tunnel to Dask's own dashboard, and print its URL.")
async def dashboard_command(invocation: Invocation, web: bool) -> None:
    """Watch workers, GPUs and logs live."""
    options, terminal = invocation.options, invocation.terminal
    record = records.require(options.cluster, running=web)
    if not web and not (terminal.is_interactive and sys.stdout.isatty()):
        fix = "`gpulaunch status`, `gpulaunch logs -f`, or `gpulaunch dashboard --web`"
        raise InputError(Problem("", "the dashboard needs a terminal", fix))
    async with Fleet(options, terminal.prompter, record) as fleet:
        if not web:
            from ..dashboard import show_dashboard

            return await show_dashboard(fleet, record, options, terminal)
        await require_running(fleet, record)
        async with dashboard_tunnel(fleet, record, same_port=True) as url:
            print(url, flush=True)
            terminal.say("The tunnel stays open until Ctrl-C, or until the cluster stops.")
            return await wait_until_over(fleet, record)

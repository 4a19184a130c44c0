"""`env` and `restart`."""

from __future__ import annotations

import click

from gpulaunch.base.text import plural, shell_lines
from gpulaunch.cluster.connection.cluster import open_cluster
from gpulaunch.errors import Problem
from gpulaunch.terminal.flags import Invocation, command

from .access import can_connect_directly, direct_access
from .record import require_dask
from .restart import restart_named


@command("env", examples='env    # as in: eval "$(gpulaunch env)"')
async def env_command(invocation: Invocation) -> None:
    """Print shell lines after which a plain Client() connects."""
    options = invocation.options
    terminal = invocation.terminal
    async with open_cluster(options, terminal, "stored") as cluster:
        record = cluster.record.require_running()
        require_dask(record)
        is_within_reach = await can_connect_directly(cluster)
    if not is_within_reach:
        fix = "gpulaunch.connect() tunnels over SSH; `gpulaunch exec` runs a command there"
        terminal.warn(Problem("", "the scheduler cannot be reached directly from here", fix))
    print(shell_lines(direct_access(record).environment()), end="")


@command("restart", examples="restart\nrestart --worker 3")
@click.option(
    "--worker", "-w", "workers", multiple=True, metavar="N", help="A number, name or range."
)
async def restart_command(invocation: Invocation, workers: tuple[str, ...]) -> None:
    """Replace workers with fresh ones that see your edited code.

    Results that they held are computed again. Retired workers come back too.
    """
    options = invocation.options
    terminal = invocation.terminal
    async with open_cluster(options, terminal, "stored") as cluster:
        timeout = options.start_timeout if invocation.is_stated("start_timeout") else None
        chosen = await restart_named(cluster, workers, timeout)
    terminal.end_progress()
    print(f"Restarted {plural(len(chosen), 'worker')}.")

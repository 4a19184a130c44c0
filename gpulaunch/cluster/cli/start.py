"""`start`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

import click

from gpulaunch.base.text import escape_control_chars, plural
from gpulaunch.cluster.connection.pool import ConnectionPool
from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.lifecycle.request import make_request
from gpulaunch.cluster.lifecycle.start import StartResult, dry_run, start
from gpulaunch.cluster.plan.model import HostPlan
from gpulaunch.cluster.state.record import name_flag
from gpulaunch.errors import fold_names
from gpulaunch.terminal.flags import Invocation, command

USUAL_OPTIONS = ("hosts", "sync", "python", "conda_env", "env", "devices")

replace_flag = click.option(
    "--replace/--no-replace", help="Stop a cluster of this name even if it is in use."
)


@command(
    "start",
    examples="""start hostfile
start hostfile --sync
start --hosts 'gpu[1-4],big' --rmm-pool-size 0.8 --detach
start hostfile --protocol ucx --enable-nvlink --enable-infiniband
start hostfile --conda-env rapids --upload src --mode debug""",
    usual=(*USUAL_OPTIONS, "detach", "dask", "rmm_pool_size", "protocol", "idle_timeout", "name"),
)
@replace_flag
async def start_command(invocation: Invocation, replace: bool) -> None:
    """Start a cluster that outlives this command.

    On a terminal the dashboard opens afterwards. HOSTFILE may be `-` for standard input.
    """
    terminal = invocation.terminal
    begun = time.monotonic()
    request = make_request(invocation.layers, terminal, is_held=False)
    async with ConnectionPool(request.options, terminal.prompter) as pool:
        if request.options.dry_run:
            plans = await dry_run(pool, request, terminal)
            terminal.end_progress()
            return _print_plan(plans, request.options.has_workers)
        started = await start(pool, request, terminal, replace)
        terminal.end_progress()
        print_choices(started.plans, invocation)
        _print_next_steps(started, request.options.has_workers, time.monotonic() - begun)
        if terminal.is_interactive and sys.stdout.isatty() and not request.options.detach:
            from gpulaunch.dashboard.opening import show_dashboard

            await show_dashboard(pool, started.record, request.options, terminal)
    return None


def print_choices(plans: Sequence[HostPlan], invocation: Invocation) -> None:
    """What was chosen without the user saying so."""
    choices: dict[str, list[str]] = {}
    for plan in plans:
        choice = f"Python {plan.probed.facts['python']}, interface {plan.address['interface']}"
        choices.setdefault(choice, []).append(plan.label)
    for choice, labels in choices.items():
        invocation.terminal.say(f"{fold_names(labels)}: {choice}")


def summary(plans: Sequence[HostPlan], has_workers: bool) -> str:
    """As in `8 GPU workers on 2 hosts`."""
    places = [worker for plan in plans for worker in plan.workers]
    gpus = sum(place.device is not None for place in places)
    if not has_workers:
        what = plural(gpus, "GPU") if gpus else plural(len(places), "CPU rank")
    elif places and gpus in (0, len(places)):
        what = plural(len(places), "GPU worker" if gpus else "CPU worker")
    else:
        what = plural(len(places), "worker")
    return f"{what} on {plural(len(plans), 'host')}"


def _print_next_steps(started: StartResult, has_workers: bool, seconds: float) -> None:
    record = started.record
    offers = (hooks.describe_next_steps(record, started.client_env) for hooks in all_hooks())
    steps = next(filter(None, offers), {})
    steps["To stop it"] = f"gpulaunch stop{name_flag(record.name)}"
    running = summary(started.plans, has_workers)
    print(f"Cluster {record.name!r} is running: {running}, in {seconds:.1f} s.")
    width = max(map(len, steps))
    for title, text in steps.items():
        print(escape_control_chars(f"  {title:{width}}  {text}"), flush=True)


def _print_plan(plans: Sequence[HostPlan], has_workers: bool) -> None:
    from .tables import print_rows

    print_rows(next(filter(None, (hooks.tabulate_plan(plans) for hooks in all_hooks())), []))
    print(f"This would start {summary(plans, has_workers)}.")

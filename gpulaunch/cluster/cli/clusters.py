"""`list` and `attach`."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from gpulaunch.base.text import escape_control_chars, format_duration, plural
from gpulaunch.cluster.connection.pool import ConnectionPool
from gpulaunch.cluster.discovery import ClusterSummary, known_clusters, list_clusters
from gpulaunch.cluster.lifecycle.attach import attach
from gpulaunch.cluster.lifecycle.request import parse_entries, require_hosts
from gpulaunch.cluster.plan.membership import labelled
from gpulaunch.cluster.state.record import name_flag
from gpulaunch.cluster.status import Status
from gpulaunch.errors import HostError, fold_names
from gpulaunch.hostfile import Host
from gpulaunch.terminal.flags import Invocation, command, json_flag

from .change import hosts_argument


@command("attach", examples="attach gpu2\nattach ops@big:2222 --name training")
@hosts_argument
@click.option(
    "--local-files/--no-local-files",
    default=None,
    help="Send this machine's files at the start's --sync, --upload and --preload paths. "
    "[default: only on the machine that started it]",
)
async def attach_command(
    invocation: Invocation, entries: tuple[str, ...], local_files: bool | None
) -> None:
    """Control a running cluster from this machine too.

    HOST is any one of its hosts. Name more of them if this machine reaches them under other names
    than the start did. This also brings back a record that was lost.
    """
    hosts = labelled(parse_entries(entries, invocation.options.hostfile_format, "attach"))
    record = await attach(invocation.options, hosts, invocation.terminal, local_files)
    workers = f", with {plural(len(record.current_workers), 'worker')}" if record.workers else ""
    where = fold_names(host.label for host in record.members)
    print(escape_control_chars(f"Attached to cluster {record.name!r} on {where}{workers}."))
    if flag := name_flag(record.name):
        print(f"Commands need its name, as in `gpulaunch status{flag}`.")


@command("list", examples="list\nlist hostfile")
@json_flag
async def list_command(invocation: Invocation, as_json: bool) -> None:
    """List the clusters that this machine controls.

    With a HOSTFILE, list your clusters on those hosts, wherever they were started from.
    """
    # Hosts from a config file or a variable are the user's usual ones, not a question.
    if invocation.is_flag("hostfile") or invocation.is_flag("hosts"):
        await _list_on_hosts(invocation, as_json)
    else:
        await _list_known(invocation, as_json)


async def _list_known(invocation: Invocation, as_json: bool) -> None:
    statuses = await known_clusters(invocation.options, invocation.terminal)
    if as_json:
        print(json.dumps({"clusters": [each.as_json() for each in statuses]}, indent=2))
    elif not statuses:
        print("No clusters were started from this machine.")
        print("`gpulaunch list HOSTFILE` finds those that were started elsewhere.")
    else:
        from .tables import print_rows

        print_rows(map(_row, statuses))


def _row(status: Status) -> dict[str, object]:
    from .tables import state_text

    row: dict[str, object] = {
        "Name": status.name,
        "State": state_text(status.state),
        "Workers": status.workers_up,
        "Hosts": fold_names(host.host for host in status.hosts),
        "Uptime": status.uptime and format_duration(status.uptime),
    }
    for section in status.sections:
        row |= section.columns(status)
    return row


async def _list_on_hosts(invocation: Invocation, as_json: bool) -> None:
    options = invocation.options
    terminal = invocation.terminal
    hosts = labelled(require_hosts(options, terminal).hosts)
    async with ConnectionPool(options, terminal.prompter) as pool:
        clusters, problems = await list_clusters(pool, hosts, options)
    if as_json:
        print(json.dumps({"clusters": [asdict(each) for each in clusters]}, indent=2))
    elif clusters:
        _print_clusters(clusters, hosts)
    elif asked := hosts.keys() - {problem.host for problem in problems}:
        named = f" named {options.name!r}" if options.name else ""
        print(f"No cluster of yours{named} runs on {fold_names(sorted(asked))}.")
    if problems:
        raise HostError(*problems)


def _print_clusters(clusters: list[ClusterSummary], hosts: dict[str, Host]) -> None:
    from .tables import print_table, state_text

    rows = [
        (
            *(each.name, state_text(each.state), each.running_workers, fold_names(each.hosts)),
            *(each.master, each.uptime and format_duration(each.uptime), each.started_on),
        )
        for each in clusters
    ]
    print_table(("Name", "State", "Workers", "Hosts", "Master", "Uptime", "Started on"), rows)
    for each in (each for each in clusters if not each.is_known):
        if each.can_attach:
            host = hosts[each.master if each.master in each.hosts else each.hosts[0]]
            advice = f"To use {each.name!r} from here: gpulaunch attach {_address(host)}"
            print(escape_control_chars(advice + name_flag(each.name)))
        elif each.state != "starting":
            print(f"{each.name!r} cannot be attached, since another release has started it.")


def _address(host: Host) -> str:
    user = f"{host.user}@" if host.user else ""
    port = f" port={host.port}" if host.port else ""
    return user + host.name + port

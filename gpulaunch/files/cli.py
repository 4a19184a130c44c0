"""`sync`, `put`, `get` and `clean`."""

from __future__ import annotations

import json
import os
from typing import Any

import click

from gpulaunch.base.text import escape_control_chars, format_size
from gpulaunch.cluster.connection.cluster import open_cluster
from gpulaunch.errors import Error, HostError, fold_names
from gpulaunch.terminal.flags import Invocation, command, json_flag
from gpulaunch.transport.prompts import PromptQueue

from .clean import CleanScope, Inventory, take_inventory
from .get import GetRequest, GetResult, get
from .messages import KeptItem, KeptKind
from .put import PutRequest, PutResult, put
from .sync import sync

hosts_flag = click.option(
    "--host", "hosts", multiple=True, metavar="HOST", help="Only these hosts. [default: all]"
)
_KINDS: dict[KeptKind, str] = {
    "environment": "an environment",
    "python": "the agents' Python",
    "transfer": "an unfinished transfer",
    "code": "synced code",
    "put": "what was put",
    "results": "YOUR RESULTS",
    "logs": "logs and history",
}


@command("sync")
async def sync_command(invocation: Invocation) -> None:
    """Send what has changed in the synced environment and directory."""
    async with open_cluster(invocation.options, invocation.terminal) as cluster:
        result = await sync(cluster)
    invocation.terminal.end_progress()
    print(result.describe())


@command("put", examples="put data\nput weights.pt --host gpu1\nput bert-base --to ~/models")
@click.argument(
    "paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(readable=False)
)
@click.option("--to", metavar="DIR", help="A plain, writable copy in this directory of the hosts.")
@hosts_flag
@click.option(
    "--overwrite/--no-overwrite", help="Also replace and remove files that `put` did not send."
)
@json_flag
async def put_command(invocation: Invocation, as_json: bool, **request: Any) -> None:
    """Make the hosts' copy of these files equal to this one.

    What is there already is not sent again. With a synced directory, jobs can only read it, and
    an empty directory becomes one that all jobs share.
    """
    async with open_cluster(invocation.options, invocation.terminal) as cluster:
        result = await put(cluster, PutRequest(**request))
    _print(invocation, result, as_json)


@command("get", examples="get out\nget --job 3-7 --to results\nget nccl.log --by-host")
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option(
    "--to",
    default=".",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False),
    help="[default: the current directory]",
)
@hosts_flag
@click.option(
    "--job", "jobs", multiple=True, metavar="JOB", help="From this job; without PATH, all it wrote."
)
@click.option("--previous/--no-previous", help="From the start before this one.")
@click.option("--by-host/--no-by-host", help="A directory for each host, in place of merging.")
@click.option("--overwrite/--no-overwrite", help="Keep no backup of what is replaced.")
@json_flag
async def get_command(invocation: Invocation, as_json: bool, **request: Any) -> None:
    """Fetch the latest job's result, whole. Also after a stop.

    What it replaces here, and what is left of an earlier result, moves to .gpulaunch/replaced.
    """
    options = invocation.options
    terminal = invocation.terminal
    async with open_cluster(options, terminal, "current", any_release=True) as cluster:
        result = await get(cluster, GetRequest(**request))
    if as_json or result.files or not result.problems:
        _print(invocation, result, as_json)
    if result.problems:
        raise Error(*result.problems)


@command("clean", examples="clean\nclean hostfile --yes\nclean --results --older-than 30d")
@click.option("--results/--no-results", help="Also this project's results, logs and history.")
@click.option("--all-projects/--no-all-projects", help="Not only this directory's project.")
@click.option("--older-than", metavar="TIME", help="Only what has not been used for so long.")
@click.option("--yes/--no-yes", "-y", help="Remove it without asking.")
@json_flag
async def clean_command(invocation: Invocation, yes: bool, as_json: bool, **scope: Any) -> None:
    """List what is kept on the hosts, and remove what is unused and can be made again.

    Without a HOSTFILE, it looks on the hosts of this machine's clusters, or of the one that --name
    says.
    """
    terminal = invocation.terminal
    async with take_inventory(invocation.options, CleanScope(**scope), terminal) as inventory:
        if not as_json:
            _print_inventory(inventory.items)
        question = "Remove all that is unused?"
        if any(item["kind"] == "results" for item in inventory.unused):
            question = "Remove all that is unused, your results included?"
        if inventory.unused and (yes or await PromptQueue(terminal.prompter).confirm(question)):
            await inventory.remove_unused()
    if as_json or inventory.items:
        _print(invocation, inventory, as_json)
    if inventory.problems:
        raise HostError(*inventory.problems)


def _print(
    invocation: Invocation, result: PutResult | GetResult | Inventory, as_json: bool
) -> None:
    invocation.terminal.end_progress()
    text = json.dumps(result.as_json(), indent=2) if as_json else result.describe()
    print(escape_control_chars(text), flush=True)


def _print_inventory(items: dict[str, list[KeptItem]]) -> None:
    from gpulaunch.cluster.cli.tables import print_table

    hosts: dict[tuple[str, ...], list[str]] = {}
    for label, found in items.items():
        # Every start has its own logs and jobs.
        groups: dict[tuple[KeptKind, str, str], list[KeptItem]] = {}
        for item in found:
            is_of_a_start = item["kind"] == "logs" or "/jobs/" in item["path"]
            place = os.path.dirname(item["path"]) if is_of_a_start else item["path"]
            groups.setdefault((item["kind"], item["state"], place), []).append(item)
        for (kind, state, place), group in groups.items():
            path = f"{place} ({len(group)} starts)" if len(group) > 1 else group[0]["path"]
            size = sum(item["size"] for item in group)
            if size or state == "unused":
                hosts.setdefault((_KINDS[kind], format_size(size), state, path), []).append(label)
    if hosts:
        rows = ((fold_names(labels), *row) for row, labels in hosts.items())
        print_table(("Hosts", "What", "Size", "State", "Path"), rows)

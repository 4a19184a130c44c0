"""From what the user said to the hosts and options of one start."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import HostfileError, Problem
from ..hosts import Host, Hostfile, allocation, parse_hosts, read_hostfile
from ..options import Options, Source, check_consistency, flag, resolve
from ..plan import roster
from .reporter import Reporter


@dataclass(frozen=True)
class Request:
    hosts: dict[str, Host]
    """By label, with exactly one master."""
    options: Options


def read_hosts(options: Options, reporter: Reporter) -> Hostfile | None:
    """None if the options name no hosts."""
    if options.hostfile and options.hosts:
        raise HostfileError(
            Problem("--hosts", "cannot be used with a hostfile", "give one of them")
        )
    if options.hostfile:
        found = read_hostfile(options.hostfile, options.hostfile_format)
    elif options.hosts:
        found = parse_hosts(options.hosts, options.hostfile_format)
    else:
        return None
    for notice in found.notices:
        reporter.notice(Problem("", notice))
    return found


def require_hosts(options: Options, reporter: Reporter) -> Hostfile:
    if found := read_hosts(options, reporter) or allocation(os.environ):
        return found
    fix = "give a hostfile, or --hosts 'gpu[1-4]', or run inside a batch allocation"
    raise HostfileError(Problem("", "no hosts were named", fix))


def make_request(layers: Sequence[Source], reporter: Reporter, *, is_held: bool) -> Request:
    """`is_held` is for a cluster that ends with its controller: `run` and `Cluster`."""
    options = resolve(layers)
    hostfile = require_hosts(options, reporter)
    options = resolve([*layers, Source(hostfile.settings, flag, f"{options.hostfile}, as ")])
    in_slurm = "SLURM_JOB_ID" in os.environ
    if in_slurm and is_held and not (options.transport or options.hostfile or options.hosts):
        options = replace(options, transport="srun")
    check_consistency(options)
    chosen = None
    if options.scheduler_host:
        chosen = parse_hosts([options.scheduler_host], source="--scheduler-host").hosts[0]
    return Request(roster.labelled(roster.with_master(hostfile.hosts, chosen)), options)

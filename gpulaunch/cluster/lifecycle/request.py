"""From what the user said to the hosts and options of one start."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpulaunch.cluster.plan import membership
from gpulaunch.errors import HostfileError, Problem
from gpulaunch.hostfile import Host, Hostfile, allocation, parse_hosts, read_hostfile
from gpulaunch.hostfile.batch import gpus_granted_here
from gpulaunch.options import (
    Options,
    OptionSource,
    check_consistency,
    flag,
    resolve,
    stated_in,
)
from gpulaunch.options.env import with_variables
from gpulaunch.reporter import Reporter
from gpulaunch.transport.srun import apply_slurm_defaults


@dataclass(frozen=True)
class Request:
    hosts: dict[str, Host]
    """By label, with exactly one master."""
    options: Options
    gpu_grant: int | None = None
    """How many GPUs a batch job has on this machine, if the logins will be no part of that job."""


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


def parse_entries(entries: Sequence[str], format: str | None, source: str) -> tuple[Host, ...]:
    """Hosts as arguments. Each is a line of a hostfile, or an unquoted key of the one before."""
    lines: list[str] = []
    for entry in entries:
        is_key = lines and "=" in entry.split(" ")[0]
        lines.append(f"{lines.pop()} {entry}" if is_key else entry)
    return parse_hosts(lines, format, source).hosts


def require_hosts(options: Options, reporter: Reporter) -> Hostfile:
    if found := read_hosts(options, reporter) or allocation(os.environ):
        return found
    fix = "give a hostfile, or --hosts 'gpu[1-4]', or run inside a batch allocation"
    raise HostfileError(Problem("", "no hosts were named", fix))


def make_request(layers: Sequence[OptionSource], reporter: Reporter, *, is_held: bool) -> Request:
    """Resolve a start's options and hosts. `is_held`: the cluster ends with this process."""
    layers = with_variables(layers, reporter.notice)
    options = resolve(layers)
    hostfile = require_hosts(options, reporter)
    options = resolve([*layers, OptionSource(hostfile.settings, flag, f"{options.hostfile}, as ")])
    chosen = None
    if options.scheduler_host:
        chosen = parse_hosts([options.scheduler_host], source="--scheduler-host").hosts[0]
    hosts = membership.labelled(membership.with_master(hostfile.hosts, chosen))
    named = list(hosts.values()) if options.hostfile or options.hosts else []
    transport, srun_args = apply_slurm_defaults(
        options.transport, options.srun_args, named, reporter.warn, is_held=is_held
    )
    options = replace(options, transport=transport, srun_args=srun_args)
    flags = stated_in(layers[:1])
    options = options.without_unused(flags, reporter.notice)
    check_consistency(options)
    if named or "SLURM_JOB_ID" in os.environ:
        return Request(hosts, options)
    return Request(hosts, options, gpus_granted_here(os.environ))

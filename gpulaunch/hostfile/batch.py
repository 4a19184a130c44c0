"""The hosts that a batch system granted to the job we run in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from gpulaunch.errors import HostfileError, Problem

from .errors import printable
from .model import Hostfile
from .parse import parse_hosts
from .source import read_hostfile


def allocation(environ: Mapping[str, str]) -> Hostfile | None:
    """The hosts of a Slurm, PBS, LSF or Grid Engine job; None outside one."""
    # Slurm comes first: its compatibility wrappers also set the variables of PBS.
    for variable, read in (
        ("SLURM_JOB_NODELIST", _slurm),
        ("SLURM_NODELIST", _slurm),
        ("PBS_NODEFILE", _node_file),
        ("LSB_MCPU_HOSTS", _lsf_counts),
        ("LSB_DJOB_HOSTFILE", _node_file),
        ("LSB_HOSTS", _lsf_names),
        ("PE_HOSTFILE", _node_file),
    ):
        if environ.get(variable, "").strip():
            return read(environ, variable)
    return None


def gpus_granted_here(environ: Mapping[str, str]) -> int | None:
    """How many the job has on this node. None if the batch system does not say."""
    devices = environ.get("CUDA_VISIBLE_DEVICES")
    if devices is None:
        return None
    return len(re.findall(r"(?:^|,)\s*(?:\d|GPU-|MIG-)", devices))


def _slurm(environ: Mapping[str, str], variable: str) -> Hostfile:
    hostfile = parse_hosts([environ[variable]], "slurm", f"${variable}")
    if "SLURM_JOB_NODELIST_HET_GROUP_1" not in environ:
        return hostfile
    notice = f"this Slurm job is heterogeneous; using only the hosts in ${variable}"
    return replace(hostfile, notices=(*hostfile.notices, notice))


def _node_file(environ: Mapping[str, str], variable: str) -> Hostfile:
    try:
        return read_hostfile(environ[variable], "pbs")
    except HostfileError as error:
        # The user never typed this path, so say where it came from.
        problems = (replace(p, where=f"{p.where} (${variable})") for p in error.problems)
        raise HostfileError(*problems) from None


def _lsf_names(environ: Mapping[str, str], variable: str) -> Hostfile:
    return parse_hosts(environ[variable].split(), "lsf", f"${variable}")


def _lsf_counts(environ: Mapping[str, str], variable: str) -> Hostfile:
    """`gpu1 4 gpu2 4` is short for each name four times, so the counts are repeats, not slots."""
    words = environ[variable].split()
    names = words[::2]
    counts = words[1::2]
    if len(names) != len(counts) or not all(n.isdecimal() and len(n) < 10 for n in counts):
        what = "is not a list of hosts, each followed by a count"
        evidence = (printable(environ[variable]),)
        raise HostfileError(Problem(f"${variable}", what, "give a hostfile", evidence))
    hostfile = parse_hosts(names, "lsf", f"${variable}")
    totals: Counter[str] = Counter()
    for name, count in zip(names, counts, strict=True):
        totals[name.lower()] += int(count)
    hosts = (replace(host, repeats=totals[host.name.lower()] or 1) for host in hostfile.hosts)
    return replace(hostfile, hosts=tuple(hosts))

"""Workers and hosts of a cluster, as users name them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gpulaunch.base.text import fold_numbers
from gpulaunch.cluster.plan.model import Worker
from gpulaunch.errors import InputError, Problem, fold_names
from gpulaunch.hostfile import parse_hosts

from .record import HostRecord


def select_workers(workers: Sequence[Worker], words: Iterable[str]) -> list[Worker]:
    """Numbers, names and ranges of either: `3`, `0-7,12`, `big-gpu0`, `big-gpu[0-3]`."""
    chosen: set[Worker] = set()
    for word in words:
        for part in re.findall(r"(?:\[[^\]]*\]|[^,])+", word) or [word]:
            matches = _matching(workers, part.strip())
            if not matches:
                numbers = fold_numbers(worker.id for worker in workers)
                valid = f"{numbers}: {fold_names(worker.name for worker in workers)}"
                fix = f"the workers are {valid}" if workers else "this cluster has no workers"
                raise InputError(Problem("--worker", f"there is no worker {part!r}", fix))
            chosen.update(matches)
    return [worker for worker in workers if worker in chosen]


def select_hosts(hosts: Sequence[HostRecord], words: Iterable[str], where: str) -> list[HostRecord]:
    chosen: set[str] = set()
    for word in words:
        if exact := {host.label for host in hosts if host.label == word}:
            chosen |= exact
            continue
        for wanted in parse_hosts([word], source=where).hosts:
            matches = {
                host.label
                for host in hosts
                for address in host.addresses
                if address.name.lower() == wanted.name.lower()
                and wanted.port in (None, address.port)
            }
            if not matches:
                fix = f"its hosts are {fold_names(host.label for host in hosts)}"
                raise InputError(Problem(where, f"{wanted.name} is not in the cluster", fix))
            chosen |= matches
    return [host for host in hosts if host.label in chosen]


def _matching(workers: Sequence[Worker], part: str) -> list[Worker]:
    if numbers := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part):
        first = int(numbers[1])
        last = int(numbers[2] or numbers[1])
        found = [worker for worker in workers if first <= worker.id <= last]
        return found if {first, last} <= {worker.id for worker in found} else []
    names = {part}
    if "[" in part:
        names = {host.name for host in parse_hosts([part], source="--worker").hosts}
    found = [worker for worker in workers if worker.name in names]
    return found if len(found) == len(names) else []

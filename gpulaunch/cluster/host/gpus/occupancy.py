"""Who is on a GPU, and whom that keeps off it.

`occupants` gives the facts. `gpulaunch gpus` calls a GPU free if it has none. A start and a job
each put up with some, as `keeps_workers_off` and `keeps_reservations_off` say.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

from ....base.text import format_size
from ...facts import Gpu, GpuProcess, ProcessInfo

_LITTLE_BYTES = 2 * 2**30
_LITTLE_SHARE = 0.05
"""The driver, a desktop or an idle context take some memory. More than both of these is work."""


class Occupant(GpuProcess):
    """A process that computes, the holder of a reservation, or memory that no process explains."""

    kind: Literal["process", "reservation", "memory"]


class Companions(NamedTuple):
    """The processes with which a cluster's jobs share a GPU."""

    tags: Collection[int]
    pids: Collection[int | None]
    """Those of the cluster's own workers, and of its other processes that are no job's."""
    are_hidden: bool
    """Whether they may be on this GPU under pids that cannot be seen, as in a container."""
    bystanders: Collection[int | None]
    """The pids that `is_bystander` found on this GPU when the cluster started."""


def occupants(gpu: Gpu) -> list[Occupant]:
    """All who are on this GPU, the largest first."""
    processes = sorted(gpu["processes"], key=lambda process: -(process["memory"] or 0))
    found: list[Occupant] = [{**process, "kind": "process"} for process in processes]
    if gpu["reserved_by"]:
        found.append({**gpu["reserved_by"], "kind": "reservation"})
    sizes = [process["memory"] for process in processes]
    if gpu["memory_used"] and None not in sizes:
        # The driver does not list the processes of another container.
        unexplained = gpu["memory_used"] - sum(filter(None, sizes))
        if not _is_little(unexplained, gpu):
            found.append({**unseen_process(), "memory": unexplained, "kind": "memory"})
    return found


def keeps_workers_off(occupant: Occupant) -> bool:
    """Workers share a GPU only with what their user runs outside of any cluster."""
    return occupant["cluster"] is not None or not occupant["mine"]


def keeps_reservations_off(occupant: Occupant, gpu: Gpu, companions: Companions) -> bool:
    """A job has its GPU to itself, apart from `companions`. The cluster's other jobs are none."""
    if occupant["kind"] == "reservation" or gpu["is_exclusive"]:
        return True
    if occupant["tag"] in companions.tags or occupant["pid"] in companions.pids:
        return False
    if occupant["user"] is None and companions.are_hidden:
        return False
    return not (occupant["pid"] in companions.bystanders and is_bystander(occupant, gpu))


def is_bystander(occupant: Occupant, gpu: Gpu) -> bool:
    """Whether it may be the user's notebook or desktop, for which a job would wait in vain."""
    may_be_mine = occupant["mine"] or occupant["user"] is None
    is_idle_process = occupant["kind"] == "process" and _is_little(occupant["memory"] or 0, gpu)
    return may_be_mine and is_idle_process and occupant["cluster"] is None


def describe_process(process: ProcessInfo) -> str:
    """A process in words, as in `python of ann (pid 7, 1.0 GiB)`."""
    if process["cluster"]:
        who = f"your cluster {process['cluster']!r}"
    elif process["user"]:
        who = f"{process['command'] or 'a process'} of {process['user']}"
    else:
        who = process["command"] or "a process"
    details = []
    if process["pid"]:
        details.append(f"pid {process['pid']}")
    if process["memory"]:
        details.append(format_size(process["memory"]))
    return f"{who} ({', '.join(details)})" if details else who


def describe_occupant(occupant: Occupant) -> str:
    """As `describe_process`. A reservation is `a job of ann's cluster 'default'`."""
    if occupant["kind"] != "reservation":
        return describe_process(occupant)
    cluster = occupant["cluster"] or occupant["launched_by"]
    if not cluster:
        return f"a job of {occupant['user'] or 'another cluster'}"
    whose = "your" if occupant["mine"] else f"{occupant['user']}'s"
    return f"a job of {whose} cluster {cluster!r}"


def unseen_process() -> GpuProcess:
    """A process of which nothing is known."""
    return GpuProcess(
        pid=None,
        user=None,
        command=None,
        mine=False,
        cluster=None,
        memory=None,
        command_line=[],
        age=None,
        tag=None,
        launched_by=None,
    )


def _is_little(memory: int, gpu: Gpu) -> bool:
    return memory <= max(_LITTLE_BYTES, _LITTLE_SHARE * (gpu["memory_total"] or 0))

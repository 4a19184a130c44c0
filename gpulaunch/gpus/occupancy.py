"""A surveyed host's GPUs, with their occupants named in gpulaunch's terms."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpulaunch.cluster.facts import Gpu, GpuClaim
from gpulaunch.cluster.host.gpus.occupancy import Occupant, occupants
from gpulaunch.cluster.plan import devices
from gpulaunch.errors import Problem, host_problem
from gpulaunch.hostfile import Host

from .calls import GpuSurvey

_FACTS = ("index", "uuid", "name", "memory_total", "memory_used", "utilization", "temperature")


@dataclass(frozen=True)
class NamedOccupant:
    """An occupant of a GPU, one of the user's own workers or jobs that has it, or both in one."""

    user: str | None
    found: Occupant | None
    claim: GpuClaim | None

    @property
    def process(self) -> Occupant | None:
        """The process, if it computes on the GPU."""
        return self.found if self.found and self.found["kind"] == "process" else None

    @property
    def cluster(self) -> str | None:
        if self.claim:
            return self.claim["cluster"]
        return self.found and (self.found["cluster"] or self.found["launched_by"])

    @property
    def command(self) -> list[str]:
        """Its command line, or nothing if that cannot be seen."""
        process = self.process
        if process and process["command_line"]:
            return process["command_line"]
        if self.claim and self.claim["command"]:
            return self.claim["command"]
        return [process["command"]] if process and process["command"] else []


@dataclass(frozen=True)
class OccupiedGpu:
    """A GPU, and all who are on it."""

    gpu: Gpu
    occupants: Sequence[NamedOccupant]

    @property
    def is_free(self) -> bool:
        """Whether nobody is on it, and nothing is known to be wrong with it."""
        return not (self.occupants or self.gpu["error"] or self.gpu["problems"])

    def as_json(self) -> dict[str, Any]:
        """Its keys in `gpus --json`, apart from the host."""
        gpu: Mapping[str, Any] = self.gpu
        processes = [
            {
                "pid": each.process["pid"],
                "user": each.user,
                "command": shlex.join(each.command) or None,
                "memory": each.process["memory"],
            }
            for each in self.occupants
            if each.process
        ]
        holder = self.gpu["reserved_by"]
        reserved_by = None
        if holder:
            cluster = holder["cluster"] or holder["launched_by"]
            reserved_by = {"user": holder["user"], "cluster": cluster}
        return {
            **{key: gpu[key] for key in _FACTS},
            "free": self.is_free,
            "health": gpu["health"],
            "problems": gpu["problems"] or list(filter(None, [gpu["error"]])),
            "remarks": gpu["remarks"],
            "processes": processes,
            "reserved_by": reserved_by,
        }


@dataclass(frozen=True)
class HostGpus:
    """A host's GPUs, or the problem that hides them."""

    label: str
    host: Host
    gpus: Sequence[OccupiedGpu] = ()
    problem: Problem | None = None
    survey: GpuSurvey | None = None
    """None if the host has not answered."""

    @property
    def is_known(self) -> bool:
        """Whether it has answered, or has been given up on."""
        return bool(self.survey or self.problem)

    def as_json(self) -> list[dict[str, Any]]:
        return [{"host": self.label, **gpu.as_json()} for gpu in self.gpus]


def read_survey(label: str, host: Host, survey: GpuSurvey) -> HostGpus:
    problem = devices.driver_problem(survey["driver"], survey["nvidia_cards"])
    if problem:
        return HostGpus(label, host, problem=host_problem(label, *problem), survey=survey)
    gpus = [OccupiedGpu(gpu, _name_occupants(gpu, survey)) for gpu in survey["driver"]["gpus"]]
    return HostGpus(label, host, gpus, survey=survey)


def free_gpus(found: HostGpus) -> list[OccupiedGpu]:
    """The GPUs that are free, as far as the host's line and its login allow them.

    Raises PlacementError if either names a GPU that the host does not have.
    """
    host = found.host
    installed = [each.gpu for each in found.gpus]
    allowed = installed
    if found.survey and found.survey["visible_devices"] is not None:
        allowed = devices.visible_gpus(found.survey["visible_devices"], installed)
    if installed and host.devices is not None:
        named = devices.resolve(host.devices, installed, "devices")
        allowed = [gpu for gpu in allowed if gpu in named]
    most = host.slots if host.workers is None else host.workers
    return [each for each in found.gpus if each.is_free and each.gpu in allowed][:most]


def host_with_only(host: Host, gpus: Sequence[OccupiedGpu]) -> Host | None:
    """The host, with these GPUs and no others. Without any, only a master is of use."""
    if not gpus:
        return replace(host, workers=0, slots=None, devices=None) if host.master else None
    indices = tuple(each.gpu["index"] for each in gpus)
    return replace(host, workers=None, slots=None, repeats=1, devices=indices)


def _name_occupants(gpu: Gpu, survey: GpuSurvey) -> list[NamedOccupant]:
    """Match the GPU's occupants with the claims that the user's own agents make."""
    by_tag = {claim["tag"]: claim for claim in survey["claims"]}
    by_pid = {claim["pid"]: claim for claim in survey["claims"]}
    named = []
    for each in occupants(gpu):
        claim = by_tag.get(each["tag"] or 0) or by_pid.get(each["pid"] or 0)
        named.append(NamedOccupant(each["user"], each, claim))
    matched = [each.claim for each in named]
    unmatched = [c for c in survey["claims"] if gpu["uuid"] in c["uuids"] and c not in matched]
    hidden = [each for each in named if each.process and not (each.user or each.claim)]
    if len(unmatched) == len(hidden) == 1:  # In a container, NVML gives the outer machine's pids.
        named[named.index(hidden[0])] = NamedOccupant(survey["user"], hidden[0].found, unmatched[0])
    else:
        named += [NamedOccupant(survey["user"], None, claim) for claim in unmatched]
    return [each for each in named if not _is_shown_by_its_job(each, named)]


def _is_shown_by_its_job(occupant: NamedOccupant, others: Sequence[NamedOccupant]) -> bool:
    """Whether it is a reservation whose job is among the others, and says more."""
    if not (occupant.found and occupant.found["kind"] == "reservation"):
        return False
    for other in others:
        is_worker = other.claim and not other.claim["is_reserved"]
        is_of_holder = (other.user, other.cluster) == (occupant.user, occupant.cluster)
        if other is not occupant and is_of_holder and not is_worker:
            return True
    return False

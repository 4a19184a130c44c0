"""What planning takes and gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from gpulaunch.cluster.facts import Address, Gpu, WorkloadPython
from gpulaunch.cluster.messages import Assignment, CodeAssignment, ProbeReport
from gpulaunch.errors import Problem
from gpulaunch.hostfile import Host
from gpulaunch.options import Options

if TYPE_CHECKING:
    from gpulaunch.cluster.state.record import SyncSettings

Severity = Literal["ok", "notice", "warning", "error"]
TOPICS = ("login", "python", "versions", "packages", "GPUs", "ports", "network", "directories")


@dataclass(frozen=True)
class ProbedHost:
    """A host that answered. Its label is its name, with the port if two hosts share the name."""

    label: str
    host: Host
    facts: ProbeReport
    python: WorkloadPython
    gpus_are_granted: bool = False
    """Whether it may use only the GPUs that a batch system has granted."""
    probe_seconds: float = 0
    """How much of the start timeout its probe has used."""
    code: CodeAssignment | None = None
    """Where it will keep the synced directory."""
    gpu_grant: int | None = None
    """How many GPUs a batch job has on each node, if this login is no part of that job."""


@dataclass(frozen=True)
class ControllerInfo:
    """What the controller brings to the plan."""

    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    """A host's workers: one for each of `gpus`, or else `cpu_workers` of them."""

    gpus: tuple[Gpu, ...] = ()
    cpu_workers: int = 0
    shared_gpus: tuple[Gpu, ...] = ()
    """Those that the host's other processes see, also where it has no worker."""

    @property
    def count(self) -> int:
        return len(self.gpus) or self.cpu_workers


@dataclass(frozen=True)
class Worker:
    """A worker's place in the cluster, as the record keeps it."""

    id: int
    name: str
    host: str
    device: str | None
    uuid: str | None
    is_planned: bool = True

    @property
    def log(self) -> str:
        return f"worker-{self.id}"


@dataclass(frozen=True)
class Layout:
    """Where workers go, before any address is known."""

    options: Options
    """With what depended on the hosts settled, such as `arch`."""
    placements: dict[str, Placement]
    versions: dict[str, str] = field(default_factory=dict)
    """Those that hosts which join later must have too."""
    prefers_infiniband: bool = False
    """Whether all hosts have an `ib*` interface, and the user has chosen no other."""


@dataclass(frozen=True)
class HostPlan:
    """One host's part of the cluster."""

    probed: ProbedHost
    placement: Placement
    address: Address
    visible_devices: str
    """CUDA_VISIBLE_DEVICES for the user's commands."""
    workers: tuple[Worker, ...]
    assignment: Assignment
    nccl_interface: str | None = None
    """The default for NCCL_SOCKET_IFNAME. None leaves the choice to NCCL."""

    @property
    def label(self) -> str:
        return self.probed.label


@dataclass(frozen=True)
class Diagnostic:
    """The result of one check."""

    topic: str
    severity: Severity
    problem: Problem


class Diagnostics(list[Diagnostic]):
    """All that checking and planning have to say. Errors do not stop either: they add up.

    A `host` of None stands for the whole cluster.
    """

    def add(self, topic: str, severity: Severity, problem: Problem) -> None:
        self.append(Diagnostic(topic, severity, problem))

    def ok(self, topic: str, host: str, what: str) -> None:
        self.add(topic, "ok", Problem(host, what, host=host))

    def notice(self, topic: str, host: str | None, what: str) -> None:
        self.add(topic, "notice", Problem(host or "", what, host=host))

    def warn(self, topic: str, host: str | None, what: str, fix: str = "") -> None:
        self.add(topic, "warning", Problem(host or "", what, fix, host=host))

    def error(self, topic: str, host: str, what: str, fix: str) -> None:
        self.add(topic, "error", Problem(host, what, fix, host=host))

    def problems(self, *severities: Severity) -> list[Problem]:
        return list(dict.fromkeys(each.problem for each in self if each.severity in severities))


@dataclass(frozen=True)
class ClusterPlan:
    """The result of a preflight."""

    machines: dict[str, Host]
    """The hosts that were asked for, by label, without the second names of one machine."""
    probed: list[ProbedHost]
    layout: Layout
    hosts: list[HostPlan]
    """Those that have no error."""
    diagnostics: Diagnostics
    sync: SyncSettings
    """With what has been found out about the synced environment."""

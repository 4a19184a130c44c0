"""What planning takes and gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import Problem
from ..hosts import Host
from ..node.schema import Assignment, Facts, Gpu

Severity = Literal["ok", "notice", "warning", "error"]
TOPICS = ("login", "python", "versions", "packages", "GPUs", "ports", "network", "directories")


@dataclass(frozen=True)
class Site:
    """A host that answered. Its label is its name, with the port if two hosts share the name."""

    label: str
    host: Host
    facts: Facts


@dataclass(frozen=True)
class Controller:
    """What the controller brings to the plan."""

    versions: dict[str, str] = field(default_factory=dict)
    dask_config: dict[str, Any] = field(default_factory=dict)
    """The user's own settings, unfiltered."""
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    """A host's workers: one for each of `gpus`, or else `cpu_workers` of them."""

    gpus: tuple[Gpu, ...] = ()
    cpu_workers: int = 0
    scheduler_gpus: tuple[Gpu, ...] = ()

    @property
    def count(self) -> int:
        return len(self.gpus) or self.cpu_workers


@dataclass(frozen=True)
class Worker:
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
class HostPlan:
    site: Site
    address: str
    interface: str
    visible_devices: str
    workers: tuple[Worker, ...]
    assignment: Assignment
    net_devices: dict[str, str | None]
    """By worker; kept apart from its environment, which may hold secrets."""


@dataclass(frozen=True)
class Finding:
    topic: str
    severity: Severity
    problem: Problem


class Findings(list[Finding]):
    """All that checking and planning have to say. Errors do not stop either: they add up."""

    def ok(self, topic: str, where: str, what: str) -> None:
        self.append(Finding(topic, "ok", Problem(where, what)))

    def notice(self, topic: str, where: str, what: str) -> None:
        self.append(Finding(topic, "notice", Problem(where, what)))

    def warn(self, topic: str, where: str, what: str, fix: str = "") -> None:
        self.append(Finding(topic, "warning", Problem(where, what, fix)))

    def error(self, topic: str, where: str, what: str, fix: str) -> None:
        self.append(Finding(topic, "error", Problem(where, what, fix)))

    def problems(self, *severities: Severity) -> list[Problem]:
        return list(dict.fromkeys(each.problem for each in self if each.severity in severities))

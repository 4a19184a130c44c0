"""What an agent needs of a workload, and gives to it."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any, Protocol

from ....base.rpc import Handlers
from ...messages import AgentStatus
from .coordinator import CoordinatorLink, Member
from .supervisor import Supervisor


class AgentServices(Protocol):
    """The agent, as a workload sees it."""

    supervisor: Supervisor
    link: CoordinatorLink
    workloads: dict[str, HostWorkload]
    """By their features' names. All are there once they have been made."""
    idle_timeout: float | None
    """Set it before the start is committed, and the cluster stops once it is idle that long."""

    is_leased: bool
    """In the coordinator, from the commit on: whether the cluster ends with its controller."""
    ends_alone: bool
    """Whether the coordinator is stopping without the other hosts, whose work goes on."""

    def begin_stop(self, reason: str) -> None: ...

    def stop_after_work(self, reason: str) -> None:
        """Stop the cluster as soon as every workload's `wait_for_work` has returned."""


class HostWorkload:
    """A workload's part inside one agent. It imports only the standard library.

    The agent calls these methods in about this order, and a workload overrides those it needs.
    """

    async def restore(self) -> None:
        """Read what an earlier agent of this run has left on the disk."""

    def process_names(self) -> list[str]:
        """Those about which this host wants the coordinator's news."""
        return []

    def controller_handlers(self) -> Handlers:
        """Its calls that a controller may make."""
        return {}

    def coordinator_handlers(self) -> Handlers:
        """Its calls that the coordinator may make."""
        return {}

    async def prepare(self) -> None:
        """The link is open, and no workload has started yet."""

    def start(self) -> None:
        """Give the supervisor this host's processes."""

    async def on_commit(self) -> None:
        """The start has succeeded."""

    def on_member_joined(self, member: Member) -> None:
        """In the coordinator: a host has connected, for the first time or after an outage."""

    def on_coordinator_lost(self) -> None:
        """An outage has begun."""

    def on_coordinator_regained(self) -> None:
        """An outage has ended."""

    def on_run_dir_moved(self, old: str, new: str) -> None:
        """Someone has taken the run directory's name."""

    async def on_code_changed(self) -> None:
        """The uploads have been replaced."""

    def describe(self, status: AgentStatus) -> None:
        """Add its `parts` to the status, as far as the agent knows it."""

    async def describe_activity(self, status: AgentStatus) -> None:
        """Fill in what has to be asked of its processes."""

    async def idle_seconds(self) -> float:
        """In the coordinator: how long it has had no work."""
        return math.inf

    async def wait_for_work(self) -> None:
        """In the coordinator: return once it has no work that must keep the cluster alive."""

    def has_lasting_work(self) -> bool:
        """Whether it has work that is to outlive the master's agent, for a later `resume`."""
        return False

    def on_stopping(self, reason: str) -> None:
        """The stop has begun."""

    async def close(self, grace: float | None) -> None:
        """End its transient processes. Without a `grace`, each gets its own."""

    async def on_stopped(self) -> None:
        """This host has stopped and, in the coordinator, so have all that could be reached."""

    async def clean_up(self) -> None:
        """No process is left."""


def load_workload(name: str, agent: AgentServices, assignment: Any) -> HostWorkload:
    """Call `create` in the module `host.workload` of the feature with that name."""
    module = import_module(f"....{name}.host.workload", __package__)
    workload: HostWorkload = module.create(agent, assignment)
    return workload

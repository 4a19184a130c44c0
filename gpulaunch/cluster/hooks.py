"""How a feature takes part in the life of a cluster, from its record to its stop.

A feature's module `hooks` has a subclass of `Hooks`, of the same name. What it keeps goes into the
record's `parts`, and what its hosts report into the `parts` of an agent's status.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING

from gpulaunch import features

if TYPE_CHECKING:
    from gpulaunch.errors import Problem
    from gpulaunch.options import Options
    from gpulaunch.reporter import Reporter

    from .connection.cluster import Answer, ClusterConnection
    from .connection.host import HostConnection
    from .connection.lookup import SparePython
    from .lifecycle.preflight import LogIn, ProvidedPythons, StartSpec
    from .messages import AgentStatus, CodeAssignment
    from .plan.model import Diagnostics, HostPlan, ProbedHost
    from .state.record import HostRecord, Record, SyncSettings
    from .status import Status


class Hooks:
    """The core calls these in about this order. A feature overrides those that it needs."""

    def choose_sync(self, options: Options, sync: SyncSettings) -> SyncSettings:
        """Add what it keeps equal to this machine's on the hosts. Raises OptionError."""
        return sync

    def pack_files(self, options: Options) -> dict[str, bytes]:
        """The files that it needs in every run directory, by their names there."""
        return {}

    async def check_locally(self, spec: StartSpec, reporter: Reporter, is_check: bool) -> None:
        """Refuse a `start` or `check` before any host is touched. Raises InputError."""

    def spare_python(self) -> SparePython | None:
        return None

    async def provide_pythons(
        self, spec: StartSpec, log_in: LogIn, reporter: Reporter
    ) -> ProvidedPythons | None:
        """Give the hosts their workload's Python. The first feature that does so counts."""
        return None

    async def locate_code(self, host: HostConnection, spec: StartSpec) -> CodeAssignment | None:
        """Where that host will keep the synced code. The first feature that says so counts."""
        return None

    async def examine(
        self,
        connections: Mapping[str, HostConnection],
        hosts: Sequence[ProbedHost],
        spec: StartSpec,
        diagnostics: Diagnostics,
    ) -> None:
        """Ask the hosts of a `start`, `check` or `add` what their probes have not told."""

    def tabulate_plan(self, plans: Sequence[HostPlan]) -> list[dict[str, object]]:
        """Its rows for --dry-run, by heading. The first feature that has any is shown."""
        return []

    def fill_record(self, record: Record, options: Options) -> None:
        """Add its part to a new cluster's record. No process runs yet."""

    async def send_ahead(self, cluster: ClusterConnection, plans: Sequence[HostPlan]) -> None:
        """Send what a new cluster's agents need to begin. An earlier cluster still runs."""

    def on_launched(
        self, record: Record, statuses: Mapping[str, AgentStatus], reporter: Reporter
    ) -> None:
        """These hosts' processes run, and `start` or `add` will commit. Raises StartError."""

    async def equip(self, cluster: ClusterConnection, statuses: Mapping[str, AgentStatus]) -> None:
        """Give the same hosts what they need before they take work. It may take long."""

    def environment(self, record: Record, host: HostRecord, run_directory: str) -> dict[str, str]:
        """Variables for the user's commands on that host."""
        return {}

    def describe_next_steps(self, record: Record, client_env: str) -> dict[str, str]:
        """How to use the new cluster, by title. The first feature that says anything is shown."""
        return {}

    def describe_limits(self, record: Record) -> list[Problem]:
        """What a machine that has attached lacks, unlike the one that started the cluster."""
        return []

    def master_ports(self, record: Record) -> dict[str, int]:
        """Its ports that a joining host must reach, by the flag that chooses each."""
        return {}

    def add_to_status(self, status: Status, record: Record, answers: Mapping[str, Answer]) -> None:
        """Append its section to the status. It may also find the cluster degraded."""

    async def describe_stranded(self, cluster: ClusterConnection) -> list[str]:
        """Its work that waits for a `resume`, in phrases. The master's agent has failed."""
        return []

    def describe_use(self, status: AgentStatus) -> list[str]:
        """What a stop of that running agent would destroy, in phrases such as `has 2 clients`."""
        return []

    @asynccontextmanager
    async def vacating(self, cluster: ClusterConnection, labels: set[str]) -> AsyncIterator[None]:
        """Keep its work off these hosts during the block, which stops them. Raises StateError."""
        yield

    async def drain(self, cluster: ClusterConnection) -> bool:
        """Wait until its submitted work is done. True if that may have given others new work."""
        return False

    def describe_interrupted(self, status: AgentStatus) -> list[str]:
        """The work that a stop has ended, by that agent's final status."""
        return []

    async def close_stranded(self, cluster: ClusterConnection, labels: Collection[str]) -> None:
        """These hosts were stopped without the master's agent, so no `resume` will find work."""

    def on_ended(self, record: Record) -> None:
        """The cluster is over. Remove what was written for it on this machine."""


@cache
def all_hooks() -> list[Hooks]:
    return [module.Hooks() for module in features.modules("hooks")]

"""What a start needs of a workload. Its other half is `host.agent.workload`.

A feature's module `workload` has a function `create(options, stored)`. That returns its `Workload`,
or None if the options do not ask for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gpulaunch import features
from gpulaunch.options import Options

from .messages import Warmup
from .plan.model import Diagnostics, HostPlan, Layout, ProbedHost


class Workload(ABC):
    """Decides which processes run on the planned hosts. Its methods touch no host."""

    name: ClassVar[str]
    """Its feature's folder."""
    packages: ClassVar[Sequence[str]] = ()
    """The import names of the packages that `check` finds in the hosts' facts."""

    def resolve_options(self, options: Options, diagnostics: Diagnostics) -> Options:
        """Add what its own configuration says, before any host is touched."""
        return options

    def warmup(self, options: Options) -> Warmup:
        """What the hosts can begin while they are still being probed."""
        return merge_warmups([])

    def check(
        self,
        hosts: Sequence[ProbedHost],
        layout: Layout,
        diagnostics: Diagnostics,
        required_versions: Mapping[str, str] | None,
    ) -> Layout:
        """Report what it lacks on the hosts. Returns the layout with its versions and defaults."""
        return layout

    @abstractmethod
    def assignment(self, plan: HostPlan, layout: Layout) -> Any:
        """That host's processes, as JSON for the workload's half in the agent."""

    def stored(self) -> Any:
        """What it has read of this machine, as JSON. A later `add` gives that to `create`."""
        return None


def choose_workloads(options: Options, stored: Mapping[str, Any] | None = None) -> list[Workload]:
    """The workloads of a new cluster or, given what they have stored, of a running one."""
    workloads = []
    for module in features.modules("workload"):
        name = module.__name__.split(".")[-2]
        if workload := module.create(options, stored.get(name) if stored else None):
            workloads.append(workload)
    return workloads


def merge_warmups(warmups: Sequence[Warmup]) -> Warmup:
    """One for the fork server that the workloads share. Where they disagree, the first holds."""
    merged = Warmup(defaults={}, env={}, worker_env={}, preloader="", imports=None, pre_import=[])
    for each in warmups:
        merged["defaults"] = each["defaults"] | merged["defaults"]
        merged["env"] = each["env"] | merged["env"]
        merged["worker_env"] = each["worker_env"] | merged["worker_env"]
        merged["preloader"] = merged["preloader"] or each["preloader"]
        merged["pre_import"] += each.get("pre_import", [])
        if each["imports"] is not None:
            merged["imports"] = [*(merged["imports"] or []), *each["imports"]]
    return merged

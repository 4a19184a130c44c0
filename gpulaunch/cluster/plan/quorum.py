"""Whether a cluster may go on without the hosts that have problems: --min-workers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpulaunch.errors import Problem, StartError
from gpulaunch.hostfile import Host

from .model import ClusterPlan, HostPlan


def usable_hosts(plan: ClusterPlan, later_problems: Sequence[Problem] = ()) -> list[HostPlan]:
    """The hosts that have no problem. Raises StartError unless they are enough."""
    problems = list(later_problems) or plan.diagnostics.problems("error")
    bad = {problem.host for problem in problems}
    good = [each for each in plan.hosts if each.label not in bad]
    needed = _workers_needed(plan)
    count = sum(len(each.workers) for each in good)
    has_master = any(each.probed.host.master for each in good)
    if problems and not (needed and has_master and None not in bad):
        raise StartError(*problems)
    if needed and count < needed:
        what = f"{needed} workers are needed, but only {count} can be had"
        raise StartError(*problems, Problem("--min-workers", what))
    if has_master and not count and plan.layout.options.devices == "free":
        raise StartError(Problem("", "no GPU is free", "`gpulaunch check` shows who uses them"))
    return good


def _workers_needed(plan: ClusterPlan) -> int | None:
    """None if every host must come up. A host that we know nothing of counts as an average one."""
    quota = plan.layout.options.min_workers
    placements = plan.layout.placements
    if not isinstance(quota, float):
        return quota
    known = {label: each.count for label, each in placements.items() if each.count}
    average = sum(known.values()) / (len(known) or 1)

    def expected(label: str, host: Host) -> float:
        if host.master and label in placements:  # It may rightly have none.
            return placements[label].count
        stated = (host.workers, len(host.devices or ()) or None, host.slots, average)
        return known.get(label) or next(each for each in stated if each is not None)

    return max(1, math.ceil(quota * sum(expected(*item) for item in plan.machines.items()) - 1e-9))

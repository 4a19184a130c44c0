"""Mounts as a `Workload`. It starts processes only when a directory is needed on another host."""

from __future__ import annotations

import os
from dataclasses import replace

from gpulaunch.cluster.plan import network
from gpulaunch.cluster.plan.model import Diagnostics, HostPlan, Layout
from gpulaunch.cluster.workload import Workload
from gpulaunch.files.options import FileOptions
from gpulaunch.options import Options

from .messages import MountsAssignment
from .options import MountOptions


def create(options: Options, stored: None) -> MountsWorkload:
    return MountsWorkload()


class MountsWorkload(Workload):
    """Every cluster has it."""

    name = "mounts"

    def resolve_options(self, options: Options, diagnostics: Diagnostics) -> Options:
        """An absolute path inside the synced directory means the hosts' own of that name."""
        options = options.of(MountOptions)
        top = options.of(FileOptions).synced_directory() if options.shared else None
        if not top:
            return options
        paths = [os.path.expanduser(each).removeprefix(f"{top}/") for each in options.shared]
        pairs = zip(options.shared, paths, strict=True)
        return replace(options, shared=[old if os.path.isabs(new) else new for old, new in pairs])

    def assignment(self, plan: HostPlan, layout: Layout) -> MountsAssignment:
        options = layout.options.of(MountOptions)
        taken = len(plan.workers) if options.has_workers else 0
        return MountsAssignment(
            ip=plan.address["ip"],
            ports=network.free_worker_ports(plan.probed, options)[taken:],
            shared=options.shared,
            separates_directories=bool(options.separate_directories),
        )

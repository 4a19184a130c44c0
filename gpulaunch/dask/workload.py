"""Dask as a `Workload`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gpulaunch.cluster.messages import Warmup
from gpulaunch.cluster.plan import network
from gpulaunch.cluster.plan.model import (
    Diagnostics,
    HostPlan,
    Layout,
    Placement,
    ProbedHost,
)
from gpulaunch.cluster.plan.network import is_loopback
from gpulaunch.cluster.workload import Workload
from gpulaunch.errors import OptionError, Problem
from gpulaunch.options import Options, flag
from gpulaunch.options.values import local_path

from . import config, memory, packages, ucx
from .controller import DaskController, read_controller
from .messages import DaskAssignment
from .options import DaskOptions
from .packages import PACKAGES
from .processes import SpecBuilder

_UNPROTECTED = {
    "tcp": "with --protocol tcp, anyone who reaches the cluster's ports can run code as you",
    "ucx": "with --protocol ucx, anyone who reaches any interface of a host can run code as you",
}


def create(options: Options, stored: dict[str, Any] | None) -> DaskWorkload | None:
    if not options.of(DaskOptions).dask:
        return None
    return DaskWorkload(DaskController(**stored) if stored else read_controller())


@dataclass(frozen=True)
class DaskWorkload(Workload):
    """A scheduler on the master, and a worker in each place of the layout."""

    controller: DaskController
    name = "dask"
    packages = PACKAGES

    def resolve_options(self, options: Options, diagnostics: Diagnostics) -> Options:
        _check_scheduler_file(options.of(DaskOptions).scheduler_file)
        config.check_types(self.controller.dask_config)
        config.default_pool(self.controller)  # A bad value is refused now.
        options = config.apply_dask_config(options.of(DaskOptions), self.controller, diagnostics)
        preload = [local_path(each) if each.endswith(".py") else each for each in options.preload]
        return replace(options, preload=preload)

    def warmup(self, options: Options) -> Warmup:
        options = options.of(DaskOptions)
        warmup = config.warmup(options, self.controller)
        # Or importing cuDF would start CUDA, which does not survive a fork.
        warmup["defaults"]["RAPIDS_NO_INITIALIZE"] = "True"
        if options.cudf_spill_stats is not None:
            warmup["env"]["CUDF_SPILL_STATS"] = str(options.cudf_spill_stats)
        return warmup

    def check(
        self,
        hosts: Sequence[ProbedHost],
        layout: Layout,
        diagnostics: Diagnostics,
        required_versions: Mapping[str, str] | None,
    ) -> Layout:
        default_pool = config.default_pool(self.controller)
        options = memory.with_default_pools(layout, hosts, default_pool, diagnostics)
        for probed in hosts:
            placement = layout.placements[probed.label]
            packages.check_packages(probed, placement, options, diagnostics)
            memory.check_pools(probed, placement, options, diagnostics)
            _check_web_ports(probed, placement.count, options, diagnostics)
            if probed.host.master and options.arch == "gpu":
                _check_scheduler_gpu(probed, placement, diagnostics)
            ucx.check(probed, bool(placement.gpus), options, diagnostics)
        versions = packages.check_versions(hosts, self.controller, diagnostics, required_versions)
        self._remark_on_options(options, diagnostics)
        _check_synced_paths(hosts, diagnostics)
        return replace(layout, options=options, versions=versions)

    def assignment(self, plan: HostPlan, layout: Layout) -> DaskAssignment:
        return SpecBuilder(
            plan, layout.options.of(DaskOptions), self.warmup(layout.options)
        ).build()

    def stored(self) -> dict[str, Any]:
        shareable = config.shareable(self.controller.dask_config)
        return asdict(replace(self.controller, dask_config=shareable))

    def _remark_on_options(self, options: DaskOptions, diagnostics: Diagnostics) -> None:
        if options.protocol in _UNPROTECTED:
            diagnostics.warn("network", None, _UNPROTECTED[options.protocol])
        for name in ("dashboard_address", "worker_dashboard_address"):
            address = getattr(options, name)
            if address and not is_loopback(address[0]):
                what = f"with this {flag(name)}, anyone who reaches that port can read your logs"
                diagnostics.warn("network", None, what, "`gpulaunch dashboard --web` needs no port")
        if options.wants_memcheck and options.arch == "gpu":
            what = "memcheck is on: RMM and CuPy's and PyTorch's caching allocators are off"
            diagnostics.notice("GPUs", None, what)
        elif options.wants_memcheck:
            what = "memcheck needs GPU workers; CPU workers give just their logs"
            diagnostics.notice("GPUs", None, what)
        for path in config.local_preloads(self.controller.dask_config):
            what = "is a local path in Dask's configuration, so the hosts do not get it"
            diagnostics.add("packages", "warning", Problem(path, what, "give it with --preload"))


def _check_scheduler_file(path: str | None) -> None:
    if path and (os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK)):
        fix = "name a file in a directory that exists"
        raise OptionError(Problem("--scheduler-file", f"{path} cannot be written", fix))


def _check_web_ports(
    probed: ProbedHost, workers: int, options: DaskOptions, diagnostics: Diagnostics
) -> None:
    for port in options.worker_web_ports(workers):
        if network.is_taken(port, probed, options):
            fix = "choose another --worker-dashboard-address"
            diagnostics.error("ports", probed.label, network.describe_taken(port, probed), fix)


def _check_scheduler_gpu(
    master: ProbedHost, placement: Placement, diagnostics: Diagnostics
) -> None:
    has_error = any(each.host == master.label for each in diagnostics.problems("error"))
    if not (placement.count or placement.shared_gpus or has_error or master.host.devices == ()):
        what = "has no GPU to use, so it runs only the scheduler; cuDF graphs need one there"
        diagnostics.warn("GPUs", master.label, what, "for cuDF, make a host with a GPU the master")


def _check_synced_paths(hosts: Sequence[ProbedHost], diagnostics: Diagnostics) -> None:
    # The last two parts name the account and the project.
    if len({Path(each.code["project"]).parents[1] for each in hosts if each.code}) > 1:
        what = (
            "the synced directory has different paths on the hosts, as their homes do, "
            "but Dask turns a relative path into the client's absolute one"
        )
        fix = "if tasks read or write files, name a --workdir that all hosts have"
        diagnostics.warn("directories", None, what, fix)

"""From the hosts that answered to the plan for a whole cluster, or for hosts that join one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..hosts import Host
from ..node.schema import Address, Warmup
from ..options import Options
from . import checks, devices, inherited, memory, network, ucx
from .model import Controller, Findings, HostPlan, Placement, Site
from .processes import HostPlanner, Numbering

_OPEN_DOORS = {
    "tcp": "with --protocol tcp, anyone who reaches the cluster's ports can run code as you",
    "ucx": "with --protocol ucx, anyone who reaches any interface of a host can run code as you",
}


@dataclass(frozen=True)
class Layout:
    """Where workers go, before any address is known."""

    options: Options
    """With `arch` and the default pools settled."""
    placements: dict[str, Placement]
    versions: dict[str, str] = field(default_factory=dict)


def lay_out(
    sites: Sequence[Site],
    options: Options,
    controller: Controller,
    findings: Findings,
    outlives_login: bool,
    required_versions: Mapping[str, str] | None = None,
) -> Layout:
    on_gpus = devices.wants_gpus(sites, options)
    if sites and not on_gpus and options.arch == "auto":
        findings.notice("GPUs", "", "no host has a GPU to use: starting CPU workers")
    options = replace(options, arch="gpu" if on_gpus else "cpu")
    placements = {site.label: devices.place(site, options, on_gpus, findings) for site in sites}
    if on_gpus and len(sites) == 1 and devices.is_bare_master(sites[0], options):
        fix = "name hosts that have GPUs, or use --arch cpu and no GPU option"
        findings.error(
            "GPUs", sites[0].label, "has no GPU, nor has any other host that answered", fix
        )
    elif on_gpus and not findings.problems("error") and not _has_gpu_workers(sites, placements):
        findings.warn("GPUs", "", "no host gets a GPU worker, so the GPU options do nothing")
    options = _with_default_pools(options, sites, placements, controller, findings)
    for site in sites:
        placement = placements[site.label]
        findings.ok(
            "python", site.label, f"{site.facts['python']} ({site.facts['python_version']})"
        )
        findings.ok("GPUs", site.label, _summary(placement))
        checks.check_packages(site, placement, options, findings)
        checks.check_directories(site, options, findings)
        checks.check_logout(site, outlives_login, findings)
        memory.check_pools(site, placement, options, findings)
        network.check_ports(site, placement.count, options, findings)
        ucx.check(site, bool(placement.gpus), options, findings)
    versions = checks.check_versions(sites, controller, findings, required_versions)
    _remark_on_options(options, controller, findings)
    return Layout(options, placements, versions)


def plan_hosts(
    sites: Sequence[Site],
    layout: Layout,
    addresses: Mapping[str, Address],
    warmup: Warmup,
    controller: Controller,
    *,
    run: str,
    hub_address: str,
    numbering: Numbering,
) -> list[HostPlan]:
    nccl = controller.environment.get("NCCL_SOCKET_IFNAME")
    return [
        HostPlanner(
            site, layout.placements[site.label], addresses[site.label], layout.options, warmup, nccl
        ).plan(run, hub_address, numbering)
        for site in sites
    ]


def workers_needed(hosts: Mapping[str, Host], layout: Layout) -> int | None:
    """None if every host must come up. A host we know nothing of counts as an average one."""
    quota = layout.options.min_workers
    if not isinstance(quota, float):
        return quota
    known = {label: each.count for label, each in layout.placements.items() if each.count}
    average = sum(known.values()) / (len(known) or 1)

    def expected(label: str, host: Host) -> float:
        if host.master and label in layout.placements:  # It may rightly have none.
            return layout.placements[label].count
        stated = (host.workers, len(host.devices or ()) or None, host.slots, average)
        return known.get(label) or next(each for each in stated if each is not None)

    return max(1, math.ceil(quota * sum(expected(*item) for item in hosts.items()) - 1e-9))


def _with_default_pools(
    options: Options,
    sites: Sequence[Site],
    placements: Mapping[str, Placement],
    controller: Controller,
    findings: Findings,
) -> Options:
    if pool := inherited.default_pool(controller):
        if options.arch == "cpu":
            findings.notice("GPUs", "", "Dask's RMM pool size is ignored for CPU workers")
            return options
        if options.rmm_pool_size is None:
            options = replace(options, rmm_pool_size=pool)
        has_gpu = any(s.host.master and placements[s.label].scheduler_gpus for s in sites)
        if options.scheduler_rmm_pool_size is None and has_gpu:
            options = replace(options, scheduler_rmm_pool_size=pool)
    if options.rmm_maximum_pool_size and not (options.rmm_pool_size or options.rmm_async):
        findings.error("GPUs", "--rmm-maximum-pool-size", "needs a pool", "add --rmm-pool-size")
    return options


def _has_gpu_workers(sites: Sequence[Site], placements: Mapping[str, Placement]) -> bool:
    is_joining = not any(site.host.master for site in sites)  # The cluster has its own.
    return is_joining or any(placement.gpus for placement in placements.values())


def _summary(placement: Placement) -> str:
    if not placement.count:
        return "no workers"
    kinds = ", ".join(dict.fromkeys(gpu["name"] or "GPU" for gpu in placement.gpus)) or "CPU"
    return f"{placement.count} worker{'s' * (placement.count != 1)} on {kinds}"


def _remark_on_options(options: Options, controller: Controller, findings: Findings) -> None:
    if options.protocol in _OPEN_DOORS:
        findings.warn("network", "", _OPEN_DOORS[options.protocol])
    if options.wants_memcheck and options.arch == "gpu":
        what = "memcheck is on: the RMM pool and CuPy's and PyTorch's caching allocators are off"
        findings.notice("GPUs", "", what)
    elif options.wants_memcheck:
        findings.notice("GPUs", "", "memcheck needs GPU workers; CPU workers give just their logs")
    for path in inherited.local_preloads(controller.dask_config):
        what = "is a local path in Dask's configuration, so the hosts do not get it"
        findings.warn("packages", path, what, "give it with --preload")

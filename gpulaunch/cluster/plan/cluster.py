"""From the hosts that answered to the plan for a whole cluster, or for hosts that join one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpulaunch.base.run_id import RunId
from gpulaunch.base.text import plural
from gpulaunch.cluster.facts import Address, Gpu
from gpulaunch.cluster.messages import Assignment
from gpulaunch.options import Options

from . import checks, devices, network
from .model import Diagnostics, HostPlan, Layout, Placement, ProbedHost, Worker


def lay_out(
    hosts: Sequence[ProbedHost], options: Options, diagnostics: Diagnostics, outlives_login: bool
) -> Layout:
    """Decide where workers go, and check what every workload needs of a host."""
    on_gpus = devices.wants_gpus(hosts, options)
    if hosts and not on_gpus and options.arch == "auto":
        instead = "starting CPU workers" if options.has_workers else "ranks will run on CPUs"
        diagnostics.notice("GPUs", None, f"no host has a GPU to use: {instead}")
    options = replace(options, arch="gpu" if on_gpus else "cpu")
    placements = {each.label: devices.place(each, options, on_gpus, diagnostics) for each in hosts}
    if on_gpus and len(hosts) == 1 and devices.is_master_without_gpus(hosts[0], options):
        what = "has no GPU, nor has any other host that answered"
        fix = "name hosts that have GPUs, or use --arch cpu and no GPU option"
        diagnostics.error("GPUs", hosts[0].label, what, fix)
    elif on_gpus and not diagnostics.problems("error") and not _has_gpu_workers(hosts, placements):
        diagnostics.warn("GPUs", None, "no host gets a GPU worker, so the GPU options do nothing")
    for probed in hosts:
        placement = placements[probed.label]
        facts = probed.facts
        diagnostics.ok("python", probed.label, f"{facts['python']} ({facts['python_version']})")
        diagnostics.ok("GPUs", probed.label, _summary(placement))
        checks.check_directories(probed, options, diagnostics)
        checks.check_logout(probed, outlives_login, diagnostics)
        network.check_ports(probed, placement.count, options, diagnostics)
    prefers_infiniband = not options.interface and all(map(_prefers_infiniband, hosts))
    return Layout(options, placements, prefers_infiniband=prefers_infiniband)


def _prefers_infiniband(probed: ProbedHost) -> bool:
    names = [each["interface"] for each in probed.facts["addresses"]]
    return not probed.host.interface and any(name.startswith("ib") for name in names)


def _nccl_interface(probed: ProbedHost, interface: str, layout: Layout) -> str | None:
    """The interface that is known to work, unless NCCL's own choice or its settings know better."""
    if not interface or layout.prefers_infiniband:
        return None
    if "NCCL_SOCKET_IFNAME" in probed.facts["environment"]:
        return None
    others = {each["interface"] for each in probed.facts["addresses"]} - {interface}
    is_prefix = any(other.startswith(interface) for other in others)
    return f"={interface}" if is_prefix else interface  # NCCL takes `eth1` to mean `eth10` too.


def plan_host(
    probed: ProbedHost,
    layout: Layout,
    address: Address,
    run: RunId,
    coordinator_ip: str,
    numbers: dict[str, int],
) -> HostPlan:
    """One host's plan, with no workload in it yet.

    `numbers` has the workers' numbers by name, and grows. A number never moves to another worker.
    """
    options = layout.options
    label = probed.label
    placement = layout.placements[probed.label]
    gpus: list[Gpu | None] = [*placement.gpus] or [None] * placement.cpu_workers
    workers = []
    for position, gpu in enumerate(gpus):
        name = f"{label}-gpu{gpu['index']}" if gpu else f"{label}-cpu{position}"
        device, uuid = (gpu["index"], gpu["uuid"]) if gpu else (None, None)
        workers.append(Worker(numbers.setdefault(name, len(numbers)), name, label, device, uuid))
    port = network.master_ports(options)["--agent-port"]
    directories = probed.facts["directories"]
    assignment = Assignment(
        host=label,
        is_coordinator=probed.host.master,
        coordinator_address=coordinator_ip,
        coordinator_port=port.number,
        coordinator_port_is_flexible=not port.is_stated,
        workdir=directories["home" if directories["work"]["error"] else "work"]["path"],
        log_directory=os.path.join(directories["log"]["path"], run.name, label, run.id),
        local_directory=directories["local"]["path"],
        start_timeout=options.start_timeout,
        silence_timeout=options.silence_timeout,
        idle_timeout=options.idle_timeout,
        workloads={},
    )
    if probed.code:
        assignment["code"] = probed.code
        assignment["workdir"] = probed.code["workdir"]
    visible = devices.rotation(placement.shared_gpus, 0, probed.facts["driver"]["gpus"])
    return HostPlan(
        probed,
        placement,
        address,
        visible,
        tuple(workers),
        assignment,
        nccl_interface=_nccl_interface(probed, address["interface"], layout),
    )


def _has_gpu_workers(hosts: Sequence[ProbedHost], placements: Mapping[str, Placement]) -> bool:
    is_joining = not any(probed.host.master for probed in hosts)  # The cluster has its own.
    return is_joining or any(placement.gpus for placement in placements.values())


def _summary(placement: Placement) -> str:
    if not placement.count:
        return "no workers"
    kinds = ", ".join(dict.fromkeys(gpu["name"] or "GPU" for gpu in placement.gpus)) or "CPU"
    return f"{plural(placement.count, 'worker')} on {kinds}"

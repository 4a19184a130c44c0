"""The exact description of every scheduler and worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpulaunch.cluster.facts import Gpu
from gpulaunch.cluster.messages import Warmup, process_spec
from gpulaunch.cluster.plan import network
from gpulaunch.cluster.plan.devices import allowed_gpus, rotation
from gpulaunch.cluster.plan.model import HostPlan, Worker
from gpulaunch.cluster.process_settings import sanitizer_command
from gpulaunch.files.uploads import preload_names

from . import memory, ucx
from .messages import DaskAssignment, DaskProcessSpec
from .options import DaskOptions

_LOG_LEVELS = {"quiet": "WARNING", "debug": "DEBUG"}


def device_environment(
    gpus: Sequence[Gpu], position: int, installed: Sequence[Gpu]
) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": rotation(gpus, position, installed),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def affinity(gpu: Gpu, allowed: Sequence[int]) -> list[int]:
    """The GPU's own CPUs, as far as a cgroup allows them; empty leaves the process as it is."""
    return sorted(set(gpu["cpus"]) & set(allowed))


@dataclass(frozen=True)
class SpecBuilder:
    """Makes the specs of one host's scheduler and workers."""

    plan: HostPlan
    options: DaskOptions
    warmup: Warmup

    def build(self) -> DaskAssignment:
        placement = self.plan.placement
        facts = self.plan.probed.facts
        gpus: list[Gpu | None] = [*placement.gpus] or [None] * placement.cpu_workers
        net_devices = ucx.net_devices(self.options, facts["infiniband"], gpus)
        return DaskAssignment(
            scheduler=self._scheduler() if self.plan.probed.host.master else None,
            workers=[
                self._worker(worker, position, gpus[position], net_devices[position])
                for position, worker in enumerate(self.plan.workers)
            ],
        )

    def _scheduler(self) -> DaskProcessSpec:
        options = self.options
        chosen = network.master_ports(options)
        port = chosen["--scheduler-port"]
        web = chosen["--dashboard-address"]
        spec = self._common(self.plan.placement.shared_gpus, 0)
        spec["env"] |= options.scheduler_env
        # The fork server has the workers' environment, some of which is read at import.
        if options.scheduler_env != self.warmup["worker_env"]:
            spec["start_method"] = "spawn"
        spec["keywords"] |= {
            "port": port.number,
            "dashboard_address": ((options.dashboard_address or ["127.0.0.1"])[0], web.number),
            "idle_timeout": options.idle_timeout,
        }
        if not options.dashboard:
            spec["keywords"]["dashboard"] = False
        spec["keywords"] |= options.scheduler_options
        ports = {"port": port, "dashboard_address": web}
        spec["flexible_ports"] = [key for key, each in ports.items() if not each.is_stated]
        spec["rmm"] = memory.scheduler_rmm(self.plan.placement, self.plan.probed, options)
        return spec

    def _worker(
        self, worker: Worker, position: int, gpu: Gpu | None, net_devices: str | None
    ) -> DaskProcessSpec:
        options = self.options
        facts = self.plan.probed.facts
        count = self.plan.placement.count
        spec = self._common(self.plan.placement.gpus, position)
        spec["name"] = worker.name
        spec["log"] = worker.log
        spec["entry_point"] = "dask.host.worker:run_worker"
        spec["role"] = "worker"
        spec["worker_class"] = options.worker_class
        spec["preload"] = preload_names(options.preload)
        spec["nanny"] = options.nanny
        spec["env"] |= self.warmup["worker_env"]
        if net_devices:
            spec["net_devices"] = spec["env"]["UCX_NET_DEVICES"] = net_devices
        shares = len(allowed_gpus(self.plan.probed)) if gpu else count
        web = options.worker_dashboard_address
        keywords: dict[str, Any] = {
            "nthreads": options.nthreads or (1 if gpu else max(1, facts["cores"] // count)),
            "memory_limit": memory.host_limit(facts["memory"], shares, options.memory_limit),
            "resources": options.resources,
            "dashboard": bool(web),
            "dashboard_address": f"{web[0]}:{web[1] and web[1] + position}"
            if web
            else "127.0.0.1:0",
        }
        if options.death_timeout is not None:
            keywords["death_timeout"] = options.death_timeout
        if ports := network.free_worker_ports(self.plan.probed, options):
            keywords["port"] = ports[position % len(ports)]
        spec["keywords"] |= keywords | options.worker_options
        if gpu:
            spec["uuid"] = gpu["uuid"]
            spec["default_resources"] = {"GPU": 1}
            spec["cpus"] = affinity(gpu, facts["cpus"])
            spec["cuda_context"] = options.cuda_context is not False
            spec["rmm"] = memory.worker_rmm(gpu, self.plan.probed, options)
            spec["device_memory_limit"] = memory.device_bytes(options.device_memory_limit, gpu)
            if options.wants_memcheck and facts["sanitizer"]:
                spec["start_method"] = "spawn"
                spec["memcheck"] = True
                spec["command_prefix"] = sanitizer_command(facts["sanitizer"])
                spec["env"]["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return spec

    def _common(self, gpus: Sequence[Gpu], position: int) -> DaskProcessSpec:
        options = self.options
        facts = self.plan.probed.facts
        ip = self.plan.address["ip"]
        env = device_environment(gpus, position, facts["driver"]["gpus"])
        if self.plan.nccl_interface:
            env["NCCL_SOCKET_IFNAME"] = self.plan.nccl_interface
        config: dict[str, Any] = {**ucx.settings(options, bool(gpus))}
        if options.protocol == "ucx":
            if "UCX_TCP_CM_REUSEADDR" not in facts["environment"]:
                env["UCX_TCP_CM_REUSEADDR"] = "y"  # Or a port is blocked for a minute after use.
            # With either of these, UCX's start would replace our pool with its own.
            config["distributed.rmm.pool-size"] = config["distributed-ucxx.rmm.pool-size"] = None
            if any(gpu["error"] for gpu in facts["driver"]["gpus"]):
                # Without these, ucxx and Dask ask NVML about every GPU and fail on a lost one.
                config["distributed.diagnostics.nvml"] = False
                if "UCX_CUDA_COPY_MAX_REG_RATIO" not in facts["environment"]:
                    env["UCX_CUDA_COPY_MAX_REG_RATIO"] = "0.1"  # UCX's own default.
        # Dask's monitor would query GPU 0 if it sees none, and fails on one that tells no memory.
        if not gpus or not gpus[position]["memory_total"]:
            config["distributed.diagnostics.nvml"] = False
        process = process_spec(
            "scheduler",
            role="service",
            entry_point="dask.host.scheduler:run_scheduler",
            start_method=options.start_method,
            restart=True,
            env=env,
        )
        return DaskProcessSpec(
            **process,
            scheduler_address=None,
            config=config,
            keywords={"protocol": options.protocol, "host": f"[{ip}]" if ":" in ip else ip},
            default_resources={},
            scratch_is_stated=options.local_directory is not None,
            nanny=False,
            worker_class=None,
            preload=[],
            cuda_context=False,
            rmm=None,
            device_memory_limit=None,
            net_devices=None,
            log_level=_LOG_LEVELS.get(options.mode),
            flexible_ports=[],
        )

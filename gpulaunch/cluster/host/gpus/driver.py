"""The host's GPUs, read from NVML in a child that can be killed, since a faulty driver hangs."""

from __future__ import annotations

import asyncio
import json
import math
import os
import signal
import socket
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from ....base import timeouts
from ...facts import Driver, Gpu, GpuProcess
from .. import processes, rundir, sweep
from ..probe import system
from . import reservations
from .health import EXCLUSIVE_PROCESS, judge_health, read_health, warn_of_downed_ports
from .occupancy import unseen_process

NO_DRIVER = Driver(state="absent", detail="", gpus=[])
_PR_SET_PDEATHSIG = 1
_MPS_SERVER = "nvidia-cuda-mps-server"[:15]  # As /proc has its name.

_stuck_children: list[processes.Process] = []


class DriverReader:
    """An agent's readings of the driver. All who ask during one reading share the next."""

    def __init__(self) -> None:
        self._latest = NO_DRIVER
        self._began = -math.inf
        self._lock = asyncio.Lock()

    async def read(self, max_age: float = 0) -> Driver:
        """A reading that began at most `max_age` seconds before this call."""
        earliest = time.monotonic() - max_age
        async with self._lock:
            if self._began < earliest:
                began = time.monotonic()
                self._latest = await read_driver(timeouts.GPU_READING)
                self._began = began
            return self._latest


def fault_of(uuid: str | None, driver: Driver) -> str | None:
    """Why this GPU must be repaired before it is used, if it must."""
    if driver["state"] == "absent":
        return None  # Nothing can be known.
    if driver["state"] != "ok":
        return f"the NVIDIA driver's state is {driver['state']!r}"
    for gpu in driver["gpus"]:
        if gpu["uuid"] == uuid:
            return gpu["problems"][0] if gpu["health"] == "failed" else None
    # A lost card tells neither its UUID nor its slices.
    lost = (gpu["problems"][0] for gpu in driver["gpus"] if gpu["error"] and gpu["problems"])
    return next(lost, "the driver no longer lists it")


async def read_driver(timeout: float) -> Driver:
    """What NVML says now. It is not asked again while an earlier child is stuck in the driver."""
    hung = Driver(state="hung", detail=f"{timeout:.0f} s", gpus=[])
    if any(processes.is_alive(each.pid, each.started) for each in _stuck_children):
        return hung
    import ctypes  # An agent that never reads its GPUs can do without the memory.

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return NO_DRIVER
    ours, theirs = socket.socketpair()
    with theirs:
        pid = _fork_reader(theirs)
    child = processes.inspect(pid)
    try:
        reader, writer = await asyncio.open_connection(sock=ours)
        with closing(writer):
            answer = await asyncio.wait_for(reader.read(), timeout)
    except asyncio.TimeoutError:
        _stuck_children[:] = [child] if child else []
        return hung
    finally:
        if child:
            sweep.send(child, signal.SIGKILL)
    with suppress(ChildProcessError):  # An agent collects all of its children itself.
        os.waitpid(pid, 0)
    try:
        driver: Driver = json.loads(answer)
    except ValueError:
        return Driver(state="broken", detail="it crashed when asked for the GPUs", gpus=[])
    return driver


def _fork_reader(parent: socket.socket) -> int:
    """Start a child that sends the inventory. A fresh interpreter would slow every start down."""
    import ctypes

    from . import nvml

    pid = os.fork()
    if pid:
        return pid
    try:
        # A child that is stuck in the driver must not hold on to a login or a reservation.
        os.closerange(0, parent.fileno())
        os.closerange(parent.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        parent.sendall(json.dumps(inventory(nvml)).encode())
    finally:
        os._exit(0)


def inventory(nvml: Any) -> Driver:
    """Ask NVML in this very process."""
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED:
            return Driver(state="not-loaded", detail=str(error), gpus=[])
        if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return Driver(state="mismatch", detail=str(error), gpus=[])
        return Driver(state="broken", detail=str(error), gpus=[])
    gpus = [gpu for index in range(count) for gpu in _read_card(nvml, index)]
    warn_of_downed_ports(gpus, system.downed_infiniband_ports())
    return Driver(state="ok", detail="", gpus=gpus, cuda_version=_cuda_version(nvml))


def _cuda_version(nvml: Any) -> int | None:
    with suppress(nvml.NVMLError, AttributeError):
        return int(nvml.nvmlSystemGetCudaDriverVersion())
    return None


def _query(nvml: Any, handle: Any, function: str, *arguments: Any) -> Any:
    """Call an `nvmlDeviceGet` function. None where this card, driver or pynvml lacks it."""
    with suppress(nvml.NVMLError, AttributeError):
        value = getattr(nvml, "nvmlDeviceGet" + function)(handle, *arguments)
        return value.decode() if isinstance(value, bytes) else value
    return None


def _read_card(nvml: Any, index: int) -> list[Gpu]:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        nvml.nvmlDeviceGetUUID(handle)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NO_PERMISSION:
            return []  # A cgroup keeps it for another job.
        is_lost = error.value == nvml.NVML_ERROR_GPU_IS_LOST
        problem = "it has fallen off the PCIe bus" if is_lost else f"it cannot be read ({error})"
        return [{**unknown_gpu(index, str(error)), "health": "failed", "problems": [problem]}]
    card = _read_device(nvml, handle, str(index))
    readings = read_health(partial(_query, nvml, handle))
    card["health"], card["problems"], card["remarks"] = judge_health(readings)
    if (_query(nvml, handle, "MigMode") or [0])[0] != 1:
        # An MPS server takes the one context, and lets any number of programs use it.
        has_mps = any(each["command"] == _MPS_SERVER for each in card["processes"])
        card["is_exclusive"] = readings.compute_mode == EXCLUSIVE_PROCESS and not has_mps
        return [card]
    slices = []
    for number in range(_query(nvml, handle, "MaxMigDeviceCount") or 0):
        part = _query(nvml, handle, "MigDeviceHandleByIndex", number)
        if part:
            piece = _read_device(nvml, part, f"{index}.{number}")
            piece |= {
                "card_uuid": card["uuid"],
                "pci_path": card["pci_path"],
                "cpus": card["cpus"],
                "temperature": card["temperature"],
                "health": card["health"],
                "problems": card["problems"].copy(),
                "remarks": card["remarks"],
            }
            slices.append(piece)
    return slices or [unknown_gpu(index, "MIG is on, but it has no slices")]


def _read_device(nvml: Any, handle: Any, index: str) -> Gpu:
    memory = _query(nvml, handle, "MemoryInfo")
    rates = _query(nvml, handle, "UtilizationRates")
    pci = _query(nvml, handle, "PciInfo")
    words = _query(nvml, handle, "CpuAffinity", 64) or []
    running = _query(nvml, handle, "ComputeRunningProcesses") or []
    uuid = _query(nvml, handle, "UUID")
    milliwatts = _query(nvml, handle, "PowerUsage")
    return Gpu(
        index=index,
        uuid=uuid,
        card_uuid=uuid,
        error=None,
        name=_query(nvml, handle, "Name"),
        pci_path=_pci_path(pci.busId) if pci else None,
        memory_total=memory.total if memory else None,
        memory_free=memory.free if memory else None,
        memory_used=memory.used if memory else None,
        utilization=rates.gpu if rates else None,
        temperature=_query(nvml, handle, "Temperature", 0),
        watts=None if milliwatts is None else milliwatts // 1000,
        cpus=[
            64 * i + b for i, word in enumerate(words) if word for b in range(64) if word >> b & 1
        ],
        processes=[_describe_process(each.pid, each.usedGpuMemory) for each in running],
        reserved_by=_describe_holder(uuid),
        is_exclusive=False,
        health="unknown",
        problems=[],
        remarks=[],
    )


def _describe_holder(uuid: str) -> GpuProcess | None:
    holder = reservations.holder_of(uuid)
    if not holder:
        return None
    process = _describe_process(holder.pid, None) if holder.pid else unseen_process()
    if holder.uid is not None:  # /proc may hide whose it is.
        process["user"] = processes.user_name(holder.uid)
        process["mine"] = holder.uid == os.getuid()
    return process


def _describe_process(pid: int, memory: int | None) -> GpuProcess:
    lineage = list(processes.lineage(pid))
    clusters = (_cluster_in(processes.command_line(each.pid)) for each in lineage)
    line = processes.command_line(pid)
    return GpuProcess(
        **processes.describe(pid, memory),
        command_line=[] if _cluster_in(line) else line,  # A fork has its fork server's.
        age=processes.age(lineage[0]) if lineage else None,
        tag=sweep.tag_of(pid) if lineage else None,
        launched_by=next(filter(None, clusters), None),
    )


def _cluster_in(arguments: list[str]) -> str | None:
    """Those of gpulaunch's own processes end in `DIRECTORY ROLE CLUSTER FD`, for all to see."""
    words = " ".join(arguments).split()  # An agent shows all of them as one.
    if len(words) > 4 and os.path.basename(words[-4]).startswith(rundir.PREFIX):
        return words[-2] if words[-1].isdigit() else None
    return None


def _pci_path(bus_id: str | bytes) -> str:
    # NVML writes the domain with eight digits, sysfs with at least four.
    domain, _, rest = os.fsdecode(bus_id).lower().partition(":")
    return os.path.realpath(f"/sys/bus/pci/devices/{domain.lstrip('0'):0>4}:{rest}")


def unknown_gpu(index: int, error: str | None = None) -> Gpu:
    unknown: Any = dict.fromkeys(Gpu.__annotations__)
    unknown |= {"cpus": [], "processes": [], "health": "unknown", "problems": [], "remarks": []}
    gpu: Gpu = unknown | {"index": str(index), "error": error}
    return gpu

"""What the kernel and the file system say about this host."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...facts import InfinibandPort
from ..processes import read_text

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, whose limits also bind it; v1 and v2."""
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield Path("/sys/fs/cgroup", controller if controllers else "", group)


def memory() -> int:
    """The bytes of memory that this process may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = read_text(f"{group}/{name}")
            if limit.isdigit():
                limits.append(int(limit))
    return min(limits)


def cores() -> int:
    """How many cores this process may use."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu"):
        quota, period = read_text(f"{group}/cpu.max").split() or (
            read_text(f"{group}/cpu.cfs_quota_us"),
            read_text(f"{group}/cpu.cfs_period_us"),
        )
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def nvidia_cards() -> int:
    """How many NVIDIA cards on the PCI bus are this system's to use, with a driver or without."""
    # A container sees the outer machine's bus, but has device files only if it was given GPUs.
    not_ours = ["vfio-pci"] if os.path.exists("/dev/nvidiactl") else ["vfio-pci", "nvidia"]
    return sum(
        read_text(f"{device}/vendor") == _NVIDIA
        and read_text(f"{device}/class").startswith(_DISPLAY_CLASS)
        and Path(device, "driver").resolve().name not in not_ours
        for device in glob.glob("/sys/bus/pci/devices/*")
    )


def infiniband_ports() -> list[InfinibandPort]:
    """The active RDMA ports, whether InfiniBand or RoCE."""
    return [
        InfinibandPort(
            name=f"{port.parents[1].name}:{port.name}",
            pci_path=os.path.realpath(port.parents[1] / "device"),
            is_roce=read_text(f"{port}/link_layer") == "Ethernet",
        )
        for port in map(Path, sorted(glob.glob("/sys/class/infiniband/*/ports/*")))
        if read_text(f"{port}/state").endswith(": ACTIVE")
    ]


def downed_infiniband_ports() -> dict[str, str]:
    """The PCI paths of those that went down, by name. One without a cable has never been up."""
    return {
        f"{port.parents[1].name}:{port.name}": os.path.realpath(port.parents[1] / "device")
        for port in map(Path, sorted(glob.glob("/sys/class/infiniband/*/ports/*")))
        if not read_text(f"{port}/state").endswith(": ACTIVE")
        and read_text(f"{port}/link_layer") == "InfiniBand"
        and read_text(f"{port}/counters/link_downed") not in ("", "0")
    }


def nccl_settings() -> dict[str, str]:
    """What NCCL's own files set. It lets a variable beat them, so we must set no default."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    lines = f"{read_text(own)}\n{read_text('/etc/nccl.conf')}"
    return dict(reversed(re.findall(r"(?m)^(NCCL_\w+)=(.*)$", lines)))

"""What a probe is asked about a host, and what it finds."""

from __future__ import annotations

from typing import Literal, TypedDict

DirectoryUse = Literal["home", "work", "local", "log", "run"]
LogoutEffect = Literal["KillUserProcesses", "RemoveIPC"]
"""The setting by which logind harms what a user leaves running at logout."""
Health = Literal["ok", "warning", "failed", "unknown"]


class ProcessInfo(TypedDict):
    """A process that holds a GPU or a port. What cannot be seen is None."""

    pid: int | None
    user: str | None
    command: str | None
    mine: bool
    cluster: str | None
    memory: int | None


class GpuProcess(ProcessInfo):
    """A process that computes on a GPU."""

    command_line: list[str]
    age: float | None
    tag: int | None
    launched_by: str | None
    """The cluster that it descends from. Unlike `cluster`, that may be another user's."""


class Gpu(TypedDict):
    """A GPU, or a MIG slice with an index such as `0.1`. All but its identity is optional."""

    index: str
    uuid: str | None
    card_uuid: str | None
    error: str | None
    name: str | None
    pci_path: str | None
    memory_total: int | None
    memory_free: int | None
    memory_used: int | None
    utilization: int | None
    temperature: int | None
    watts: int | None
    cpus: list[int]
    processes: list[GpuProcess]
    reserved_by: GpuProcess | None
    """The agent that has reserved it."""
    is_exclusive: bool
    """Whether its compute mode lets only one process use it at a time."""
    health: Health
    problems: list[str]
    """Why its health is `warning` or `failed`, the worst first."""
    remarks: list[str]
    """What is worth knowing, but is no reason to avoid it."""


class _DriverVersion(TypedDict, total=False):
    cuda_version: int | None
    """The newest CUDA that it can run, such as 12040 for 12.4."""


class Driver(_DriverVersion):
    """What NVML, the NVIDIA driver's management library, answered."""

    state: Literal["ok", "absent", "not-loaded", "mismatch", "hung", "broken"]
    detail: str
    gpus: list[Gpu]


class GpuError(TypedDict):
    """An Xid event that came with the end of a process."""

    what: str
    age: float
    """How many seconds earlier it came."""


class GpuUse(TypedDict):
    """What a supervised process does on the host's GPUs."""

    uuids: list[str]
    """The GPUs that are set aside for it. Empty if it may use any."""
    name: str
    is_reserved: bool
    """Whether it has them to itself, as a worker has not."""
    numbers: dict[str, int]
    """What its workload counts it as, such as `{"rank": 3}`."""


class GpuClaim(GpuUse):
    """A running process's use of the GPUs, as its agent knows it."""

    cluster: str
    pid: int
    tag: int
    command: list[str]


class Address(TypedDict):
    interface: str
    ip: str


class InfinibandPort(TypedDict):
    """An active RDMA port."""

    name: str
    pci_path: str
    is_roce: bool
    """Whether its link is Ethernet."""


class DirectoryFacts(TypedDict):
    path: str
    error: str | None
    """Why it cannot be used."""
    passed_over: str | None
    """Why a default that would have come first cannot be used."""


class _SyncedPython(TypedDict, total=False):
    env: dict[str, str]
    """The variables that activate it. Of a search path, only the front."""
    defaults: dict[str, str]
    """Variables that it needs, unless the host or the user has set them."""
    in_use: list[str]
    """The directories of the cache that must stay for as long as it may run."""


class WorkloadPython(_SyncedPython):
    """The Python that runs the user's code on a host. The agent's own may be another."""

    executable: str


class ProbeRequest(TypedDict):
    python: WorkloadPython
    packages: list[str]
    """The import names of those whose versions the workloads want to know."""
    directories: dict[DirectoryUse, str | None]
    """None asks for the default."""
    upload_size: int
    ports: list[int]
    gpu_timeout: float | None
    """None leaves the driver alone."""


class SoftwareFacts(TypedDict):
    """What the workload's Python has."""

    python: str
    python_version: str
    packages: dict[str, str]
    """The versions of those that were asked about, by import name."""
    installed: dict[str, dict[str, str]]
    """The versions of all distributions, by the directory that they are in."""
    ucx_modules: list[str]
    sanitizer: str | None


class HostFacts(SoftwareFacts):
    machine: str
    environment: dict[str, str]
    cpus: list[int]
    cores: int
    memory: int
    driver: Driver
    nvidia_cards: int
    has_gpu_gres: bool
    """Whether Slurm manages the GPUs here. Only asked in a step that was granted none."""
    infiniband: list[InfinibandPort]
    addresses: list[Address]
    taken_ports: dict[str, ProcessInfo]
    directories: dict[DirectoryUse, DirectoryFacts]
    logout_effect: LogoutEffect | None


class ProbeTarget(TypedDict):
    ip: str
    port: int
    machine: str | None
    """What the listener there should answer. None if connecting is enough."""


class ProbeAttempt(TypedDict):
    local: str | None
    """This host's address on the way there."""
    error: str | None
    """None if the right host answered."""

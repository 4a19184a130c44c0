"""What the calls carry, apart from the probe's `facts` and the workloads' own messages."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, cast

from .facts import HostFacts, ProcessInfo

PROTOCOL = 2
"""The version of the calls that an agent answers. A release that changes any of them raises it."""

ClusterState = Literal[
    "starting", "running", "degraded", "stopping", "stopped", "failed", "unknown"
]
ProcessState = Literal[
    "starting", "running", "restarting", "succeeded", "failed", "stopped", "unknown"
]
ON_REQUEST = "was asked to restart"
"""The one `last_end` that is no trouble."""


# Starting


class Hello(TypedDict):
    machine: str
    time: float
    python: str
    """The gateway's own, which also runs the agent."""
    hostname: str


class _PreImport(TypedDict, total=False):
    pre_import: list[str]
    """The user's modules for the fork server. Unlike `imports`, they must import."""


class Warmup(_PreImport):
    """What is known before any host is probed, and all that the fork server needs."""

    defaults: dict[str, str]
    """Variables of the workload's processes that give way to the host's own."""
    env: dict[str, str]
    """Variables of all processes, the user's commands included."""
    worker_env: dict[str, str]
    """Variables of the fork server, and so of all that is forked."""
    preloader: str
    """The entry point that the fork server calls first, if any."""
    imports: list[str] | None
    """Further modules for the fork server to import. None if nothing will be forked."""


Role = Literal["service", "worker", "transient"]


class ProcessSpec(TypedDict):
    """All that an agent knows of a process. A workload may add keys for its own entry points."""

    name: str
    log: str
    role: Role
    """A start waits for services and workers, and a stop closes the workers first and the services
    last. Transient processes come and go in between, and whoever starts one also ends it."""
    command: list[str]
    """A program and its arguments, unless there is an entry point."""
    entry_point: str | None
    """`module:function`, from the top package, of an `async def function(spec, context, agent)`."""
    start_method: Literal["spawn", "fork", "agent"]
    """`fork` has the fork server run the entry point, or the command's Python script. `agent` runs
    an entry point in the agent's own Python, with only the standard library."""
    command_prefix: list[str]
    """A program that runs what is spawned, such as compute-sanitizer."""
    ready: Literal["started", "reported"]
    """When it counts as running: at once, or when it has called `report_ready`."""
    restart: bool
    """Whether it is started again whenever it ends, once it has ever been ready."""
    grace: float
    """Seconds between SIGTERM and SIGKILL for the descendants that outlive it."""
    keeps_descendants: bool
    """Whether those may go on running instead."""
    memcheck: bool
    """Whether to count a sanitizer's findings in the output."""
    env: dict[str, str]
    """A command's whole environment, or what an entry point gets on top of its Python's."""
    workdir: str | None
    """In place of the cluster's."""
    cpus: list[int]
    uuid: str | None
    """Its GPU."""


def process_spec(name: str, **fields: Any) -> ProcessSpec:
    """A spec with the usual values for the fields that are not given."""
    usual = ProcessSpec(
        name=name,
        log=name,
        role="transient",
        command=[],
        entry_point=None,
        start_method="spawn",
        command_prefix=[],
        ready="reported" if fields.get("entry_point") else "started",
        restart=False,
        grace=0,
        keeps_descendants=False,
        memcheck=False,
        env={},
        workdir=None,
        cpus=[],
        uuid=None,
    )
    return cast(ProcessSpec, usual | fields)


class CodeAssignment(TypedDict):
    """Where a host keeps the synced code, and which version it begins with."""

    project: str
    workdir: str
    jobs_directory: str
    snapshot: str
    is_used_by_workers: bool
    """Whether workers serve other processes, whose paths must then exist on every host."""


class _SyncedCode(TypedDict, total=False):
    code: CodeAssignment


class Assignment(_SyncedCode):
    """One host's part of a cluster."""

    host: str
    is_coordinator: bool
    coordinator_address: str
    coordinator_port: int
    coordinator_port_is_flexible: bool
    workdir: str
    log_directory: str
    local_directory: str
    start_timeout: float
    silence_timeout: float
    idle_timeout: float | None
    workloads: dict[str, Any]
    """Each workload's own part, by the name of its feature."""


class ChildContext(TypedDict):
    """What only its agent can tell a child, at the time it starts."""

    directory: str
    scratch: str
    workdir: str
    python_path: list[str]
    """The folders that come before all others: the uploads."""
    code: str | None
    """Its copy of the synced directory, if there is one."""
    silence_timeout: float
    tag: int


class ChildSetup(TypedDict):
    spec: ProcessSpec
    context: ChildContext


class ClusterConfig(TypedDict):
    """What `add` and `resume` need to plan for hosts. It holds secrets."""

    options: dict[str, Any]
    workloads: dict[str, Any]
    """What each has read of the machine that started the cluster."""
    versions: dict[str, str]
    python: str
    workdir: str | None
    coordinator: tuple[str, str, int]
    """The coordinator's address, interface and port."""


class StoredConfig(TypedDict):
    config: ClusterConfig
    files: dict[str, bytes]
    """The uploads and preloads."""


class SavedCluster(TypedDict):
    """What the master's disk has of a cluster, whether or not that runs."""

    record: dict[str, Any]
    stored: StoredConfig


# Status


class ProcessStatus(TypedDict):
    name: str
    state: ProcessState
    pid: int | None
    exit_code: int | None
    restarts: int
    failed_starts: int
    """How often in a row it has ended before it was ready."""
    reason: str | None
    last_end: str | None
    """Why it was last restarted."""
    last_lines: list[str]
    memory: int | None
    memory_limit: int | None
    findings: int | None
    uuid: str | None


class AgentStatus(TypedDict):
    state: ClusterState
    reason: str | None
    pid: int
    directory: str
    linked: bool
    """Whether the coordinator is within reach."""
    members: dict[str, str]
    """Names of the cluster's hosts that this agent is in touch with, by machine."""
    lost_lines: int
    revision: int
    """That of the shared record, which only the coordinator has. Elsewhere 0."""
    record: dict[str, Any] | None
    """The shared record itself, only in the coordinator's final status."""
    services: list[ProcessStatus]
    workers: list[ProcessStatus]
    parts: dict[str, Any]
    """What the features report, under keys of their own."""


def parse_final_status(stored: dict[str, Any]) -> AgentStatus:
    """A status from a log directory. Agents of protocol 1 wrote the features' parts at its top."""
    own = AgentStatus.__annotations__
    parts = {key: value for key, value in stored.items() if key not in own}
    absent: dict[str, Any] = {"revision": 0, "record": None, "services": [], "parts": parts}
    return cast(AgentStatus, absent | stored)


class AgentReport(TypedDict):
    """What a gateway finds of an agent."""

    agent: Literal["up", "frozen", "gone", "other-release"]
    status: AgentStatus | None
    """Of an agent that is gone, its final status."""
    exit_reason: str | None
    """What its children saw of an agent that left no final status."""
    changed_packages: list[str]


class ExistingRun(TypedDict):
    """Another start of the same name, as found on a host."""

    run: str
    has_agent: bool
    status: AgentStatus | None
    """None if no agent answers."""


class ProbeReport(HostFacts):
    existing_runs: list[ExistingRun]


# The shared record, which hosts keep for the controllers without looking into it


class FoundCluster(TypedDict):
    """A cluster whose agent runs on a host."""

    name: str
    run: str
    is_other_release: bool
    status: AgentStatus | None
    """None if the agent does not answer."""
    record: dict[str, Any] | None
    """All of it on the master, and elsewhere enough to find the master.

    None while the cluster starts.
    """


class RecordUpdate(TypedDict):
    record: dict[str, Any] | None
    """None unless it is newer than the caller's."""
    stop_reason: str | None
    """Why the cluster was stopped, if it was."""


# Stopping


class StopRequest(TypedDict):
    reason: str
    grace: float
    """How long the workers' running tasks may go on."""
    overrides_grace: bool
    """Whether `grace` also takes the place of each process's own."""
    whole: bool
    """Whether the agent tells the other hosts to stop too."""


def stop_request(reason: str, whole: bool) -> StopRequest:
    """A stop that waits for no task, and leaves each process its grace."""
    return StopRequest(reason=reason, grace=0, overrides_grace=False, whole=whole)


class StopReport(TypedDict):
    """What stopping found on one host."""

    runs: int
    status: AgentStatus | None
    survivors: list[ProcessInfo]
    has_other_run: bool
    """Whether another start of the same name runs there, and was left alone."""

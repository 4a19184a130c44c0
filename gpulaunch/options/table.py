"""The cluster's own options. Flags, variables, TOML keys and Python keywords come from here.

A feature declares its options in a subclass, in its own module `options`. The object that a command
gets is of all those classes at once, and `of` gives it the type of one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeVar

from gpulaunch.errors import Problem
from gpulaunch.hostfile.formats import FORMATS

from . import values as read
from .declaration import EVERY_COMMAND, EVERYWHERE, STARTING, Section, declared_by, flag

T = TypeVar("T", bound="Options")

_READING_HOSTS = (*STARTING, "hosts", "stop", "gpus", "clean", "list")
_JOBS = ("submit", "exec")
_STOPPING = ("stop", "run", "Cluster")

_command = Section("Command")
_placement = Section("Placement")
_sync = Section("Sync")
_environment = Section("Environment")
_directories = Section("Directories")
_ssh = Section("SSH", commands=EVERYWHERE)
_network = Section("Network")
_diagnosis = Section("Diagnosis")


# fmt: off
class PortChoice(NamedTuple):
    flag: str
    stated: int | None
    default: int
    is_for_hosts: bool = True
    """Whether the other hosts must reach it."""


@dataclass(frozen=True)
class Options:
    """The options. None means that the user said nothing, and the default depends on the hosts."""

    INSTEAD: ClassVar[dict[str, str]] = {"replace": "give --replace as a flag, each time"}
    """Advice for names that people expect to be options."""

    name: str | None = _command.value(
        "NAME", read.name, "Which cluster. [default: default; `run` makes one up]",
        commands=EVERYWHERE)
    hostfile: str | None = _command.value(
        "FILE", read.text, "The hostfile, where it is not given as an argument.",
        commands=_READING_HOSTS)
    hosts: list[str] = _command.value(
        "LIST", read.each(read.text), "Hosts instead of a hostfile: 'gpu[1-4],big'.", list,
        repeatable=True, commands=_READING_HOSTS)
    detach: bool = _command.switch(
        "Return at once instead of opening the dashboard.", False, commands=("start",))
    dry_run: bool = _command.switch(
        "Probe the hosts and show the plan; start nothing.", False, commands=("start",))
    verbose: bool = _command.switch(
        "Show each login, call and wait on stderr.", False, commands=(EVERY_COMMAND,))
    grace: float | None = _command.value(
        "TIME", read.duration,
        "How long work gets to finish once it is told to end. "
        "[default: a job's own, or 30s; 10s for tasks]",
        commands=(*_STOPPING, *_JOBS, "cancel"))
    drain: bool = _command.switch("First wait for all submitted work.", False, commands=_STOPPING)
    max_time: float | None = _command.duration(
        "End CMD after this long, and exit with 124.", commands=(*_JOBS, "run", "Cluster"))
    lease: float = _command.duration(
        "The hosts stop by themselves this long after they last heard from this command.", "5m",
        commands=("run", "Cluster"))

    hostfile_format: str | None = _placement.choice(
        "|".join(FORMATS), "The hostfile's format, where it is in doubt.",
        commands=(*_READING_HOSTS, "add", "attach"))
    scheduler_host: str | None = _placement.value(
        "HOST", read.text, "Runs the scheduler. [default: the master, else the first host]",
        aliases=("scheduler",))
    arch: str = _placement.choice(
        "auto|gpu|cpu", "The kind of workers. `auto` is CPU only if no host has a GPU.", "auto")
    workers_per_host: int | None = _placement.value(
        "N", read.count_or_auto, "[default: one per GPU; else Dask's split of the cores]",
        aliases=("nworkers",))
    devices: str | list[str] | None = _placement.value(
        "LIST|free|all", read.devices,
        "GPUs by index or UUID. `free` skips those that others compute on; `all` shares them.")
    min_workers: int | float | None = _placement.value(
        "N|N%", read.quota, "Go on without bad hosts if this many workers remain. [default: all]")
    start_timeout: float = _placement.duration(
        "How long workers may take to be ready.", "120s", commands=(*STARTING, "add", "restart"))
    idle_timeout: float | None = _placement.duration(
        "Stop the cluster once it has not been in use for this long.")
    silence_timeout: float = _placement.duration(
        "How long the scheduler or an agent may be frozen or out of reach.", "5m")

    cache_directory: str | None = _sync.value(
        "DIR", read.host_path, "Where hosts keep environments. [default: ~/.cache]",
        commands=(*STARTING, "stop", "gpus", "clean", "list", "attach"))

    python: str | None = _environment.value(
        "PATH", read.program, "On the hosts. [default: this one's path if it exists, else python3]",
        aliases=("remote_python",), commands=EVERYWHERE)
    conda_env: str | None = _environment.value(
        "NAME|PREFIX", read.program, "Activate this conda environment on the hosts.")
    setup: str | None = _environment.value(
        "CMD", read.text, "Shell code to run first on each host: 'module load cuda'.")
    env: dict[str, str] = _environment.variables(
        "A variable for the processes on the hosts; KEY alone takes its value from here.",
        commands=(*STARTING, *_JOBS))
    env_file: list[str] = _environment.value(
        "FILE", read.each(read.text), "The same, from a file of KEY=VALUE lines such as .env.",
        list, repeatable=True, commands=(*STARTING, *_JOBS))
    pre_import: list[str] = _environment.value(
        "MODULES", read.modules,
        "Import these once per host, and fork workers and `python` jobs from that: torch,cudf.",
        list, repeatable=True)

    workdir: str | None = _directories.value(
        "DIR", read.host_path,
        "On the hosts; a synced directory goes below it. "
        "[default: this directory where the host has it, else home]",
        commands=(*STARTING, "clean"))
    local_directory: str | None = _directories.value(
        "DIR", read.host_path, "For spilled data. [default: the host's temporary directory]")
    log_directory: str | None = _directories.value(
        "DIR", read.host_path, "On the hosts. [default: ~/.local/state/gpulaunch/logs]",
        commands=(*STARTING, "resume"))

    transport: str | None = _ssh.choice(
        "asyncssh|openssh|srun", "[default: asyncssh; srun inside a Slurm job]")
    ssh_username: str | None = _ssh.value("USER", read.text, "[default: as the SSH config says]")
    ssh_port: int | None = _ssh.value("PORT", read.port, "[default: as the SSH config says]")
    ssh_private_key: str | None = _ssh.value("FILE", read.local_path, "A key to log in with.")
    ssh_config: str | None = _ssh.value("FILE", read.local_path, "[default: ~/.ssh/config]")
    host_keys: str | None = _ssh.choice(
        "strict|accept-new|ignore", "For unknown host keys. [default: as the SSH config says]")
    ssh_timeout: float | None = _ssh.duration(
        "How long a login and its shell may take. [default: as the start allowed]")
    srun_args: str | None = _ssh.value("ARGS", read.text, "More arguments for srun.")

    interface: str | None = _network.value(
        "NAME|CIDR", read.interface, "[default: one on which all hosts reach the master]")
    agent_port: int | None = _network.value(
        "PORT", read.port, "Where the other hosts' agents reach the master's. "
        "[default: 8788, or a free one]")
    worker_port: list[int] | None = _network.value(
        "PORT[:PORT]", read.port_range, "A port or a range for the workers. [default: any]")

    mode: str = _diagnosis.choice(
        "quiet|normal|info|debug",
        "`info` adds NCCL's log; `debug` adds Dask's log and memcheck.", "normal")
    memcheck: bool | None = _diagnosis.switch(
        "Run GPU workers and jobs under compute-sanitizer. [default: in debug mode]")
    # fmt: on

    @property
    def cluster(self) -> str:
        return self.name or "default"

    @property
    def wants_memcheck(self) -> bool:
        return self.mode == "debug" if self.memcheck is None else self.memcheck

    @property
    def has_workers(self) -> bool:
        """Whether a workload runs a worker on each GPU, or in each share of a host's cores."""
        return False

    @property
    def cores_per_worker(self) -> int | None:
        return None

    def master_ports(self) -> list[PortChoice]:
        """The ports on which the master listens."""
        return [PortChoice("--agent-port", self.agent_port, 8788)]

    def further_ports(self) -> list[int]:
        """Other ports of any host, about which a workload's checks want to know."""
        return []

    def of(self, kind: type[T]) -> T:
        """The same object, as a feature's options."""
        assert isinstance(self, kind)
        return self

    def asked_for(self, requirement: str) -> list[str]:
        """The flags that are turned on and require this."""
        names = [name for name, each in declared_by(self).items() if each.requires == requirement]
        return [flag(name) for name in names if getattr(self, name)]

    def without_unused(self, flags: Collection[str], notice: Callable[[Problem], None]) -> Self:
        """Refuse or reset what will have no effect on a start. `flags` are on its command line."""
        return self

    def contradictions(self) -> Iterator[Problem]:
        """The options that cannot go together in a start."""
        if self.arch == "cpu":
            for name in self.asked_for("GPU"):
                yield Problem(name, "needs GPU workers, but --arch is cpu", "leave one of them out")
        if self.srun_args and self.transport != "srun":
            yield Problem("--srun-args", "is for srun", "add --transport srun")

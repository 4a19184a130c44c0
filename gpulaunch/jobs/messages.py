"""Jobs, as the controller, the coordinator and the hosts' agents tell each other of them."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from ..cluster.facts import GpuError
from .spec import SpecJson

SAVE_STACKS_TIMEOUT = 1.5
"""The most by which saving a job's stacks delays its end."""
JOB_CAUSE_TIMEOUT = 10.0
"""How long the cause is waited for while all ranks that have failed say that they lost a peer."""
JobState = Literal["queued", "running", "unknown", "succeeded", "failed", "cancelled", "lost"]
UNFINISHED: tuple[JobState, ...] = ("queued", "running", "unknown")
"""A job is `unknown` while the master is out of touch with a host on which it may be running."""
MOST_UNFINISHED = 10_000
TIMED_OUT = 124
"""The exit code at a time limit, as `timeout` has it."""
CANNOT_RUN = 127
"""That of a command which could not be started, as a shell has it."""
AttemptPhase = Literal["prepare", "run", "stop"]


class JobProcess(TypedDict):
    rank: int
    host: str
    pid: int | None
    devices: list[str]
    exit_code: int | None
    """As a shell gives it. None while it runs, and if it was lost."""
    directory: str


class _Alike(TypedDict, total=False):
    alike: list[int]
    """The ranks that had the same error by themselves."""


class JobCause(_Alike):
    """Why an attempt did not succeed. It has no rank or host if it was no process's doing."""

    rank: int | None
    host: str | None
    what: str
    last_lines: list[str]
    followers: list[int]
    """The ranks that failed only because of it."""
    stopped: list[int]
    """The ranks that gpulaunch ended because of it."""


class JobAttempt(TypedDict):
    attempt: int
    state: JobState
    exit_code: int | None
    started: float | None
    ended: float | None
    cause: JobCause | None
    processes: list[JobProcess]
    killed: list[int]
    """The ranks of which a process outlived the grace."""
    directory_host: str | None
    """The host that has its one directory. None if each host has its own."""
    written_on: list[str]
    """The hosts in whose directory its ranks are known to have written."""
    notes: list[str]
    """What its hosts have to say about it, such as that some of its files are missing."""


class JobStatus(JobAttempt):
    """A job and its latest attempt. These are the keys of `jobs --json`."""

    id: int
    start: int
    """Which start of the cluster's name it is of, counted from 1."""
    run: str
    """That start's id."""
    retry_of: str | None
    """The job of an earlier start that it runs again, as in `7@3`."""
    name: str
    command: list[str]
    env: list[str]
    """The names of its own variables."""
    code: str | None
    """The digest of its synced code."""
    git_commit: str | None
    values: dict[str, str]
    """Its combination of the values of `--each`."""
    grace: float
    submitted: float
    is_attached: bool
    """Whether it has the standard streams of an `exec`."""
    waiting_for: str | None
    findings: int | None
    """Memcheck's."""
    earlier_attempts: list[JobAttempt]


class JobQuery(TypedDict):
    """Which jobs to list."""

    run: str | None
    """The start to which words without an `@` refer. None is every start."""
    words: list[str]
    """Numbers, ranges and names. None of them means all."""
    states: list[JobState] | None
    recent: int | None
    """With a number: all that run, that many of those that wait, and that many that have ended."""


class JobPage(TypedDict):
    """A part of the answer to a `JobQuery`."""

    jobs: list[JobStatus]
    counts: dict[JobState, int]
    """In the first page, those of all jobs of the starts in question."""
    no_such_job: tuple[str, str] | None
    """If a word names no job: what to say, and what to try."""


class JobSource(TypedDict):
    """A job with whose files another begins."""

    start: int
    job: int
    path: str
    """Within its directory. Empty for all that it wrote."""


class JobInput(JobSource):
    attempt: JobAttempt
    """Its last, which says where the files are."""


class JobsSummary(TypedDict):
    """The jobs' part of the coordinator's status."""

    start: int
    counts: dict[JobState, int]
    shown: list[JobStatus]
    """All that run, the next few in the queue, and the last few that ended."""
    faults: dict[str, str]
    """By host that cannot start jobs, why not."""
    interrupted: list[int]
    """Those that had not finished when the cluster began to stop."""


class JobGpu(TypedDict):
    index: str
    uuid: str | None
    cuda_name: str
    """What stands for it in CUDA_VISIBLE_DEVICES."""
    accepted_pids: list[int | None]
    """The processes that were on it at the start, and with which it is therefore shared."""


class _JobDirectories(TypedDict, total=False):
    jobs_directory: str
    """With synced code, each job runs in a directory of its own below this."""


class JobsAssignment(_JobDirectories):
    """What one host has to give to jobs."""

    host: str
    earlier_starts: int
    """How many starts of this name the controller knows of, perhaps under other masters."""
    position: int
    """Ranks are dealt to the hosts in this order."""
    ip: str
    workdir: str
    gpus: list[JobGpu]
    cpu_slots: int
    """How many ranks a host without GPUs takes."""
    shares_gpus: bool
    """Whether GPUs are used even while strangers compute on them."""
    defaults: dict[str, str]
    """Variables that give way to the user's own."""
    sanitizer: list[str]
    """The command prefix for memcheck, if that is on."""


class ProcessLaunch(TypedDict):
    rank: int
    slots: list[int]
    """Positions among the host's GPUs. Empty if it reserves none."""
    env: dict[str, str]
    defaults: dict[str, str]


class AttemptLaunch(TypedDict):
    """What the dispatcher wants of an attempt's hosts. It may be sent any number of times."""

    ticket: str
    job: int
    attempt: int
    spec: SpecJson
    places: list[tuple[str, tuple[int, ...]]]
    """Each rank's host and slots."""
    phase: AttemptPhase
    offer: dict[str, Any] | None
    """What the first host has to tell the others, once it has prepared."""
    grace: float
    waited: float
    """For how many seconds the job had been queued."""
    earlier: JobAttempt | None
    """The last attempt that ran, which may be of an earlier start."""
    inputs: list[JobInput]
    outlives_master: bool
    """Whether its host's agent stays for it without a master."""
    ends_in_silence: bool
    """Whether its host promises to end it once it has been without a master for too long."""


class ProcessExit(TypedDict):
    exit_code: int | None
    """None if it was lost."""
    what: str
    was_stopped: bool
    """Whether gpulaunch had signalled it."""
    was_killed: bool
    """Whether it, or a process that it had started, outlived the grace."""
    last_lines: list[str]
    traceback_age: float | None
    """Seconds since the traceback with which its output ends began."""
    findings: int | None
    gpu_error: GpuError | None


def unrun_exit(exit_code: int | None, what: str, was_stopped: bool = False) -> ProcessExit:
    """The exit of a process that was lost or never started, and so has no last words."""
    return ProcessExit(
        exit_code=exit_code,
        what=what,
        was_stopped=was_stopped,
        was_killed=False,
        last_lines=[],
        traceback_age=None,
        findings=None,
        gpu_error=None,
    )


class ProcessReport(TypedDict):
    rank: int
    pid: int | None
    exit: ProcessExit | None


class SlotObstacle(TypedDict):
    """Why a job cannot have a GPU now."""

    slot: int
    what: str
    needs_repair: bool


class Refusal(TypedDict):
    """Why a host has not prepared an attempt."""

    blames: Literal["gpus", "host", "job"]
    what: str
    obstacles: list[SlotObstacle]


class AttemptReport(TypedDict):
    """All that one host knows of an attempt. It too may be sent any number of times."""

    ticket: str
    job: int
    is_ready: bool
    refusal: Refusal | None
    offer: dict[str, Any]
    has_written: bool
    notes: list[str]
    was_orphaned: bool
    """Whether its host has ended it for want of a master."""
    processes: list[ProcessReport]


class CommandOutput(TypedDict):
    stream: Literal["stdout", "stderr"]
    data: bytes
    """Empty at the stream's end."""


class CommandExit(TypedDict):
    stream: None
    status: int
    leaves_daemons: bool
    """Whether processes that it has started live on, and so keep the job running."""


def job_log_name(job: int, rank: int, attempt: int) -> str:
    return f"job-{job}-rank-{rank}-attempt-{attempt}"


def directories_of(attempt: JobAttempt) -> dict[str, str]:
    """By host, the directories that hold an attempt's files. Any other host only saw one."""
    return {
        each["host"]: each["directory"]
        for each in attempt["processes"]
        if attempt["directory_host"] in (None, each["host"])
    }

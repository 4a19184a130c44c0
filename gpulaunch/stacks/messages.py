"""Where processes are, as an agent tells it."""

from __future__ import annotations

from typing import Literal, TypedDict

NCCL_STATUS_TIMEOUT = 9.0
"""NCCL's status service waits for silent ranks as long as it is told to, and 5 s more."""
GIL_HELD_TIMEOUT = 1.0
"""After waiting this long for the GIL, a process's responder is sent a signal."""
STACK_ANSWER_TIMEOUT = 5.0
"""For a process to say where it is."""
NoStack = Literal["no responder", "stopped", "no signal", "silent"]
"""Why a process gave none. It may be no Python; SIGSTOP or a debugger may have stopped it; a thread
may hold the GIL while the script has taken the signal; or it did not answer in time."""


class Frame(TypedDict):
    file: str
    line: int
    function: str


class ThreadStack(TypedDict):
    is_main: bool
    frames: list[Frame]
    """The innermost first, and at most 100."""


class ProcessStack(TypedDict):
    pid: int
    command: list[str]
    threads: list[ThreadStack]
    """The main one first."""
    holds_gil: bool
    """Whether one of its threads kept the GIL for as long as it was waited for."""
    is_in_kernel: bool
    """Whether its main thread is in an uninterruptible wait, as for a disk or a driver."""
    missing: NoStack | None
    inner_rank: int | None
    """Its RANK, if a launcher inside the job, such as torchrun, has started it."""


class RankStacks(TypedDict):
    """One process of a job, with all that it has started."""

    job: int
    rank: int
    processes: list[ProcessStack]
    """The oldest first."""


class RunningTask(TypedDict):
    key: str
    seconds: float


class WorkerStacks(TypedDict):
    name: str
    processes: list[ProcessStack]
    """The worker first, and then what its tasks have started."""
    tasks: list[RunningTask]
    """The oldest first."""


class NcclAnswer(TypedDict):
    """What NCCL's RAS service says of a job."""

    port: int
    text: str
    """Empty if it gave no answer in time."""

"""Which rank was the cause of a job's failure, and which ranks only followed. It does no I/O.

The first exit is not always the cause. A rank that raises may close its connections, and then take
longer to exit than its peers take to fail. So a rank counts as a follower if its error says that
it has lost a peer, and of the others the one whose trouble *began* first is the cause.
A CUDA error, or an error of its GPU, is a rank's own trouble, whatever else the rank says.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from ...cluster.facts import GpuError
from ..messages import JobCause, ProcessExit
from .last_words import has_cuda_error, lost_a_peer

_KILLED = 128 + signal.SIGKILL


class RankExit(NamedTuple):
    """How a rank has ended, where and when."""

    host: str
    exit: ProcessExit
    time: float
    """When the coordinator heard of it. The hosts' own clocks may differ."""

    @property
    def has_failed(self) -> bool:
        """By itself, or with its host."""
        return self.exit["exit_code"] != 0 and not self.exit["was_stopped"]

    @property
    def has_raised(self) -> bool:
        return self.exit["traceback_age"] is not None

    @property
    def has_cuda_error(self) -> bool:
        return self.exit["exit_code"] != 0 and has_cuda_error(self.exit["last_lines"])

    @property
    def gpu_error(self) -> GpuError | None:
        return self.exit["gpu_error"]

    @property
    def has_lost_a_peer(self) -> bool:
        """No loss of a peer makes a rank lose its host, or get SIGKILL from a stranger."""
        is_from_outside = self.has_failed and self.exit["exit_code"] in (None, _KILLED)
        if is_from_outside and not self.exit["was_killed"]:
            return False
        return not (self.gpu_error or self.has_cuda_error) and lost_a_peer(self.exit["last_lines"])

    @property
    def began(self) -> float:
        gpu_error_age = self.gpu_error["age"] if self.gpu_error else 0
        return self.time - max(self.exit["traceback_age"] or 0, gpu_error_age)

    def has_same_error(self, other: RankExit) -> bool:
        """Whether both have raised the same, or have both failed with the same last words."""
        if self.has_lost_a_peer or _error(self.exit) != _error(other.exit):
            return False
        if self.has_raised and other.has_raised:
            return True
        return self.has_failed and self.exit["what"] == other.exit["what"]


def find_cause(exits: Mapping[int, RankExit]) -> tuple[JobCause, int | None]:
    """The cause and the job's exit code, given all ranks' exits, of which at least one failed."""
    exits = _without_others_xids(exits)
    in_order = sorted(exits, key=lambda rank: (exits[rank].began, rank))
    first_failed = next(rank for rank in in_order if exits[rank].has_failed)
    rank, what = _choose(exits, in_order, first_failed)
    blamed = exits[rank]
    cause = JobCause(
        rank=rank,
        host=blamed.host,
        what=what,
        last_lines=blamed.exit["last_lines"],
        alike=[],
        followers=[],
        stopped=[],
    )
    for number, other in sorted(exits.items()):
        if number == rank:
            continue
        if other.has_same_error(blamed):
            cause["alike"].append(number)
        elif other.has_failed or other.has_lost_a_peer:
            cause["followers"].append(number)
        elif other.exit["was_stopped"]:
            cause["stopped"].append(number)
    if blamed.has_failed:
        return cause, blamed.exit["exit_code"]
    # It has no exit code to give, and may have said nothing, so its first victim speaks for it.
    victim = exits[first_failed].exit
    quoted = [
        f"[rank {first_failed}] {line}" for line in victim["last_lines"] if lost_a_peer([line])
    ]
    cause["last_lines"] = [*cause["last_lines"], *quoted[:1]]
    return cause, victim["exit_code"]


def _choose(
    exits: Mapping[int, RankExit], in_order: list[int], first_failed: int
) -> tuple[int, str]:
    """The rank to blame, and what it did."""
    suspects = [rank for rank in in_order if not exits[rank].has_lost_a_peer]
    stopped = [rank for rank in suspects if exits[rank].exit["was_stopped"]]
    own_fault = [rank for rank in suspects if exits[rank].has_failed]
    first_fault = exits[own_fault[0] if own_fault else first_failed]
    for rank in stopped:
        error = exits[rank].gpu_error
        if error and exits[rank].began <= first_fault.began:
            return rank, f"did not go on after {error['what']}"
    if own_fault:
        return own_fault[0], first_fault.exit["what"]
    for rank in stopped:
        if exits[rank].has_cuda_error:
            return rank, "had a CUDA error, and then did not exit"
        if exits[rank].has_raised and exits[rank].began <= first_fault.time:
            return rank, "printed a traceback, and then did not exit"
    for rank in suspects:
        # It has closed its connections before it exits, so the others may well have been quicker.
        if rank not in stopped:
            return rank, "exited with status 0 while the other ranks still needed it"
    if stopped and len(stopped) <= sum(each.has_failed for each in exits.values()):
        return stopped[0], "did not answer the other ranks, which gave up on it"
    return first_failed, first_fault.exit["what"]


def _without_others_xids(exits: Mapping[int, RankExit]) -> dict[int, RankExit]:
    """All ranks on a card hear of its Xid. It belongs to the one that had a CUDA error with it."""
    owned = {
        each.gpu_error["what"] for each in exits.values() if each.gpu_error and each.has_cuda_error
    }
    cleared = dict(exits)
    for rank, each in exits.items():
        if each.gpu_error and each.gpu_error["what"] in owned and not each.has_cuda_error:
            cleared[rank] = each._replace(exit={**each.exit, "gpu_error": None})
    return cleared


def _error(ended: ProcessExit) -> str:
    """The line that says what went wrong, without the numbers in which ranks differ."""
    lines = ended["last_lines"]
    error = lines[-1] if lines else ""
    for before, line in pairwise(lines):
        if before.startswith(" ") and not line.startswith(" "):  # It follows a traceback's frames.
            error = line
    return re.sub(r"\d+", "", error)

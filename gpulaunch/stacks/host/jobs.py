"""The stacks of the jobs' processes on this host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...cluster.host.agent.supervisor import SupervisedProcess
from ..messages import GIL_HELD_TIMEOUT, NcclAnswer, ProcessStack, RankStacks
from .ask import ask_families, families
from .nccl import ask_nccl
from .saved import format_saved

_GIL_HELD_AT_END_TIMEOUT = 0.3
"""The same for a process that is about to be ended."""
Ranks = Mapping[tuple[int, int], SupervisedProcess]
"""By job and rank. All have started."""


async def rank_stacks(ranks: Ranks) -> list[RankStacks]:
    stacks = await _ask(list(ranks.values()), GIL_HELD_TIMEOUT)
    return [
        RankStacks(job=job, rank=rank, processes=each)
        for (job, rank), each in zip(ranks, stacks, strict=True)
    ]


async def save_stacks(ranks: Ranks, reason: str) -> None:
    """Write each one's stacks to its log, as events, which count as none of its own output."""
    stacks = await _ask(list(ranks.values()), _GIL_HELD_AT_END_TIMEOUT)
    for process, each in zip(ranks.values(), stacks, strict=True):
        if each:
            heading = f"{reason}; this is where it was:"
            process.log.event("\n".join([heading, *format_saved(each)]))


async def nccl_status(ranks: Ranks) -> NcclAnswer | None:
    """What NCCL says of the one job that these are ranks of."""
    addresses = [each.spec["env"].get("NCCL_RAS_ADDR", "") for each in ranks.values()]
    pids = [pid for family in await _families(list(ranks.values())) for pid in family]
    return await ask_nccl(addresses[0], pids) if addresses else None


async def _ask(ranks: Sequence[SupervisedProcess], gil_wait: float) -> list[list[ProcessStack]]:
    return await ask_families(await _families(ranks), gil_wait)


async def _families(ranks: Sequence[SupervisedProcess]) -> list[list[int]]:
    return await families([each.attempt for each in ranks if each.attempt])

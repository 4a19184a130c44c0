"""A host's GPUs as jobs get them: what stands in the way, reserving, and which a process has."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, TypedDict

from ...cluster.facts import Driver, Gpu, GpuUse
from ...cluster.host.gpus import reservations
from ...cluster.host.gpus.driver import fault_of
from ...cluster.host.gpus.occupancy import (
    Companions,
    describe_occupant,
    keeps_reservations_off,
    occupants,
)
from ..messages import AttemptLaunch, JobGpu, JobsAssignment, ProcessLaunch
from ..spec import JobSpec

if TYPE_CHECKING:
    from ...cluster.host.agent.supervisor import SupervisedProcess, Supervisor


class Obstacle(TypedDict):
    """Why a job cannot have a GPU now."""

    what: str
    """What it would wait for, as in `the repair of GPU 1`."""
    needs_repair: bool
    """Whether the GPU is faulty, as opposed to busy."""


class GpusUnusable(Exception):
    """A reservation was refused. `obstacles` has the reasons, by slot."""

    def __init__(self, obstacles: dict[int, Obstacle]) -> None:
        super().__init__("; ".join(each["what"] for each in obstacles.values()))
        self.obstacles = obstacles


class JobGpus:
    """The GPUs that this host gives to jobs. A slot is a position in its assignment's list."""

    def __init__(self, host: JobsAssignment, supervisor: Supervisor) -> None:
        self._host = host
        self._supervisor = supervisor
        self._reserved: set[int] = set()

    async def obstacles(self) -> dict[int, Obstacle]:
        """What the driver says now of the slots that this agent has not reserved."""
        return await self._obstacles(set(range(len(self._host["gpus"]))) - self._reserved, 0)

    @asynccontextmanager
    async def reserved(self, slots: Collection[int], max_age: float = 0) -> AsyncIterator[None]:
        """Hold all of these slots against every cluster and account, or raise GpusUnusable.

        The driver is not asked if it has found them usable within the last `max_age` seconds.
        """
        with ExitStack() as held:
            if slots and self._host["gpus"]:
                await self._require_usable(slots, max_age)
                for slot in slots:
                    self._reserve(slot, held)
            yield

    async def _require_usable(self, slots: Collection[int], max_age: float) -> None:
        obstacles = await self._obstacles(slots, max_age)
        if obstacles and max_age:  # The job before this one may have ended since that reading.
            obstacles = await self._obstacles(slots, 0)
        if obstacles:
            raise GpusUnusable(obstacles)

    def _reserve(self, slot: int, held: ExitStack) -> None:
        gpu = self._host["gpus"][slot]
        reservation = reservations.reserve(gpu["uuid"] or gpu["index"])
        if reservation:
            held.callback(reservation.release)
        elif not self._host["shares_gpus"]:
            raise GpusUnusable({slot: _busy(gpu, "a job of another cluster")})
        self._reserved.add(slot)
        held.callback(self._reserved.discard, slot)

    async def _obstacles(self, slots: Collection[int], max_age: float) -> dict[int, Obstacle]:
        if not slots:
            return {}
        driver = await self._supervisor.driver.read(max_age)
        use_uuids_beside_lost_gpu(self._host["gpus"], driver["gpus"])
        workers = self._supervisor.managed()
        found = find_obstacles(self._host, driver, workers)
        return {slot: found[slot] for slot in slots if slot in found}


def find_obstacles(
    host: JobsAssignment, driver: Driver, workers: Sequence[SupervisedProcess]
) -> dict[int, Obstacle]:
    """By slot, what a job would wait for. `workers` are the agent's processes that are no job's."""
    readings = {each["uuid"]: each for each in driver["gpus"]}
    obstacles = {}
    for slot, gpu in enumerate(host["gpus"]):
        reading = readings.get(gpu["uuid"])
        fault = fault_of(gpu["uuid"], driver)
        if fault:
            what = f"the repair of GPU {gpu['index']} ({fault})"
            obstacles[slot] = Obstacle(what=what, needs_repair=True)
        elif reading and (reading["is_exclusive"] or not host["shares_gpus"]):
            companions = _companions(gpu, driver, workers)
            for occupant in occupants(reading):
                is_own_agent = occupant["kind"] == "reservation" and occupant["pid"] == os.getpid()
                if keeps_reservations_off(occupant, reading, companions) and not is_own_agent:
                    obstacles.setdefault(slot, _busy(gpu, describe_occupant(occupant)))
    return obstacles


def use_uuids_beside_lost_gpu(gpus: Iterable[JobGpu], readings: Iterable[Gpu]) -> None:
    """CUDA does not count a lost card, so the indices of the others have shifted."""
    if any(each["error"] for each in readings):
        for gpu in gpus:
            gpu["cuda_name"] = gpu["uuid"] or gpu["cuda_name"]


def gpu_use(host: JobsAssignment, attempt: AttemptLaunch, launch: ProcessLaunch) -> GpuUse | None:
    if not host["gpus"]:
        return None
    request = JobSpec.from_json(attempt["spec"])
    slots = launch["slots"]
    if request.placement == "per-gpu":  # It also sees the GPUs of the host's other ranks.
        slots = [slots[int(launch["env"]["LOCAL_RANK"])]]
    uuids = (host["gpus"][slot]["uuid"] for slot in slots)
    numbers = {"job": attempt["job"]}
    if request.has_ranks:
        numbers["rank"] = launch["rank"]
    return GpuUse(
        uuids=[uuid for uuid in uuids if uuid],
        name=request.name,
        is_reserved=True,
        numbers=numbers,
    )


def _companions(gpu: JobGpu, driver: Driver, workers: Sequence[SupervisedProcess]) -> Companions:
    attempts = [worker.attempt for worker in workers if worker.attempt]
    pids = {attempt.pid for attempt in attempts if attempt.pid}
    listed = {process["pid"] for each in driver["gpus"] for process in each["processes"]}
    return Companions(
        tags={attempt.tag for attempt in attempts},
        pids=pids,
        are_hidden=pids.isdisjoint(listed) and any(_can_see(each, gpu) for each in workers),
        bystanders=gpu["accepted_pids"],
    )


def _can_see(worker: SupervisedProcess, gpu: JobGpu) -> bool:
    names = worker.spec["env"].get("CUDA_VISIBLE_DEVICES", "").split(",")
    return gpu["index"] in names or gpu["uuid"] in names


def _busy(gpu: JobGpu, who: str) -> Obstacle:
    return Obstacle(what=f"{who} to leave GPU {gpu['index']}", needs_repair=False)

"""Which GPUs a job may have, and the reservations that keep them its own."""

import os
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
from made_up_hosts import GiB, make_gpu, make_process

from gpulaunch.cluster.host.gpus import reservations
from gpulaunch.jobs.host.gpus import GpusUnusable, JobGpus

HOLD = """
import asyncio, sys
from gpulaunch.cluster.host.gpus import reservations

async def hold():
    held = reservations.reserve(sys.argv[1])
    print(bool(held), flush=True)
    sys.stdin.read()

asyncio.run(hold())
"""


class Machine:
    """A made-up driver, whose GPUs have UUIDs that no other test has."""

    def __init__(self, count):
        self.gpus = [make_gpu(n, uuid=f"GPU-{uuid.uuid4()}") for n in range(count)]
        self.state = "ok"

    async def read(self, max_age):
        return {"state": self.state, "detail": "", "gpus": self.gpus}

    def cluster(self, processes=(), shares_gpus=False, accepted=()):
        gpus = [
            {"index": g["index"], "uuid": g["uuid"], "cuda_name": "?", "accepted_pids": accepted}
            for g in self.gpus
        ]
        self.assignment = {"gpus": gpus, "shares_gpus": shares_gpus}
        workers = [each for each in processes if each.spec["role"] == "worker"]
        return JobGpus(self.assignment, SimpleNamespace(driver=self, managed=lambda: workers))


def supervised(pid, tag, sees, job=None):
    return SimpleNamespace(
        attempt=SimpleNamespace(pid=pid, tag=tag),
        spec={"env": {"CUDA_VISIBLE_DEVICES": sees}, "role": "transient" if job else "worker"},
    )


def own(pid, tag):
    return make_process("me", pid, cluster="ours") | {"tag": tag}


@pytest.mark.parametrize(
    ("processes", "is_busy"),
    [
        ([make_process("guest", 9)], True),
        ([make_process("me", 9)], True),
        ([make_process("me", 9, cluster="other")], True),
        ([own(20, 2)], False),  # The worker.
        ([own(21, 2)], False),  # A program that a task has started.
        ([own(30, 3)], True),  # A job that has chosen this GPU itself.
        ([make_process("me", 7)], False),  # A notebook that was there at the start.
        ([make_process("me", 7, 30 * GiB)], True),  # It has since begun to train.
        ([make_process(None, 9)], False),  # The worker, under a container's outer pid.
        ([make_process(None, 9), own(20, 2)], True),  # Not the worker, which can be seen.
    ],
)
async def test_who_keeps_a_job_off_a_gpu(processes, is_busy):
    machine = Machine(1)
    machine.gpus[0]["processes"] = processes
    gpus = machine.cluster([supervised(20, 2, "1,0"), supervised(30, 3, "1", job=1)], accepted=[7])
    assert bool(await gpus.obstacles()) == is_busy
    assert not await machine.cluster(shares_gpus=True).obstacles()


async def test_not_even_a_worker_shares_a_gpu_that_allows_one_process():
    machine = Machine(2)
    for gpu in machine.gpus:
        gpu["is_exclusive"] = True
    machine.gpus[0]["processes"] = [own(20, 2)]
    gpus = machine.cluster([supervised(20, 2, "0,1")], shares_gpus=True)
    assert list(await gpus.obstacles()) == [0]


async def test_what_cannot_be_seen_is_no_workers_where_no_worker_is():
    machine = Machine(3)
    machine.gpus[0]["processes"] = [make_process(None, 9)]
    machine.gpus[1]["memory_used"] = 30 * GiB
    found = await machine.cluster([supervised(20, 2, "2"), supervised(30, 3, "0", 1)]).obstacles()
    assert {slot: each["what"] for slot, each in found.items()} == {
        0: "a process (pid 9, 1.0 GiB) to leave GPU 0",
        1: "a process (30.0 GiB) to leave GPU 1",
    }


async def test_a_failed_gpu_is_passed_over_even_where_gpus_are_shared():
    machine = Machine(3)
    machine.gpus[0] |= {"health": "warning", "problems": ["it is hot"]}
    machine.gpus[1] |= {"health": "failed", "problems": ["it has ECC errors"]}
    gpus = machine.cluster(shares_gpus=True)
    repair = {"what": "the repair of GPU 1 (it has ECC errors)", "needs_repair": True}
    assert await gpus.obstacles() == {1: repair}
    machine.state, machine.gpus = "hung", []
    assert list(await gpus.obstacles()) == [0, 1, 2]


async def test_the_slices_of_a_lost_card_are_passed_over_and_the_rest_go_by_uuid():
    machine = Machine(2)
    machine.gpus[0]["index"] = "0.1"
    gpus = machine.cluster()
    machine.gpus[0] = make_gpu(0, uuid=None, error="lost", health="failed", problems=["it is lost"])
    assert [each["what"] for each in (await gpus.obstacles()).values()] == [
        "the repair of GPU 0.1 (it is lost)"
    ]
    assert machine.assignment["gpus"][1]["cuda_name"] == machine.gpus[1]["uuid"]


async def test_a_reservation_is_of_all_slots_or_none_and_ends_with_its_block():
    machine = Machine(2)
    ours, theirs = machine.cluster(), machine.cluster()
    async with theirs.reserved([1]):
        with pytest.raises(GpusUnusable, match="to leave GPU 1"):
            async with ours.reserved([0, 1]):
                pass
        assert not reservations.holder_of(machine.gpus[0]["uuid"])
        async with machine.cluster(shares_gpus=True).reserved([0, 1]):
            assert reservations.holder_of(machine.gpus[0]["uuid"])
    async with ours.reserved([0, 1]):
        pass


async def test_a_reservation_names_its_holder_and_ends_when_that_is_killed():
    gpu = f"GPU-{uuid.uuid4()}"
    with subprocess.Popen([sys.executable, "-c", HOLD, gpu], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert reservations.holder_of(gpu) == (holder.pid, os.getuid())
        # It never accepts, as if it were frozen. Its backlog fills up, and the GPU stays taken.
        assert all(reservations.holder_of(gpu) for _ in range(200))
        assert reservations.reserve(gpu) is None
        holder.kill()
    assert reservations.holder_of(gpu) is None
    reservations.reserve(gpu).release()
